"""Tiny random models, one for each task."""

import string

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

TEXT = {"vocab_size": 300, "hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
TEXT |= {"num_hidden_layers": 1, "initializer_range": 0.2}
VISION = {**TEXT, "image_size": 16, "patch_size": 4}


def tokenizer():
    """Each token is ASCII, since the runners hand over their text token by token."""
    letters = ["<end>", *string.ascii_letters, *string.digits, *"Ġ.,?!'"]
    letters += [f"<{n}>" for n in range(TEXT["vocab_size"] - len(letters))]
    inner = Tokenizer(models.BPE({letter: n for n, letter in enumerate(letters)}, []))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="<end>")


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**TEXT, eos_token_id=0))


def bert(**changes):
    return transformers.BertForSequenceClassification(transformers.BertConfig(**TEXT, **changes))


def vit():
    return transformers.ViTForImageClassification(transformers.ViTConfig(**VISION))


def t5():
    sizes = {"vocab_size": 300, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_heads": 2}
    config = transformers.T5Config(**sizes, num_layers=1, decoder_start_token_id=0)
    return transformers.T5ForConditionalGeneration(config)


def whisper(**changes):
    sizes = {"vocab_size": 300, "d_model": 32, "num_mel_bins": 8, "max_source_positions": 10}
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 48}
    ids = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0)
    config = transformers.WhisperConfig(**sizes | ids | changes, decoder_start_token_id=1)
    return transformers.WhisperForConditionalGeneration(config)


def idefics():
    config = transformers.Idefics3Config(
        text_config={**TEXT, "model_type": "llama", "pad_token_id": 0},
        vision_config=VISION,
        image_token_id=299,
        pad_token_id=0,
    )
    return transformers.Idefics3ForConditionalGeneration(config)

import string

import pytest
import torch
import transformers
import xnnconfigs_choices

from xnnconfigs import Registry, hub

QUESTION, CHOICES = "which is wet", ["a stone", "water", "the sun at noon"]


@pytest.fixture
def checkpoint(tmp_path):
    torch.manual_seed(0)
    letters = [*string.ascii_lowercase, *(f"##{each}" for each in string.ascii_lowercase)]
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters]
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=len(words), num_hidden_layers=1, **sizes)
    model = transformers.BertForMultipleChoice(config).eval()
    tokenizer = transformers.BertTokenizer({word: n for n, word in enumerate(words)})
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "model")
    inputs = tokenizer([QUESTION] * 3, CHOICES, padding=True, return_tensors="pt")
    return tmp_path / "model", inputs, model(**{n: x[None] for n, x in inputs.items()}).logits


def test_it_scores_choices_as_transformers_does(checkpoint, tmp_path):
    folder, inputs, wanted = checkpoint
    registry = Registry(autoload=False)
    registry.register(xnnconfigs_choices, "choices")
    manager = hub.export(folder, tmp_path / "choices.pte", registry=registry, capacity=48)
    assert manager.executorch_program.execution_plan[0].delegates
    model = hub.load(tmp_path / "choices.pte", registry=registry)
    torch.testing.assert_close(model.run_named("forward", inputs)["output_0"], wanted)
    scores = model(QUESTION, *CHOICES)
    assert [scores[each] for each in CHOICES] == pytest.approx(wanted[0].softmax(0).tolist(), 1e-5)
    with pytest.raises(
        ValueError, match=r"input_ids has the size \d+, and the file takes at most 48"
    ):
        model(QUESTION * 9, *CHOICES)

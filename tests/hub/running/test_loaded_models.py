"""An exported file, run through `hub.load`, gives what transformers gives for the checkpoint."""

import json
import shutil

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from tokenizers import pre_tokenizers

from tests.hub import models
from tests.hub.families import FAMILIES
from xnnconfigs import hub
from xnnconfigs.errors import InputError
from xnnconfigs.runtime import pte

pytestmark = pytest.mark.slow
TEMPLATE = "{% for m in messages %}Q{{ m.content }}{% endfor %}A"
SOUND = np.sin(np.arange(8000.0) ** 1.3).astype("float32")


@pytest.fixture
def loaded(tmp_path):
    """Exports a checkpoint and deletes it, so that only what was written is left to read."""

    def load(model, processor, **options):
        for part in (model.eval().requires_grad_(False), processor):
            part.save_pretrained(tmp_path / "model")
        hub.export(tmp_path / "model", tmp_path / "a.pte", **options)
        shutil.rmtree(tmp_path / "model")
        return hub.load(tmp_path / "a.pte")

    return load


def picture(size=(40, 24)):
    return Image.fromarray(np.random.default_rng(0).integers(0, 255, (*size[::-1], 3), np.uint8))


def assert_same(got, wanted):
    """For the lists and dicts of a pipeline."""
    if isinstance(wanted, list):
        assert len(got) == len(wanted)
        for each in zip(got, wanted, strict=True):
            assert_same(*each)
    elif isinstance(wanted, dict):
        assert got.keys() == wanted.keys()
        assert_same(list(map(got.get, wanted)), list(wanted.values()))
    elif isinstance(wanted, Image.Image):
        assert np.array_equal(got, wanted)
    else:
        assert got == (
            pytest.approx(wanted, abs=1e-4) if isinstance(wanted, float | np.floating) else wanted
        )


def test_a_chat_follows_its_template_and_streams_whole_characters(loaded):
    vocabulary = {word: n for n, word in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = transformers.GPT2Tokenizer(vocabulary, [], chat_template=TEMPLATE)
    model = models.llama()
    model.generation_config.repetition_penalty = 1.3
    chat = loaded(model, tokenizer, capacity=40, chunk=8)
    for question in ("Why? \N{GRINNING FACE}", "Why not?"):
        ids = tokenizer(f"Q{question}A", return_tensors="pt").input_ids
        made = model.generate(ids, max_length=41, do_sample=False)[0, ids.shape[1] :]
        wanted = tokenizer.decode(made, skip_special_tokens=True)
        assert (
            chat(question)
            == "".join(chat.stream([{"role": "user", "content": question}]))
            == wanted
        )
    assert chat("a", temperature=1e-6) == chat("a") != chat("a", temperature=5)
    with pytest.raises(InputError, match=r"has 52 tokens.*at most 40"):
        chat("a" * 50)
    first = chat.stream("a b")
    next(first), chat("c")
    with pytest.raises(InputError, match="another call"):
        list(first)


def test_a_picture_is_seen_in_all_its_tiles(loaded):
    model, tokenizer = models.idefics(), models.tokenizer()
    model.config.image_token_id = model.model.image_token_id = 300
    tokenizer.pad_token = "<end>"
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
    pictures = transformers.Idefics3ImageProcessor(
        size={"longest_edge": 32}, max_image_size={"longest_edge": 16}
    )
    template = "{% for c in messages[0].content %}{{ c.text or '<image>' }}{% endfor %}"
    processor = transformers.Idefics3Processor(pictures, tokenizer, 4, template)
    model.resize_token_embeddings(len(processor.tokenizer), mean_resizing=False)
    inputs = processor(text="<image>What?", images=picture(), return_tensors="pt")
    assert inputs.pixel_values.shape[1] == 5
    made = model.eval().generate(**inputs, max_new_tokens=6)[0, inputs.input_ids.shape[1] :]
    got = loaded(model, processor, capacity=128)("What?", image=picture(), max_new_tokens=6)
    assert got == processor.decode(made, skip_special_tokens=True)


def test_a_translation_follows_the_generation_config(loaded):
    model, tokenizer = models.t5(), models.tokenizer()
    model.generation_config.update(forced_bos_token_id=7, no_repeat_ngram_size=1, min_new_tokens=4)
    translator = loaded(model, tokenizer, capacity=12)
    ids = tokenizer("abc", return_tensors="pt").input_ids
    wanted = model.generate(ids, max_length=12)
    assert translator.run("generate", ids)[0].equal(wanted)
    assert translator("abc") == tokenizer.decode(wanted[0], skip_special_tokens=True)


def listener(**settings):
    """It hears one second. Tokens from 290 on are timestamps."""
    torch.manual_seed(0)
    model = models.whisper(init_std=0.3)
    languages = {"lang_to_id": {"<|en|>": 240, "<|fr|>": 241}, "is_multilingual": True}
    tasks = {"task_to_id": {"translate": 242, "transcribe": 243}, "no_timestamps_token_id": 289}
    model.generation_config = transformers.GenerationConfig(
        **languages | tasks | settings, decoder_start_token_id=1, eos_token_id=0, pad_token_id=0
    )
    extractor = transformers.WhisperFeatureExtractor(8, sampling_rate=3200, chunk_length=1)
    return model, transformers.WhisperProcessor(extractor, models.tokenizer())


def test_a_transcript_of_any_length_is_generates(loaded, tmp_path):
    model, processor = listener(
        suppress_tokens=[*range(1, 200)], begin_suppress_tokens=[0], task="transcribe"
    )
    transcriber = loaded(model, processor, capacity=10)

    def text_of(ids):
        return processor.decode([t for t in ids.tolist() if 0 < t < 240 or 243 < t < 289])

    features = processor(SOUND[:3000], sampling_rate=3200, return_tensors="pt").input_features
    for language in (None, "french"):
        wanted = model.generate(features, max_new_tokens=6, language=language)[0]
        assert transcriber(audio=SOUND[:3000], language=language) == text_of(wanted)
    assert hub.load(tmp_path / "a-asr.pte")(audio=SOUND[:3000]) == transcriber(audio=SOUND[:3000])
    frames = processor(
        SOUND, sampling_rate=3200, truncation=False, padding="longest"
    ).input_features
    wanted = model.generate(torch.tensor(frames), max_new_tokens=7, return_timestamps=True)[0]
    # Later windows have other spectrograms at their edges, which a random model magnifies.
    first, *later = transcriber.stream(audio=SOUND)
    assert text_of(wanted).startswith(first) and later
    assert "".join(
        each["text"] for each in transcriber(audio=SOUND, timestamps=True)
    ) == transcriber(audio=SOUND)


def test_short_audio_needs_speech_and_leaves_a_full_window_exact(loaded, tmp_path):
    model, processor = listener(task="transcribe")
    with pytest.raises(InputError, match="--seconds does not apply"):
        loaded(model, processor, seconds=5)
    with pytest.raises(InputError, match="speech"):
        loaded(model, processor, short_audio=True)
    clips = [SOUND[at : at + 900] for at in range(0, 7000, 1000)]
    settings = {"capacity": 10, "one_file": True, "max_loss": 9}
    transcriber = loaded(model, processor, short_audio=True, calibration=clips, **settings)
    assert [path.name for path in tmp_path.glob("*.pte")] == ["a.pte"]
    assert transcriber.manifest.loss["measured_on"] == "your sound"
    features = processor(SOUND[:3200], sampling_rate=3200, return_tensors="pt").input_features
    wanted = model.generate(features, max_new_tokens=6, return_dict_in_generate=True)["sequences"]
    assert transcriber.run("transcribe", torch.tensor(SOUND[None, :3200]))[0].equal(wanted)


def test_kaldis_features_are_computed_in_the_file(loaded):
    sizes = {
        f"{side}_{name}": n
        for side in ("encoder", "decoder")
        for name, n in [("layers", 1), ("ffn_dim", 32)]
    }
    config = transformers.Speech2TextConfig(
        vocab_size=300, d_model=32, conv_channels=16, init_std=0.3, **sizes
    )
    model, extractor = (
        transformers.Speech2TextForConditionalGeneration(config),
        transformers.Speech2TextFeatureExtractor(),
    )
    transcriber = loaded(model, extractor, capacity=10, seconds=1, one_file=True)
    features = extractor(SOUND, sampling_rate=16000, return_tensors="pt").input_features
    ids, used = transcriber.run("transcribe", torch.tensor(SOUND)[None])
    assert ids.equal(model.generate(features, max_length=10)) and used == len(SOUND)


def test_the_frame_that_an_extractor_masks_has_no_effect(loaded):
    encoder = {
        "hidden_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 48,
    }
    encoder |= {"subsampling_conv_channels": 8, "initializer_range": 0.2}
    model = transformers.ParakeetForCTC(
        transformers.ParakeetCTCConfig(vocab_size=300, pad_token_id=0, encoder_config=encoder)
    )
    processor = transformers.ParakeetProcessor(
        transformers.ParakeetFeatureExtractor(), models.tokenizer()
    )
    transcriber = loaded(model, processor, seconds=1)
    for count in (7680, 7000):
        inputs = processor(SOUND[:count], sampling_rate=16000, return_tensors="pt")
        got = transcriber.run_named("forward", inputs)["logits"]
        torch.testing.assert_close(
            got, model(**inputs).logits[:, : got.shape[1]], rtol=1e-3, atol=1e-4
        )
        assert (
            transcriber(audio=SOUND[:count])
            == processor.batch_decode(model.generate(**inputs), skip_special_tokens=True)[0]
        )
    with pytest.raises(InputError, match=r"lasts 1\.5 s.*at most 1 s"):
        transcriber(audio=np.tile(SOUND, 3))


def test_a_mask_that_varies_is_an_input(loaded):
    sizes = {
        "hidden_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 48,
    }
    config = transformers.Wav2Vec2BertConfig(
        **sizes, classifier_proj_size=8, num_labels=3, initializer_range=0.2
    )
    model, extractor = (
        transformers.Wav2Vec2BertForSequenceClassification(config),
        transformers.SeamlessM4TFeatureExtractor(),
    )
    classifier = loaded(model, extractor, seconds=1)
    for count in (4000, 4160):
        wanted = (
            model(**extractor(SOUND[:count], sampling_rate=16000, return_tensors="pt"))
            .logits[0]
            .softmax(0)
        )
        assert [each["score"] for each in classifier(SOUND[:count])] == pytest.approx(
            sorted(wanted.tolist())[::-1], abs=1e-4
        )


def words():
    names = "[PAD] [UNK] [CLS] [SEP] [MASK] the cat sat on a mat".split() + [
        f"w{n}" for n in range(289)
    ]
    return transformers.BertTokenizer({word: number for number, word in enumerate(names)})


@pytest.mark.parametrize(
    ("task", "head", "text"),
    [
        ("text-classification", "SequenceClassification", ["the cat sat", "a mat"]),
        ("token-classification", "TokenClassification", "the dog sat on a mat"),
        ("fill-mask", "MaskedLM", "the [MASK] sat"),
    ],
)
def test_a_text_head_answers_as_its_pipeline(loaded, task, head, text):
    config = transformers.BertConfig(**models.TEXT, id2label={0: "O", 1: "cat", 2: "mat"})
    model = getattr(transformers, f"BertFor{head}")(config)
    got = loaded(model, words(), capacity=16)
    assert_same(got(text), transformers.pipeline(task, model, tokenizer=words())(text))
    with pytest.raises(InputError, match=r"has 22 tokens.*input_ids take at most 16"):
        got("[MASK] " * 20)


def test_a_reranker_reads_pairs_and_a_reader_finds_a_span(loaded):
    model, passages = models.bert(num_labels=1), ["a mat", "the cat sat on a mat"]
    wanted = model.eval()(
        **words()(["the cat"] * 2, passages, padding=True, return_tensors="pt")
    ).logits.sigmoid()
    got = loaded(model, words())("the cat", passages)
    assert [each["score"] for each in got] == pytest.approx(wanted.flatten().tolist(), abs=1e-5)
    model = transformers.BertForQuestionAnswering(transformers.BertConfig(**models.TEXT))
    span = loaded(model, words())("the cat", passages[1])
    found = model(**words()("the cat", passages[1], return_tensors="pt"))
    pairs = [(first, last) for first in range(6) for last in range(first, 6)]
    first, last = max(
        pairs, key=lambda at: found.start_logits[0, 4 + at[0]] + found.end_logits[0, 4 + at[1]]
    )
    assert span["answer"].split() == passages[1].split()[first : last + 1]


def test_an_embedder_cuts_a_text_where_its_library_does(tmp_path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    for part in (transformers.BertModel(transformers.BertConfig(**models.TEXT)), words()):
        part.save_pretrained(tmp_path / "bert")
    parts = [modules.Transformer(str(tmp_path / "bert"), max_seq_length=12), modules.Pooling(32)]
    library = SentenceTransformer(modules=parts, device="cpu", prompts={"query": "a mat "})
    library.save(str(tmp_path / "model"))
    hub.export(tmp_path / "model", tmp_path / "a.pte")
    embedder, texts = hub.load(tmp_path / "a.pte"), ["the cat " * 20, "sat"]
    for name in (None, "query"):
        wanted = library.encode(texts, prompt_name=name, convert_to_tensor=True)
        torch.testing.assert_close(embedder(texts, prompt_name=name), wanted, rtol=1e-4, atol=1e-4)
    assert embedder.run("get_max_seq_len") == [12]


def test_a_detector_sees_pictures_in_their_own_ratio(loaded):
    backbone = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], out_features=["stage2"]
    )
    sizes = {
        f"{side}_{name}": n
        for side in ("encoder", "decoder")
        for name, n in [("layers", 1), ("ffn_dim", 32)]
    }
    config = transformers.DetrConfig(
        backbone_config=backbone, d_model=32, num_queries=5, init_std=0.3, **sizes
    )
    model = transformers.DetrForObjectDetection(config)
    processor = transformers.DetrImageProcessor(size={"shortest_edge": 48, "longest_edge": 80})
    detector = loaded(model, processor)
    pipeline = transformers.pipeline("object-detection", model, image_processor=processor)
    for size in ((400, 240), (90, 120)):
        assert_same(
            detector(picture(size), threshold=0.01), pipeline(picture(size), threshold=0.01)
        )


def test_a_picture_is_segmented_as_by_the_pipeline(loaded):
    sizes = {
        "num_encoder_blocks": 2,
        "depths": [1, 1],
        "sr_ratios": [2, 1],
        "hidden_sizes": [8, 16],
    }
    sizes |= {
        "patch_sizes": [7, 3],
        "strides": [4, 2],
        "num_attention_heads": [1, 2],
        "mlp_ratios": [2, 2],
    }
    model = transformers.SegformerForSemanticSegmentation(
        transformers.SegformerConfig(**sizes, num_labels=3, initializer_range=0.3)
    )
    processor = transformers.SegformerImageProcessor(size=32)
    got = loaded(model, processor)(image=picture())
    assert_same(
        got,
        transformers.pipeline("image-segmentation", model, image_processor=processor)(picture()),
    )


def test_a_depth_is_estimated_as_by_the_pipeline(loaded):
    backbone = transformers.Dinov2Config(
        **models.VISION | {"num_hidden_layers": 2}, out_indices=[1, 2], reshape_hidden_states=False
    )
    sizes = {
        "reassemble_hidden_size": 32,
        "reassemble_factors": [2, 1],
        "neck_hidden_sizes": [8, 8],
        "patch_size": 4,
    }
    config = transformers.DepthAnythingConfig(
        backbone_config=backbone, fusion_hidden_size=8, initializer_range=0.3, **sizes
    )
    model = transformers.DepthAnythingForDepthEstimation(config)
    processor = transformers.DPTImageProcessor(
        size=32, keep_aspect_ratio=True, ensure_multiple_of=4
    )
    estimator, square = loaded(model, processor), picture((40, 40))
    # The model's code turns its sizes into ints, so the file has one size.
    assert not estimator.manifest.preprocessing["image"]["varies"]
    assert estimator(picture())["depth"].size == (40, 24)
    pipeline = transformers.pipeline("depth-estimation", model, image_processor=processor)
    got, wanted = (each(square)["predicted_depth"] for each in (estimator, pipeline))
    assert wanted.std() > 0 and (got - wanted).abs().max() < 1e-3 * wanted.abs().max()


@pytest.mark.parametrize("patches", [4, 23])  # With 512 keys or more, they are transposed.
def test_a_picture_is_read(loaded, patches):
    small = FAMILIES["TrOCR"].built()
    small.config.encoder.image_size = side = patches * small.config.encoder.patch_size
    model = type(small)(small.config)
    model.generation_config = small.generation_config
    processor = transformers.TrOCRProcessor(
        transformers.ViTImageProcessor(size=side), models.tokenizer()
    )
    reader = loaded(model, processor, capacity=12)
    pixels = processor(images=picture(), return_tensors="pt").pixel_values
    assert reader(image=picture()) == processor.decode(
        model.generate(pixels, max_length=12)[0], skip_special_tokens=True
    )
    assert ("transposed_decoder" in reader.manifest.methods) == (patches == 23)


def test_a_click_gives_a_mask(loaded):
    model = FAMILIES["SAM"].built()
    sizes = {"size": {"longest_edge": 32}, "pad_size": {"height": 32, "width": 32}}
    processor = transformers.SamProcessor(transformers.SamImageProcessor(**sizes))
    best, *_ = loaded(model, processor)(picture(), points=[[20, 12]])
    inputs = processor(picture(), input_points=[[[[20, 12]]]], return_tensors="pt")
    wanted = model(inputs.pixel_values, inputs.input_points.float())
    (masks,) = processor.post_process_masks(
        wanted.pred_masks, inputs.original_sizes, inputs.reshaped_input_sizes
    )
    assert np.array_equal(np.array(best["mask"]) > 0, masks[0, wanted.iou_scores.argmax()])


def test_a_picture_of_any_size_is_enlarged_in_tiles(loaded):
    model, processor = FAMILIES["Swin2SR"].built(), transformers.Swin2SRImageProcessor()
    got = loaded(model, processor)(picture())
    pixels = processor(picture(), do_pad=False, return_tensors="pt").pixel_values
    wanted = model(pixels[..., :16, 16:32]).reconstruction[0].clamp(0, 1).permute(1, 2, 0) * 255
    assert got.size == (80, 48) and np.abs(np.array(got)[:32, 32:64] - wanted.numpy()).max() < 0.51


def test_a_pose_is_found(loaded):
    model, boxes = FAMILIES["ViTPose"].built(), [[[0, 0, 40, 24]]]
    processor = transformers.VitPoseImageProcessor(size={"height": 64, "width": 48})
    (pose,) = loaded(model, processor)(picture())
    pixels = processor(picture(), boxes=boxes, return_tensors="pt").pixel_values
    outputs = model(pixels, dataset_index=torch.tensor([0]))
    ((wanted,),) = processor.post_process_pose_estimation(outputs, boxes=boxes)
    torch.testing.assert_close(pose["scores"], wanted["scores"], rtol=1e-3, atol=1e-3)
    assert pose["keypoints"].shape == (17, 2)


def test_a_text_is_spoken_for_as_long_as_the_data_say(loaded, tmp_path):
    model = FAMILIES["VITS"].built()
    speaker = loaded(model, models.tokenizer(), capacity=40, seconds=1)
    waveform = speaker("hello there")["audio"]
    assert 0 < len(waveform) <= 2000 and waveform.std() > 0
    model.noise_scale = model.noise_scale_duration = 0.0
    for length in (1, 6, 40):
        ids = torch.randint(300, (1, length))
        (got,) = speaker.run("speak", ids, torch.tensor([0, 0, 0.5]), torch.tensor([1]))
        wanted = model(ids, speaker_id=1, speaking_rate=0.5).waveform
        assert (got - wanted).abs().max() < 1e-3 * wanted.abs().max()
    kernels = pte.needs((tmp_path / "a.pte").read_bytes()).kernels
    assert not [name for name in kernels if "conv" in name or "mm" in name]
    with pytest.raises(RuntimeError):  # Too slow for one second.
        speaker.run("speak", ids, torch.tensor([0, 0, 0.01]), torch.tensor([1]))


def test_texts_and_an_image_are_matched(loaded):
    model, tokenizer = FAMILIES["CLIP"].built(), models.tokenizer()
    tokenizer.pad_token = "<end>"
    processor = transformers.CLIPProcessor(
        transformers.CLIPImageProcessor(size=32, crop_size=32), tokenizer
    )
    got = loaded(model, processor)(["aa", "bc"], image=picture(), hypothesis_template="{}")
    wanted = (
        model(**processor(text=["aa", "bc"], images=picture(), return_tensors="pt"))
        .logits_per_image[0]
        .softmax(0)
    )
    assert {x["label"]: x["score"] for x in got} == pytest.approx(
        dict(zip(["aa", "bc"], wanted.tolist(), strict=True)), abs=1e-4
    )


def test_the_printed_code_gives_a_timm_checkpoint_its_own_transform(cli, tmp_path):
    model = timm.create_model("test_resnet", num_classes=5, zero_init_last=False).eval()
    timm.models.save_for_hf(model, tmp_path / "model", safe_serialization=True)
    code, out, err = cli("export", tmp_path / "model", "-o", tmp_path / "a.pte", "--json")
    assert code == 0, err
    exec(json.loads(out)["usage"], names := {"image": picture()})
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    wanted = model(transform(picture())[None])[0].softmax(0).sort(descending=True).values
    assert [each["score"] for each in names["answer"]] == pytest.approx(wanted.tolist(), abs=1e-4)

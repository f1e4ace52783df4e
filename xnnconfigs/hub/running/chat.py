"""Runs the language models: those that read text alone, and those that also see pictures."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import groupby
from typing import Any

import torch
import transformers
from PIL import Image

from xnnconfigs.core.errors import InputError
from xnnconfigs.hub.data import media
from xnnconfigs.hub.decoders.rules import Rules
from xnnconfigs.hub.processors import image_processor_of
from xnnconfigs.hub.running import inputs
from xnnconfigs.hub.running.model import LoadedModel

Message = dict[str, Any]
Conversation = str | Sequence[Message]
_USUAL_TOP_K = 50  # transformers samples from that many unless the checkpoint says otherwise.
_TILING = ("do_image_splitting", "do_pan_and_scan", "crop_to_patches")


class _Pieces(transformers.TextStreamer):
    """It holds text back until its characters and words are whole."""

    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer, skip_special_tokens=True)
        self._ready: list[str] = []

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self._ready += [text] if text else []

    def of(self, tokens: Iterator[int]) -> Iterator[str]:
        for token in tokens:
            self.put(torch.tensor([token]))
            yield from self._ready
            self._ready.clear()
        self.end()
        yield from self._ready


class TextGenerator(LoadedModel):
    """Answers a text, or a chat given as messages with a `role` and a `content`."""

    example = '"Why is the sky blue?", max_new_tokens=64'
    _step = "forward"

    def __call__(
        self, text: Conversation, *, max_new_tokens: int | None = None, temperature: float = 0
    ) -> str:
        """Returns the answer. It ends with the end token, or once the context is full."""
        ids = self.prompt_ids(text)
        return self._decoded(self._answer(ids, self._chunks(ids), max_new_tokens, temperature))

    def stream(
        self, text: Conversation, *, max_new_tokens: int | None = None, temperature: float = 0
    ) -> Iterator[str]:
        """Yields the same answer in pieces, as it is made."""
        ids = self.prompt_ids(text)
        answer = self._answer(ids, self._chunks(ids), max_new_tokens, temperature)
        return _Pieces(self.tokenizer).of(answer)

    def prompt_ids(self, text: Conversation) -> list[int]:
        """Returns the tokens of a prompt, in the chat template if the model has one."""
        if self.tokenizer.chat_template:
            found = _templated(self.tokenizer, _as_chat(text))["input_ids"][0]
        elif self.has_chat_template:
            found = _templated(self.processor, _in_parts(_as_chat(text)))["input_ids"][0]
        elif isinstance(text, str):
            return list(self.tokenizer(text, truncation=False, verbose=False).input_ids)
        else:
            raise InputError("The model has no chat template, so it takes a text and no messages.")
        return found.tolist()

    @property
    def has_chat_template(self) -> bool:
        return bool(self.tokenizer.chat_template or getattr(self.processor, "chat_template", None))

    def _decoded(self, answer: Iterator[int]) -> str:
        return self.tokenizer.decode(list(answer), skip_special_tokens=True)

    def _chunks(self, ids: Sequence[int]) -> Iterator[torch.Tensor]:
        """Yields the step's input for each call that these tokens need."""
        chunk = self._settings("generation")["chunk"]
        yield from torch.tensor([ids]).split(chunk, 1)

    def _answer(
        self, prompt: list[int], parts: Iterator[torch.Tensor], most: int | None, temperature: float
    ) -> Iterator[int]:
        capacity = self._settings("text")["max_tokens"]
        inputs.require_room("The prompt", len(prompt), capacity)
        if not temperature >= 0 or (most is not None and most < 0):
            raise InputError("temperature and max_new_tokens must not be negative.")
        most = (
            getattr(self._preprocessors.generation_config, "max_new_tokens", None)
            if most is None
            else most
        )
        room = capacity + 1 - len(prompt)
        return self._generate(prompt, parts, room if most is None else min(most, room), temperature)

    def _generate(
        self, prompt: list[int], parts: Iterator[torch.Tensor], most: int, temperature: float
    ) -> Iterator[int]:
        step, ids, done = self._method(self._step), list(prompt), 0
        ends, turn = self._settings("generation")["end_tokens"], object()
        self._turn = turn
        for _ in range(most):
            if self._turn is not turn:
                raise InputError("The file holds one text at a time, and another call has begun.")
            for x in parts:
                positions = torch.arange(done, done := done + x.shape[1])
                (logits,) = step.execute([x.contiguous(), positions], clone_outputs=False)
            scores = logits[0, -1]
            if self._rules:
                scores = self._rules(scores.float(), torch.tensor(ids), torch.tensor([len(prompt)]))
            ids.append(self._choice(scores, temperature))
            yield ids[-1]
            if ids[-1] in ends:
                return
            parts = self._chunks(ids[-1:])

    @cached_property
    def _rules(self) -> Rules:
        """Those of the generation config that the file does not apply by itself."""
        settings, config = self._settings("generation"), self._preprocessors.generation_config
        if settings["applies_rules"]:
            return Rules()
        return Rules.from_config(
            config, settings["end_tokens"], self._settings("text")["max_tokens"]
        )

    def _choice(self, scores: torch.Tensor, temperature: float) -> int:
        if not temperature:  # torch's threads would compete with the runtime's.
            return int(scores.float().numpy().argmax())
        config = self._preprocessors.generation_config
        top_k, top_p = (getattr(config, name, None) for name in ("top_k", "top_p"))
        count = (_USUAL_TOP_K if top_k is None else top_k) or len(scores)
        likeliest, tokens = scores.float().topk(min(count, len(scores)))
        chances = ((likeliest - likeliest[0]) / temperature).softmax(0)
        chances[chances.cumsum(0) - chances >= (top_p or torch.inf)] = 0
        return int(tokens[chances.multinomial(1)])


class ImageTextGenerator(TextGenerator):
    """Answers a question about a picture. In a chat, the picture belongs to the first question."""

    example = '"What is in this picture?", image=image, max_new_tokens=64'
    _step = "text_decoder"

    def __call__(
        self,
        text: Conversation = "Describe this picture.",
        *,
        image: media.Picture | None = None,
        max_new_tokens: int | None = None,
        temperature: float = 0,
    ) -> str:
        return self._decoded(self._answer(*self._prompt(text, image), max_new_tokens, temperature))

    def stream(
        self,
        text: Conversation = "Describe this picture.",
        *,
        image: media.Picture | None = None,
        max_new_tokens: int | None = None,
        temperature: float = 0,
    ) -> Iterator[str]:
        answer = self._answer(*self._prompt(text, image), max_new_tokens, temperature)
        return _Pieces(self.tokenizer).of(answer)

    def _chunks(self, ids: Sequence[int]) -> Iterator[torch.Tensor]:
        return (self.run("token_embedding", part)[0] for part in super()._chunks(ids))

    def _prompt(
        self, text: Conversation, image: media.Picture | None
    ) -> tuple[list[int], Iterator[torch.Tensor]]:
        if image is None:
            ids = self.prompt_ids(text)
            return ids, self._chunks(ids)
        limits, picture = self._settings("image"), media.picture_from(image)
        found, shape = (
            self._processed(text, picture),
            [limits[n] for n in ("channels", "height", "width")],
        )
        if list(found["pixel_values"].shape[-3:]) == shape:
            ids, pixels = found["input_ids"][0].tolist(), found["pixel_values"].reshape(-1, *shape)
        else:  # The file takes one picture of another size than the processor chooses.
            picture = picture.resize((shape[2], shape[1]), Image.Resampling.BILINEAR)
            tiling = [n for n in _TILING if getattr(image_processor_of(self.processor), n, None)]
            found = self._processed(text, picture, **dict.fromkeys(tiling, False))
            ids, pixels = (
                self._with_one_image(found["input_ids"][0].tolist()),
                inputs.leveled(limits, picture),
            )
        if ids.count(limits["token"]) != len(pixels) * limits["tokens"]:
            raise InputError(
                "The prompt's image tokens do not match the picture. Take them out of the text."
            )
        return ids, self._embedded(ids, pixels)

    def _processed(self, text: Conversation, picture: Image.Image, **settings: Any) -> Any:
        if image_processor_of(self.processor) is None:
            raise InputError("The model came with no image processor. Give pixels to `run`.")
        if not getattr(self.processor, "chat_template", None):
            prompt = f"{self.processor.image_token}{text}"
            return self.processor(text=prompt, images=picture, return_tensors="pt", **settings)
        chat = _in_parts(_as_chat(text))
        question = next(message for message in chat if message["role"] == "user")
        question["content"].insert(0, {"type": "image", "image": picture})
        return _templated(
            self.processor, chat, **{"processor_kwargs": settings} if settings else {}
        )

    def _with_one_image(self, ids: list[int]) -> list[int]:
        token, count = (self._settings("image")[name] for name in ("token", "tokens"))
        first, after = ids.index(token), len(ids) - ids[::-1].index(token)
        return [*ids[:first], *[token] * count, *ids[after:]]

    def _embedded(self, ids: list[int], pixels: torch.Tensor) -> Iterator[torch.Tensor]:
        """Each tile gets a call of its own, since its tokens may attend both ways."""
        limits, tiles = self._settings("image"), iter(pixels.split(1))
        for is_image, run in groupby(ids, lambda token: token == limits["token"]):
            tokens = list(run)
            if not is_image:
                yield from self._chunks(tokens)
            for _ in range(len(tokens) // limits["tokens"] if is_image else 0):
                (features,) = self.run_named(
                    "vision_encoder", {"pixel_values": next(tiles)}
                ).values()
                yield features


def _as_chat(text: Conversation) -> list[Message]:
    chat = [{"role": "user", "content": text}] if isinstance(text, str) else list(text)
    if not chat or not all(
        isinstance(each, dict) and {"role", "content"} <= set(each) for each in chat
    ):
        raise InputError("The model takes a text, or a list of messages with a role and a content.")
    return chat


def _in_parts(chat: list[Message]) -> list[Message]:
    """A processor's template wants each content as a list of typed parts."""

    def parts(content: Any) -> list[Any]:
        return [{"type": "text", "text": content}] if isinstance(content, str) else list(content)

    return [message | {"content": parts(message["content"])} for message in chat]


def _templated(owner: Any, chat: list[Message], **settings: Any) -> Any:
    return owner.apply_chat_template(
        chat,
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
        **settings,
    )

"""What sentence-transformers does around a model: prompts, pooling, dense layers, truncation."""

from dataclasses import dataclass
from typing import Any

import torch

from xnnconfigs.checking.trial import Trial
from xnnconfigs.hub.encoders.encoder import Encoder, Outputs, blueprint_of
from xnnconfigs.hub.encoders.modalities import Inputs
from xnnconfigs.hub.task import Blueprint, Model, Subject, trial

_PROBE = "The Ferry"


@dataclass(frozen=True)
class SentenceHead:
    whole: Any  # The SentenceTransformer.
    layers: torch.nn.Sequential

    @classmethod
    def of(cls, subject: Subject) -> "SentenceHead | None":
        whole = subject.checkpoint.sentence_transformer() if subject.checkpoint else None
        if whole is None or len(whole) < 2:
            return None
        layers = torch.nn.Sequential(*list(whole)[1:]).float().eval().requires_grad_(False)
        return cls(whole.float().eval(), layers)

    @property
    def prompt(self) -> str:
        return self.whole.prompts.get(self.whole.default_prompt_name) or ""

    @property
    def skips_prompts(self) -> bool:
        return not all(getattr(layer, "include_prompt", True) for layer in self.layers)

    @property
    def lowers_case(self) -> bool:
        return bool(getattr(self.whole[0], "do_lower_case", False))

    def planned(self, subject: Subject, main: Encoder) -> Blueprint:
        """A prompt that the pooling skips has a length of its own, so it gets its own method."""
        prompts = {"sentence_embedding": self.prompt}
        if self.skips_prompts:
            named = {name: text for name, text in self.whole.prompts.items() if text}
            prompts |= {f"{name}_embedding": text for name, text in named.items()} | prompts
        methods = [self._method(name, main, prompt) for name, prompt in prompts.items()]
        reads_text = main.inputs[0] == "input_ids"
        plan = blueprint_of(subject, [main, *methods])
        plan.preprocessing["embedding"] = {
            "prompts": {name: text or "" for name, text in self.whole.prompts.items()},
            "default_prompt": self.whole.default_prompt_name,
            "lower_case": self.lowers_case,
        }
        plan.most_tokens = min(plan.most_tokens or 0, self.whole.max_seq_length or 2**31) or None
        if reads_text and getattr(subject.tokenizer, "pad_token", None):  # `encode` needs one.
            found = (self._encoded(subject, name, prompt) for name, prompt in prompts.items())
            plan.trials += [
                t for t in found if t.call.inputs[0].shape[1] <= (plan.most_tokens or 0)
            ]
        return plan

    def _method(self, name: str, main: Encoder, prompt: str) -> Encoder:
        skipped = 0
        if prompt and self.skips_prompts:
            skipped = int(self.whole.preprocess([_PROBE], prompt=prompt).get("prompt_length", 0))

        def pooled(model: Model, inputs: Inputs) -> Outputs:
            features = {"token_embeddings": main.run(model, inputs)["last_hidden_state"], **inputs}
            if skipped:  # The library's own way branches on the data.
                mask = inputs["attention_mask"]
                features["attention_mask"] = mask * (mask.cumsum(1) > skipped)
            embeddings = self.layers(features)["sentence_embedding"]
            return {"embeddings": embeddings[..., : self.whole.truncate_dim]}

        return Encoder(name, main.modality, pooled, ["embeddings"], self.layers)

    def _encoded(self, subject: Subject, method: str, prompt: str) -> Trial:
        """The library's `encode` beside the file, on the tokens that `hub.load` makes."""
        text = (prompt + _PROBE).lower() if self.lowers_case else prompt + _PROBE
        ids = subject.tokenizer(text, return_tensors="pt").input_ids
        wanted = self.whole.encode([_PROBE], prompt=prompt or None, convert_to_tensor=True)
        return trial(method, [ids, torch.ones_like(ids)], [wanted.clone()])

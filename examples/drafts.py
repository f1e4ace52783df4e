"""SmolLM2-1.7B checks the drafts of SmolLM2-135M, several tokens in one call.

The tokens are those of plain greedy decoding. Argument: a question.
"""

import sys
import time
from pathlib import Path

import torch
import transformers
from executorch.runtime import Runtime

from xnnconfigs import hub

LARGE, SMALL = "HuggingFaceTB/SmolLM2-1.7B-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
DRAFTED, MOST_TOKENS = 4, 96


class Decoder:
    """A file, and the tokens that its cache holds."""

    def __init__(self, path: Path) -> None:
        self.program = Runtime.get().load_program(path)
        self.forward = self.program.load_method("forward")
        self.cached: list[int] = []

    def next_tokens(self, ids: list[int], count: int = 1) -> list[int]:
        """The best token after each of the last `count`. A rejected draft is overwritten."""
        start = min(len(self.cached), len(ids) - count)
        start = next((at for at in range(start) if self.cached[at] != ids[at]), start)
        (logits,) = self.forward.execute([torch.tensor([ids[start:]]), torch.tensor([start])])
        self.cached = list(ids)
        return logits[0, -count:].argmax(-1).tolist()


def generate(large: Decoder, small: Decoder | None, prompt: list[int], end: int) -> list[int]:
    answer: list[int] = []
    while len(answer) < MOST_TOKENS and end not in answer:
        draft: list[int] = []
        while small and len(draft) < DRAFTED:
            draft += small.next_tokens(prompt + answer + draft)
        best = large.next_tokens(prompt + answer + draft, len(draft) + 1)
        agreed = next((at for at, token in enumerate(draft) if token != best[at]), len(draft))
        answer += best[: agreed + 1]
    return answer[: answer.index(end) if end in answer else None][:MOST_TOKENS]


def main(question: str = "Write a Python function that tests whether a number is prime.") -> None:
    files = {LARGE: Path("large.pte"), SMALL: Path("small.pte")}
    for name, logits in ((LARGE, DRAFTED + 1), (SMALL, 1)):
        if not files[name].exists():
            hub.export(name, files[name], quantize="int4", logits=logits, progress=print)
    tokenizer = transformers.AutoTokenizer.from_pretrained(LARGE)
    chat = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True).input_ids
    large, small, answers = Decoder(files[LARGE]), Decoder(files[SMALL]), []
    for label, drafter in (("plain", None), ("with drafts", small)):
        for decoder in (large, small):
            decoder.next_tokens(prompt)
        start = time.perf_counter()
        answers.append(generate(large, drafter, prompt, tokenizer.eos_token_id))
        print(f"{label}: {len(answers[-1]) / (time.perf_counter() - start):.1f} tokens/s")
    print(tokenizer.decode(answers[1]))
    print("the same tokens" if answers[0] == answers[1] else "rounding has changed a near tie")


if __name__ == "__main__":
    main(*sys.argv[1:2])

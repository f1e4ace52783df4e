"""Tokens a second in real answers, where drafts and the prefix cache count.

Our files run through ExecuTorch's own TextLLMRunner, and llama.cpp's through llama-cpp-python.
"Q4_0-lookup" and "Q4_0-draft" give llama.cpp three drafts, looked up or from SmolLM2-135M. Each
turn sends the whole chat, as apps do. The prompts are model-written.
"""

import statistics
import time
from argparse import Namespace
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch

from benchmarks import llama_cpp
from benchmarks.harness import arguments, show
from benchmarks.language_models import SMALL, file_of
from xnnconfigs.compat.names import set_runtime_threads
from xnnconfigs.runtime.calls import Call
from xnnconfigs.runtime.counting import counts
from xnnconfigs.runtime.loading import import_kernels
from xnnconfigs.runtime.timing import EngineProcess, start_loading

ENGINES = ("int4-plain", "int4", "int4-draft", "Q4_0", "Q4_0-lookup", "Q4_0-draft")
_ANSWER_TOKENS, _COUNTED_TOKENS = 96, 48
_PAGE = " ".join(topics["exceptions"].split())[:1200]
_NOTE = (
    "dear all, the libary will be closed on monday becuase of work on the roof. books that are due "
    "on that day can be brought back on tuesday with out a fee. the reading room stays open, but "
    "you have to use the side entrance. sorry for any trubble."
)
_CODE = """\
def mean(rows):
    total = 0
    for row in rows:
        total += row.value
    return total / len(rows)"""
PROMPTS = {
    "write code": "Write a Python function that counts the words in a text file.",
    "summarize": f"Give a summary of this page:\n{_PAGE}",
    "proofread": f"Fix the mistakes in this note:\n{_NOTE}",
    "edit code": f"Add a docstring and type hints:\n{_CODE}",
    "ask a page": f"{_PAGE}\nHow does a program raise an exception?",
    "advice": "How do I repair a flat bicycle tyre?",
    "explain": "Why does ice float on water?",
    "story": "Tell a short story about a night train.",
}


@dataclass(frozen=True)
class Answer:
    text: str
    times: list[float]  # The start, and then each token's.

    @property
    def rate(self) -> float:
        return (len(self.times) - 2) / (self.times[-1] - self.times[1])


class _Assistant:
    def __init__(self, threads: int, name: str, path: Path, draft: str | Path | None) -> None:
        import transformers

        self._tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self._peer = llama_cpp.Chatter(threads, path, draft) if path.suffix == ".gguf" else None
        if not self._peer:
            import_kernels(path)
            set_runtime_threads(threads)
            from executorch.extension.llm.runner import TextLLMRunner

            start_loading()
            self._runner = TextLLMRunner(
                str(path), transformers.utils.cached_file(name, "tokenizer.json")
            )

    def answer(self, turns: list[str], temperature: float) -> Answer:
        chat = [{"role": ("user", "assistant")[n % 2], "content": x} for n, x in enumerate(turns)]
        prompt = self._tokenizer.apply_chat_template(
            chat, tokenize=False, add_generation_prompt=True
        )
        pieces, times = list[str](), [time.perf_counter()]

        def note(piece: str) -> None:
            pieces.append(piece)
            times.append(time.perf_counter())

        if self._peer:
            for token in islice(
                self._peer.tokens(self._tokenizer.encode(prompt), temperature), _ANSWER_TOKENS
            ):
                note(self._tokenizer.decode(token))
                if token == self._tokenizer.eos_token_id:
                    break
        else:
            from executorch.extension.llm.runner import GenerationConfig

            self._runner.reset()
            settings = GenerationConfig(
                echo=False, max_new_tokens=_ANSWER_TOKENS, temperature=temperature
            )
            with suppress(UnicodeDecodeError):  # Its Python binding fails on a part of a character.
                self._runner.generate(prompt, settings, note)
        return Answer("".join(pieces).removesuffix(self._tokenizer.eos_token), times)

    def calls(self, question: str, answer: str) -> list[Call]:
        """Returns the calls that the runner makes for this answer."""
        chat = [{"role": "user", "content": question}]
        prompt = self._tokenizer.apply_chat_template(chat, add_generation_prompt=True).input_ids
        steps = enumerate(self._tokenizer.encode(answer)[:_COUNTED_TOKENS], len(prompt))
        first = Call([torch.tensor([prompt]), torch.arange(len(prompt))])
        return [
            first,
            *(Call([torch.tensor([[token]]), torch.tensor([at])]) for at, token in steps),
        ]


def _files(engine: str, options: Namespace) -> tuple[Path, str | Path | None]:
    if engine.startswith("int4"):
        return file_of(options.model, engine, options), None
    kind, _, draft = engine.partition("-")
    return file_of(options.model, kind, options), file_of(
        SMALL, kind, options
    ) if draft == "draft" else draft or None


def _race(processes: dict[str, EngineProcess], temperature: float) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = []
    waits: dict[str, float] = {}
    for name, question in PROMPTS.items():
        answers = {
            e: p.ask(_Assistant.answer, [question], temperature) for e, p in processes.items()
        }
        rows.append({f"tokens/s at {temperature}": name} | {e: x.rate for e, x in answers.items()})
        for engine, answer in answers.items() if name == "summarize" else ():
            second = processes[engine].ask(
                _Assistant.answer, [question, answer.text, "Shorter, please."], temperature
            )
            waits[engine] = second.times[1] - second.times[0]
    title, first = next(iter(rows[0])), next(iter(processes))
    ratios = {engine: [row[engine] / row[first] for row in rows] for engine in processes}
    return [
        *rows,
        {title: "geometric mean"}
        | {e: statistics.geometric_mean(row[e] for row in rows) for e in processes},
        {title: f"times {first}"} | {e: statistics.geometric_mean(x) for e, x in ratios.items()},
        {title: "on the worst prompt"} | {e: min(x) for e, x in ratios.items()},
        {title: "second turn's first token, s"} | waits,
    ]


def main() -> None:
    parser = arguments(__doc__, ENGINES)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--temperatures", type=float, nargs="*", default=[0, 0.8])
    options = parser.parse_args()
    files = {engine: _files(engine, options) for engine in options.engines}
    if options.build_only:
        return
    processes = {
        e: EngineProcess(_Assistant, options.threads, options.model, *x) for e, x in files.items()
    }
    for process in processes.values():
        process.ask(_Assistant.answer, ["Say hi."], 0)
    for temperature in options.temperatures:
        show(_race(processes, temperature))
    for engine, (path, _) in files.items() if options.instructions else ():
        if path.suffix == ".pte":
            process, question = processes[engine], PROMPTS["write code"]
            calls = process.ask(
                _Assistant.calls, question, process.ask(_Assistant.answer, [question], 0).text
            )
            mean = statistics.mean(counts(path, calls, options.instructions)[1:])
            print(
                f"{engine}: {mean:.1f} million instructions for each token of an answer with code",
                flush=True,
            )


if __name__ == "__main__":
    main()

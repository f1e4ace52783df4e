"""Whisper's time and word error rate on real speech, by the length of the clip.

"whole" is our int8 file, and "short" the same with --short-audio. whisper.cpp runs in float16. The
clips and their transcripts are Asterisk's English prompts, and the calibration clips are
PocketSphinx's test data. They come from Debian's asterisk-core-sounds-en,
asterisk-core-sounds-en-g722 and pocketsphinx-testdata, and ffmpeg decodes them.
"""

import gzip
import re
import statistics
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks import whisper_cpp
from benchmarks.harness import Figures, arguments, built, save_curves, show
from xnnconfigs.compat.names import set_runtime_threads
from xnnconfigs.runtime.timing import EngineProcess

_RATE, _SHORT_CLIPS, _JOINED_SECONDS = 16000, 40, (6, 10, 15, 20, 28)
_SOUNDS = Path("/usr/share/asterisk/sounds/en")
_TRANSCRIPTS = Path("/usr/share/doc/asterisk-core-sounds-en/core-sounds-en.txt.gz")
_CALIBRATION = Path("/usr/share/pocketsphinx/test/data/cards")


@dataclass(frozen=True)
class Clip:
    samples: np.ndarray
    text: str


def _clips() -> dict[str, list[Clip]]:
    """Returns short prompts as they are, and three joined ones of each length."""
    with gzip.open(_TRANSCRIPTS, "rt") as file:
        entries = re.findall(r"(?m)^([\w-]+): ([A-Za-z ,.'?]+)$", file.read())
    single = []
    for name, text in entries[1::2]:
        if 4 <= len(text.split()) <= 14 and (path := _SOUNDS / f"{name}.g722").exists():
            command = [
                "ffmpeg",
                "-v",
                "error",
                "-i",
                str(path),
                "-ar",
                str(_RATE),
                "-f",
                "f32le",
                "-",
            ]
            single.append(
                Clip(np.frombuffer(subprocess.check_output(command), np.float32).copy(), text)
            )

    def joined(first: int, seconds: int) -> Clip:
        ends = np.cumsum([len(clip.samples) for clip in single[first:]])
        parts = single[first:][: int((ends <= seconds * _RATE).sum())]
        return Clip(np.concatenate([x.samples for x in parts]), " ".join(x.text for x in parts))

    longer = {f"up to {n} s": [joined(first, n) for first in (0, 15, 30)] for n in _JOINED_SECONDS}
    return {"short": single[:_SHORT_CLIPS], **longer}


def _export(path: Path, name: str, is_short: bool) -> Figures:
    from xnnconfigs import hub

    clips = sorted(_CALIBRATION.glob("*.wav"))
    hub.export(name, path, quantize="int8", calibration=clips, short_audio=is_short, one_file=True)
    return {"file MB": path.stat().st_size / 1e6}


def _load(threads: int, path: Path) -> Callable[[np.ndarray], str]:
    if path.suffix != ".pte":
        return whisper_cpp.load(threads, path)
    from xnnconfigs import hub

    model = hub.load(path)
    set_runtime_threads(threads)
    return model


def _heard(transcribe: Callable[[np.ndarray], str], samples: np.ndarray) -> tuple[str, float]:
    start = time.perf_counter()
    return transcribe(samples), time.perf_counter() - start


def main() -> None:
    import jiwer

    parser = arguments(__doc__, ("short", "whole", "whisper.cpp"))
    parser.add_argument("--model", default="openai/whisper-tiny")
    options, paths = parser.parse_args(), {}
    for engine in options.engines:
        stem, reuse = (
            options.folder / f"{Path(options.model).name}-{engine}",
            engine in options.reuse,
        )
        if engine == "whisper.cpp":
            figures = built(
                path := stem.with_suffix(".ggml"), reuse, whisper_cpp.build, options.model
            )
        else:
            figures = built(
                path := stem.with_suffix(".pte"), reuse, _export, options.model, engine == "short"
            )
        paths[engine] = path
        show([{"engine": engine, **figures}])
    if options.build_only:
        return
    processes = {
        engine: EngineProcess(_load, options.threads, path) for engine, path in paths.items()
    }
    rows, curves, groups = [], {engine: list[tuple[float, float]]() for engine in paths}, _clips()
    for process in processes.values():
        process.ask(_heard, groups["short"][0].samples)
    for group, clips in groups.items():
        results = [{e: p.ask(_heard, clip.samples) for e, p in processes.items()} for clip in clips]
        seconds, wanted = (
            statistics.mean(len(x.samples) for x in clips) / _RATE,
            [_plain(x.text) for x in clips],
        )
        row = {"clips": group, "mean s": seconds, "words": len(" ".join(wanted).split())}
        for engine in processes:
            texts, times = zip(*(each[engine] for each in results), strict=True)
            row[f"{engine} ms"] = 1e3 * statistics.mean(times)
            row[f"{engine} WER %"] = 100 * jiwer.wer(wanted, list(map(_plain, texts)))
            curves[engine].append((seconds, 1e3 * statistics.mean(times)))
        rows.append(row)
    show(rows)
    save_curves(options.folder, f"speech-{Path(options.model).name}", curves)


def _plain(text: str) -> str:
    return " ".join(re.sub(r"[^\w\s]", "", text.lower().replace("-", " ")).split())


if __name__ == "__main__":
    main()

"""The commands for a transformers model."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import xnnconfigs
from xnnconfigs.core.files import check_writable, require_pte, write_atomically
from xnnconfigs.report.page import page
from xnnconfigs.tools import files
from xnnconfigs.tools.arguments import (
    Cpu,
    Disable,
    Enable,
    Json,
    KeepFloat,
    MaxLoss,
    MaxSize,
    NoAutoload,
    Page,
    Profile,
    Quantize,
    RemoteCode,
    Skip,
    Strict,
    Weights,
    WeightsOfFile,
    image_size_of,
    options_of,
    registry_of,
)
from xnnconfigs.tools.console import (
    print_json,
    print_lines,
    quiet_transformers,
    reported,
    stdout_to_stderr,
    working,
)


def export(
    model: Annotated[
        str,
        Argument(
            metavar="NAME_OR_FOLDER",
            help="A transformers model: its name on the hub, or its folder.",
        ),
    ],
    output: Annotated[Path, Option("-o", "--output", help="The file to write.")] = Path(
        "model.pte"
    ),
    task: Annotated[
        str | None, Option(help="What the model does. By default, what it was saved for.")
    ] = None,
    capacity: Annotated[
        int | None, Option(help="The longest text in tokens, prompt and answer together.")
    ] = None,
    chunk: Annotated[int | None, Option(help="The most tokens in one call of a decoder.")] = None,
    batch: Annotated[int | None, Option(help="The most texts or pictures in one call.")] = None,
    seconds: Annotated[int | None, Option(help="The longest sound, in seconds.")] = None,
    image_size: Annotated[
        str | None,
        Option(metavar="HxW", help="A fixed size for pictures. By default the processor decides."),
    ] = None,
    logits: Annotated[
        int | None, Option(metavar="N", help="Return the logits of a call's last N tokens.")
    ] = None,
    draft: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help='For speculative decoding: a smaller model, "lookup" (the default) or "none".',
        ),
    ] = None,
    no_prefix_cache: Annotated[
        bool, Option("--no-prefix-cache", help="Compute a prompt again even if the cache holds it.")
    ] = False,
    short_audio: Annotated[
        bool,
        Option(
            "--short-audio",
            help="Speed up Whisper on short speech. It needs clips in --calibration.",
        ),
    ] = False,
    one_file: Annotated[
        bool,
        Option("--one-file", help="Do not write the second file, which is for the ASR runner."),
    ] = False,
    revision: Annotated[str | None, Option(help="A commit, branch or tag on the hub.")] = None,
    trust_remote_code: RemoteCode = False,
    weights: Weights = None,
    cpu: Cpu = None,
    explain: Annotated[bool, Option("--explain", help="Print the full report.")] = False,
    html: Page = None,
    profile: Profile = False,
    as_json: Json = False,
    enable: Enable = None,
    disable: Disable = None,
    strict: Strict = None,
    quantize: Quantize = None,
    keep_float: KeepFloat = None,
    calibration: Annotated[
        Path | None,
        Option(
            metavar="FILE_OR_FOLDER",
            help="Your own text, pictures or sound, to calibrate and measure with.",
        ),
    ] = None,
    max_size: MaxSize = None,
    max_loss: MaxLoss = None,
    skip: Skip = None,
    no_autoload: NoAutoload = False,
) -> None:
    """Export a model from the hub or a folder to a .pte, and check it."""
    given = dict(locals())
    with working() as say:
        for path in filter(None, (output, weights, html)):
            check_writable(path, Path(model))
        quiet_transformers()
        xnnconfigs.hub.require_extra()
        from xnnconfigs.hub import summary
        from xnnconfigs.hub.request import ExportRequest
        from xnnconfigs.hub.run import export
        from xnnconfigs.hub.task import Shortcuts, Sizes
        from xnnconfigs.pipeline.write import Destination
        from xnnconfigs.tools.bench import peak_after_export

        sizes = Sizes(capacity, chunk, batch, seconds, image_size_of(image_size), logits)
        is_saved = calibration and calibration.suffix in (".pt", ".pth")
        samples = files.load_samples(calibration) if calibration and is_saved else calibration
        options, destination = (
            options_of(given) | {"calibration": samples},
            Destination(output, weights),
        )
        request = ExportRequest(
            model,
            destination,
            task,
            sizes,
            options,
            trust_remote_code,
            revision,
            cpu,
            one_file,
            profile,
            Shortcuts(draft, not no_prefix_cache, short_audio),
        )
        result = export(request, say)
        if html:
            write_atomically(html, lambda file: file.write(page(model, [result.report]).encode()))
        peak = peak_after_export(result.files[0], result.weights, say)
    if as_json:
        print_json(**summary.as_json(result, peak))
    else:
        print_lines(
            summary.lines(
                result, explain or profile, summary.memory_lines(result, peak) if peak else []
            )
        )


def run(
    model: Annotated[
        Path, Argument(metavar="MODEL.pte", help="A file from export.", readable=False)
    ],
    inputs: Annotated[
        list[str] | None,
        Argument(
            metavar="[INPUT]...",
            help="Texts, and the path of a picture or a sound. With none, it starts a chat.",
            show_default=False,
        ),
    ] = None,
    output: Annotated[
        Path | None, Option("-o", "--output", help="Where a picture, masks or speech are saved.")
    ] = None,
    max_new_tokens: Annotated[
        int | None, Option(min=0, help="The most tokens in an answer.")
    ] = None,
    temperature: Annotated[
        float | None, Option(min=0, help="Sample the answer. Without this, it is greedy.")
    ] = None,
    language: Annotated[
        str | None, Option(help="The spoken language. Without this, Whisper detects it.")
    ] = None,
    timestamps: Annotated[
        bool, Option("--timestamps", help="Give the start and end of each of Whisper's segments.")
    ] = False,
    top_k: Annotated[int | None, Option(min=1, help="How many labels to give.")] = None,
    threshold: Annotated[float | None, Option(help="The least score of an object.")] = None,
    weights: WeightsOfFile = None,
    trust_remote_code: RemoteCode = False,
    as_json: Json = False,
    skip: Skip = None,
    no_autoload: NoAutoload = False,
) -> None:
    """Run an exported file on a text, a picture or a sound, or chat with it."""
    settings = {
        "max_new_tokens": max_new_tokens,
        "temperature": temperature,
        "language": language,
        "timestamps": timestamps or None,
        "top_k": top_k,
        "threshold": threshold,
    }
    with reported():
        with stdout_to_stderr():
            require_pte(model)
            quiet_transformers()
            registry = registry_of(skip, no_autoload)
            loaded = xnnconfigs.hub.load(
                model, weights=weights, trust_remote_code=trust_remote_code, registry=registry
            )
        from xnnconfigs.tools.run import Invocation, answer

        given = {name: value for name, value in settings.items() if value is not None}
        answer(loaded, Invocation.of(loaded, inputs or [], given), output, as_json)

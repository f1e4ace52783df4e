"""An exported file on the real runtime. Each task's class adds what surrounds its methods."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import torch
from executorch.runtime import Method, Program

from xnnconfigs.core.errors import InputError, unknown
from xnnconfigs.hub.processors import tokenizer_of
from xnnconfigs.hub.running import processor_files
from xnnconfigs.runtime import manifest as manifests
from xnnconfigs.runtime.loading import load_program
from xnnconfigs.runtime.manifest import Manifest


@dataclass(frozen=True)
class OpenFile:
    path: Path
    program: Program
    manifest: Manifest
    trust_remote_code: bool = False

    @classmethod
    def at(cls, path: Path, weights: Path | None, trust_remote_code: bool = False) -> "OpenFile":
        manifest = manifests.of_file(path)
        if manifest is None:
            raise InputError(
                f"{path} has no manifest, so it is not known how to feed it. Only `xnnconfigs "
                "export` writes one, from version 0.5 on. To check a file from `lower`, run "
                "`xnnconfigs verify MODEL.pt2 --pte FILE`."
            )
        program = load_program(path, manifest.weights_of(path, weights))
        return cls(path.absolute(), program, manifest, trust_remote_code)


class LoadedModel:
    """An exported file, with its tokenizer or processor. `hub.load` returns one.

    A task's subclass defines `__call__`, which prepares the inputs and reads the results.
    """

    example: ClassVar[str] = ""
    """The arguments of one call, as Python source. `export` prints them."""
    takes_list: ClassVar[bool] = False
    """Whether `xnnconfigs run` passes its texts as one list, or else one by one."""

    def __init__(self, file: OpenFile) -> None:
        self._file = file

    def __call__(self, *arguments: Any, **settings: Any) -> Any:
        raise InputError(
            f"No installed plugin says how to run the task {self.manifest.task!r}. Install the one "
            "that exported the file, or call its methods with `run`."
        )

    @property
    def manifest(self) -> Manifest:
        """The file's description. Its attributes are the keys of the manifest's JSON."""
        return self._file.manifest

    @property
    def processor(self) -> Any:
        """The tokenizer or processor that was written with the file, or None."""
        return self._preprocessors.processor

    @property
    def tokenizer(self) -> Any:
        """The tokenizer. It raises `InputError` if the model came without one."""
        found = tokenizer_of(self.processor)
        if found is None:
            raise InputError("The model came with no tokenizer. Give token ids to `run`.")
        return found

    def run(self, method: str, *inputs: Any) -> list[Any]:
        """Calls a method of the file. An input beyond its limits is an `InputError`."""
        if method not in self._file.program.method_names:
            raise InputError(unknown("method", method, self._file.program.method_names))
        signature = self.manifest.methods.get(method)
        arguments = signature.inputs if signature else []
        if len(inputs) != len(arguments):
            raise InputError(
                f"The method is {method}{signature or '()'}, and got {len(inputs)} inputs."
            )
        for argument, given in zip(arguments, inputs, strict=True):
            argument.check(given)
        dense = [x.contiguous() if isinstance(x, torch.Tensor) else x for x in inputs]
        return list(self._method(method).execute(dense))

    def run_named(self, method: str, inputs: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        """Calls a method with the inputs that it names, and returns its outputs by name."""
        signature, ordered = self.manifest.methods[method], []
        for argument in signature.inputs:
            if argument.name not in inputs:
                raise InputError(f"The method {method} needs the input {argument}.")
            ordered.append(inputs[argument.name].to(getattr(torch, argument.dtype)))
        names = [each.name for each in signature.outputs]
        return dict(zip(names, self.run(method, *ordered), strict=True))

    def _method(self, name: str) -> Method:
        method = self._file.program.load_method(name)
        assert method
        return method

    def _settings(self, kind: str) -> dict[str, Any]:
        return self.manifest.preprocessing.get(kind, {})

    @cached_property
    def _preprocessors(self) -> processor_files.Preprocessors:
        return processor_files.load(self._file.path, self.manifest, self._file.trust_remote_code)

"""The report's data. docs/report.md describes its JSON form."""

from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from xnnconfigs.core.refusal import Cause
from xnnconfigs.report.text import render

FORMAT_VERSION = 1
Reading = Literal["filled length", "window", "whole capacity"]


@dataclass
class Leftover:
    """A node that runs on a fallback kernel."""

    name: str
    op: str
    inputs: list[str]
    outputs: list[str]
    module: str
    source: str
    config: str | None
    cause: Cause
    reason: str
    advice: str
    cost_us: float
    has_kernel: bool = True
    """False if the stock runtime cannot run it, and so cannot load the file."""
    called: str = ""
    """What the model called, such as "mish" for one of its parts."""
    charged_to: str = ""
    """The name of the leftover that it stays outside with, or its own."""
    cuts: bool = False
    """Whether it cuts a delegate in two. Its estimated cost then includes the cut's."""


@dataclass
class NearMiss:
    """A place where a rewrite found most of its pattern, and left it alone."""

    config: str
    op: str
    module: str
    source: str
    cause: Cause
    reason: str
    advice: str


@dataclass
class Cache:
    """A buffer or input that is written by position."""

    name: str
    tensor: str
    in_place: bool
    why_copied: str
    read: Reading
    why_read: str


@dataclass
class StoredWeight:
    """What `quantize=` made of a weight."""

    name: str
    format: str
    bytes: int
    why_float: str = ""
    smoothed: bool = False
    float_channels: int = 0
    static: bool = False
    widened: bool = False
    """Static int8 would have cost too much accuracy here."""
    group_size: int | None = None
    rotated: bool = False
    kernel: str = ""

    @property
    def form(self) -> str:
        """Such as "int4 in groups of 32"."""
        if self.format != "int4":
            return self.format
        return f"int4 in groups of {self.group_size}" if self.group_size else "int4 per channel"


@dataclass
class Part:
    """Something that takes room."""

    name: str
    bytes: int


@dataclass
class Footprint:
    """The sizes of a finished file, and the largest parts of each."""

    file_bytes: int
    planned_bytes: int
    in_file: list[Part]
    in_memory: list[Part]


@dataclass
class Checked:
    """The verdict on the file."""

    outcome: str
    why_not_measured: str
    lines: list[str]
    accuracy: dict[str, Any] | None


@dataclass
class Stretch:
    """One delegate, or the leftovers that run between two."""

    delegated: bool
    cost_us: float
    ops: dict[str, int]
    nodes: list[str]
    leftovers: list[Leftover] = field(default_factory=list)
    region: str = ""
    """The method, or the straight-line part of it, that this is in."""
    place: str = ""
    """The branch or loop that this is in, if it is in one."""


@dataclass
class Report:
    """What the latest lowering delegated, and why the rest stayed outside. Print it."""

    partitioner: str = "xnnconfigs"
    methods: list[list[Stretch]] = field(default_factory=list)
    fired: Counter[str] = field(default_factory=Counter)
    plugins: dict[str, str | None] = field(default_factory=dict)
    measured: bool = False
    near_misses: list[NearMiss] = field(default_factory=list)
    caches: list[Cache] = field(default_factory=list)
    footprint: Footprint | None = None
    weights: list[StoredWeight] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    check: Checked | None = None

    @property
    def stretches(self) -> list[Stretch]:
        """Those of all methods, in the order in which they run."""
        return [stretch for method in self.methods for stretch in method]

    @property
    def delegates(self) -> int:
        """How many there are, in all methods."""
        return sum(stretch.delegated for stretch in self.stretches)

    @property
    def leftovers(self) -> list[Leftover]:
        """The nodes that stay outside, in all methods."""
        return [leftover for stretch in self.stretches for leftover in stretch.leftovers]

    def to_dict(self) -> dict[str, Any]:
        """The JSON form, which docs/report.md describes."""
        return {
            "partitioner": self.partitioner,
            "notes": self.notes,
            "costs": "measured" if self.measured else "estimated",
            "delegates": self.delegates,
            "methods": [[asdict(stretch) for stretch in method] for method in self.methods],
            "fired": dict(sorted((+self.fired).items())),
            "plugins": self.plugins,
            "near_misses": [asdict(miss) for miss in self.near_misses],
            "caches": [asdict(cache) for cache in self.caches],
            "weights": [asdict(weight) for weight in self.weights],
            "footprint": asdict(self.footprint) if self.footprint else None,
            "check": asdict(self.check) if self.check else None,
        }

    def __str__(self) -> str:
        return render(self)

"""What `hfx inspect` finds."""

from dataclasses import dataclass, field

from hfx.data.spec import Spec, describe


@dataclass(frozen=True)
class SplitReport:
    """The size and features of one split."""

    name: str
    # None where all of it would have to be read to tell.
    rows: int | None
    files: int
    bytes: int
    features: dict[str, str]


@dataclass(frozen=True)
class Report:
    """What a path is, whether stock `load_dataset` reads it, and what to run next."""

    path: str
    kind: str
    splits: list[SplitReport]
    # Whether stock `load_dataset(path)` gives the right data; None where that is not sure.
    stock_reads_it: bool | None
    stock_detail: str
    next_command: str
    notes: list[str] = field(default_factory=list)


def described(spec: Spec) -> dict[str, str]:
    return {name: describe(child) for name, child in spec.items()}

"""What `hfx inspect` finds."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

from hfx.common.text import listed, printable, shortened, size, table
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


@dataclass(frozen=True, repr=False)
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

    def to_dict(self) -> dict[str, Any]:
        """What the command line prints with --json."""
        return asdict(self)

    def __repr__(self) -> str:
        return printable("\n".join(self._lines()))

    def _lines(self) -> Iterator[str]:
        yield f"{self.path}: {self.kind}"
        if splits := self.splits:
            rows = [
                [s.name, "?" if s.rows is None else f"{s.rows:,}", f"{s.files:,}", size(s.bytes)]
                for s in splits
            ]
            yield from table([["split", "rows", "files", "size"], *shortened(rows)])
        sharing: dict[tuple[tuple[str, str], ...], list[str]] = {}
        for split in filter(lambda split: split.features, splits):
            sharing.setdefault(tuple(split.features.items()), []).append(split.name)
        for features, names in sharing.items():
            yield "Features:" if len(sharing) == 1 else f"Features of {listed(names)}:"
            for name, feature in features:
                yield f"  {name}: {feature}".replace("\n", "\\n")
        answer = {True: "Yes", False: "No", None: "Perhaps"}[self.stock_reads_it]
        yield f"Does stock load_dataset read it correctly? {answer}. {self.stock_detail}"
        yield from self.notes
        yield f"Next: {self.next_command}"


def described(spec: Spec) -> dict[str, str]:
    return {name: describe(child) for name, child in spec.items()}

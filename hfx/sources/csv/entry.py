"""CSV and TSV as entries of the registry."""

import re
from collections.abc import Iterator, Sequence
from functools import partial, reduce

from hfx.common.errors import HfxError
from hfx.common.text import listed
from hfx.common.threads import map_io
from hfx.data.spec import value
from hfx.format.snapshot import Snapshot
from hfx.sources.base import Source, Split
from hfx.sources.csv.part import CsvPart
from hfx.sources.csv.types import CsvTypes
from hfx.sources.entry import Description, Format, Groups, Input, Rank, Request
from hfx.sources.inflate import COMPRESSED

_USUAL = {"csv": ",", "tsv": "\t"}
_TEXT = (value("string"), value("large_string"))


def _source(groups: Groups, request: Request) -> Source:
    def opened(each: Input) -> CsvPart:
        return CsvPart(each.files[0], each.name, _USUAL[each.format or ""], request.schema)

    splits, notes, warnings = [], list[str](), list[str]()
    for key, inputs in groups.items():
        parts = map_io(opened, inputs)
        headed = [part for part in parts if part.header.names]
        if not headed and len(groups) == 1:
            raise HfxError(f"{inputs[0]} is empty: the source holds no records.")
        for part in headed:
            _require_features(part, request)
        notes += [*_differences(headed)][:1]
        warnings += [warning for part in headed for warning in _doubts(part)][:1]
        types = reduce(CsvTypes.merge, (part.unread_types for part in parts))
        types = types.with_text(_stored_as_text(request.appended_to, key[0]))
        splits.append(Split(*key, parts, request.schema, None if request.schema else types))
    return Source(splits, notes=notes, warnings=warnings)


def _stored_as_text(export: Snapshot | None, config: str) -> Iterator[str]:
    """Where earlier rows had the code 00601, an appended 10001 is no number either."""
    for split in export.splits if export else ():
        features = export.features_of(split) if export and split.config == config else {}
        yield from (name for name, spec in features.items() if spec in _TEXT)


def _require_features(part: CsvPart, request: Request) -> None:
    for name in part.header.names if request.schema else ():
        is_wanted = name in (request.columns or [name])
        if request.schema and is_wanted and name not in request.schema.spec:
            raise HfxError(
                f"{part.files[0]} has the column {name!r}, which the features lack. Add it to "
                "them, or leave it out with --columns."
            )


def _differences(parts: Sequence[CsvPart]) -> Iterator[str]:
    first = _named(parts[0]) if parts else set()
    for part in parts[1:]:
        if first.isdisjoint(own := _named(part)):
            raise HfxError(
                f"{part.files[0]} shares no column with {parts[0].files[0]}. If its header is "
                "missing, add it. If it is another table, convert it on its own, or give each "
                "file a config: --pattern '{config}.*'."
            )
        if own != first:
            yield (
                f"{part.name} and {parts[0].name} differ in the columns "
                f"{listed(sorted(own ^ first))}. Rows get nulls for those that their file lacks."
            )


def _named(part: CsvPart) -> set[str]:
    return set(part.header.names) - set(part.header.padding)


def _doubts(part: CsvPart) -> Iterator[str]:
    names, where = part.header.names, f"{part.files[0]}, line {part.header.line}"
    is_counted = list(names) == list(map(str, range(len(names))))  # As pandas names columns.
    if not is_counted and all(re.fullmatch(r"[-+]?[\d.,]+([eE][-+]?\d+)?", n) for n in names):
        yield f"{where}: the column names are numbers. If that is a row, add a header above it."
    elif len(names) > 1 and all(name.startswith(" ") for name in names[1:]):
        yield (
            f"{where}: a space follows each delimiter. It stays in the names and cells, which "
            "makes numbers text. Save the file without those spaces."
        )


def _describe(splits: Sequence[Split], formats: set[str], _: Snapshot) -> Description:
    parts = [part for split in splits for part in split.parts if isinstance(part, CsvPart)]
    assumed = _USUAL[min(formats)]
    others = {part.header.delimiter.decode() for part in parts} - {assumed}
    return Description(
        f"{' and '.join(sorted(formats)).upper()} table",
        [f"It splits cells at {assumed!r}, not at {min(others)!r}."] if others else [],
        "It turns 00001 into 1 and NA into null, and can fail on late values.",
        ["The features come from the first rows. convert takes them from all rows."],
    )


_table = partial(
    Format,
    source=_source,
    describe=_describe,
    options=("features",),
    stock_builder="csv",
    rank=Rank.TABLE,
)

CSV = _table("csv", suffix=rf"\.csv({COMPRESSED})?")
TSV = _table("tsv", suffix=rf"\.tsv({COMPRESSED})?")

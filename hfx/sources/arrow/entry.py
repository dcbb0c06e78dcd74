"""Arrow IPC and Feather as an entry of the registry."""

from collections.abc import Sequence

from hfx.common.threads import map_io
from hfx.format.snapshot import Snapshot
from hfx.sources.arrow.part import ArrowPart
from hfx.sources.base import Source, Split
from hfx.sources.columns import require_columns
from hfx.sources.entry import Description, Format, Groups, Rank, Request
from hfx.sources.inflate import COMPRESSED
from hfx.sources.joining import widest


def _source(groups: Groups, request: Request) -> Source:
    splits, names = [], list[str]()
    for key, inputs in groups.items():
        parts = map_io(lambda each: ArrowPart(each.files[0], each.name, request.columns), inputs)
        names += [name for part in parts for name in part.all_columns]
        if request.schema:
            splits.append(Split(*key, parts, request.schema))
        else:
            schema, varied = widest((part.files[0], part.schema.spec) for part in parts)
            splits.append(Split(*key, parts, schema, varied=varied))
    require_columns(() if request.schema else request.columns or (), names)
    return Source(splits)


def _describe(splits: Sequence[Split], formats: set[str], _: Snapshot) -> Description:
    is_mixed = len({part.schema for split in splits for part in split.parts}) > 1
    return Description(
        "Arrow dataset",
        ["The files differ in their features, and it forces the first one's on all."] * is_mixed,
        "It lacks some of Arrow's types, and takes a stream that is cut short for whole.",
    )


ARROW = Format(
    "arrow",
    _source,
    _describe,
    aliases=("feather", "ipc"),
    suffix=rf"\.(arrows?|feather|ipc)({COMPRESSED})?",
    signature=rb"ARROW1|FEA1|\xff\xff\xff\xff",
    options=("features",),
    stock_builder="arrow",
    rank=Rank.TABLE,
)

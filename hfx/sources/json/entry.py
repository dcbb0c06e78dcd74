"""JSON as an entry of the registry."""

from hfx.sources.base import Source, Split
from hfx.sources.entry import Description, Format, Groups, Request
from hfx.sources.inflate import COMPRESSED
from hfx.sources.json.part import JsonPart
from hfx.sources.json.types import JsonTypes


def _source(groups: Groups, request: Request) -> Source:
    given, splits = request.schema, []
    for key, inputs in groups.items():
        parts = [JsonPart(each.files[0], each.name, given) for each in inputs]
        splits.append(Split(*key, parts, given, None if given else JsonTypes()))
    return Source(splits)


JSON = Format(
    "json",
    _source,
    lambda *_: Description(
        "JSON Lines corpus",
        doubt="It can fail on late keys, and it alters dates and mixed values.",
        notes=["The features come from the first rows. convert takes them from all rows."],
    ),
    aliases=("jsonl", "ndjson"),
    suffix=rf"\.(json|jsonl|ndjson)({COMPRESSED})?",
    options=("features",),
    stock_builder="json",
)

"""JSON as an entry of the registry."""

from hfx.common.errors import HfxError
from hfx.common.threads import map_io
from hfx.format import details
from hfx.sources.base import Source, Split
from hfx.sources.entry import Description, Format, Groups, Request
from hfx.sources.inflate import COMPRESSED
from hfx.sources.json.part import JsonPart
from hfx.sources.json.tables import table_warning
from hfx.sources.json.types import JsonTypes


def _source(groups: Groups, request: Request) -> Source:
    given, field = request.schema, request.options.get("field")
    if not isinstance(field, str | None):
        raise HfxError("field= takes the name of one key.")
    json_fields, splits = _json_fields(request), []
    for key, inputs in groups.items():
        types = JsonTypes(json_fields=json_fields, known_text=_known_text(request, key[0]))
        parts = [JsonPart(each.files[0], each.name, given, field) for each in inputs]
        splits.append(Split(*key, parts, given, None if given else types))
    # Where a split has several files, each may well be one record.
    alone = [each[0].files[0] for each in groups.values() if len(each) == 1 and field is None]
    return Source(splits, warnings=list(filter(None, map_io(table_warning, alone))))


def _known_text(request: Request, config: str) -> frozenset[str]:
    """New values of these fields must be JSON text too, even if they are all strings."""
    splits = request.appended_to.splits if request.appended_to else ()
    members = (split for split in splits if split.config == config)
    return frozenset(path for split in members for path in split.details.get(details.JSON_TEXT, ()))


def _json_fields(request: Request) -> tuple[str, ...]:
    given = request.options.get("json_fields") or ()
    names = tuple(given) if isinstance(given, list | tuple | set) else (given,)
    if not all(isinstance(name, str) for name in names):
        raise HfxError("json_fields= takes the names of fields, such as 'meta.extra'.")
    if names and request.schema:
        raise HfxError("json_fields= and features= exclude each other. Use Json in the features.")
    return names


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
    options=("features", "field", "json_fields"),
    stock_builder="json",
)

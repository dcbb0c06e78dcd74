"""JSON and JSON Lines files."""

import posixpath
import re
from collections.abc import Iterator, Sequence
from typing import Any, cast

import pyarrow as pa

from hfx.common.errors import HfxError
from hfx.common.threads import map_io
from hfx.data.batches import in_turn, is_huge
from hfx.data.build import without_columns
from hfx.data.infer import RowTypes
from hfx.data.schema import Schema
from hfx.data.spec import Spec, kind
from hfx.data.widening import json_fields_in
from hfx.format.manifest import Details
from hfx.format.names import Key
from hfx.sources.base import Batch, ReadContext, Source, Split
from hfx.sources.formats import Description, Format, Groups, Input, Request
from hfx.sources.json.documents import TEXT_COLUMN, Block, blocks, only_object, plain_field
from hfx.sources.json.parse import Parsed, parse_block
from hfx.sources.lines import COMPRESSED, LinesPart, LongLineError, Text

_LINES = ("jsonl", "ndjson")


class JsonPart(LinesPart):
    """Parses blocks of lines on idle cores, while it inflates the next."""

    def __init__(self, each: Input, schema: Schema | None, options: dict[str, Any]) -> None:
        super().__init__(each, schema, options)
        self._field = options.get("field")

    def parse(self, text: Text, context: ReadContext) -> Iterator[Batch]:
        types = cast("RowTypes | None", context.types)

        def parse(data: memoryview) -> Parsed:
            with in_turn(len(data)):
                stop_at_bad = not context.skip_bad_lines
                return parse_block(data, types, self.schema, stop_at_bad, context.columns)

        def parsed(block: Block) -> tuple[Block, Parsed]:
            return block._replace(data=memoryview(b"")), parse(block.data)

        found = self._blocks(text, context.batch_bytes)
        for block, result in text.map(parsed, found, lambda block: is_huge(len(block.data))):
            first, weight = text.line, block.weight
            while True:
                own = range(text.line, text.line + result.lines)
                lines = block.lines[text.line - first :] if block.lines else own
                rejects = [
                    text.reject(lines[bad.line], bad.fault, bad.text.removesuffix(b"\r"))
                    for bad in result.bad
                ]
                text.line += result.lines
                types = types and result.types and types.merge(result.types)
                weight -= (share := int(weight * result.share))
                yield Batch(_joined(result.tables), share, types, rejects)
                if not result.rest:
                    break
                result = parse(result.rest)
            del result  # Or it stays in memory while the next is parsed.

    def _blocks(self, text: Text, size: int) -> Iterator[Block]:
        columns = list(self.schema.spec) if self.schema else []
        text_column = columns[0] if len(columns) == 1 else TEXT_COLUMN
        try:
            yield from blocks(text, size, self._field, text_column)
        except LongLineError as error:
            if not self._field:
                error.reason += ". If it is a table, pass field= (--field): its key, or '' if none"
            raise


def _joined(tables: list[pa.Table]) -> pa.Table:
    if tables and tables[0].num_columns:
        return pa.concat_tables(tables)
    return without_columns(sum(map(len, tables)))  # Joining those would lose their rows.


def _source(groups: Groups, request: Request) -> Source:
    if not isinstance(request.options.get("field"), str | None):
        raise HfxError("field= takes the name of one key.")

    def options_of(key: Key) -> tuple[dict[str, Any], dict[str, Any]]:
        """Those to record, and those to read with."""
        options = request.read_options(key, "field")
        if "field" in options or request.format in _LINES:
            return options, options
        field = _field_for_all(groups[key], options, request.known_columns(key[0]))
        return options, {**options, "field": field}

    given, json_fields, splits = request.schema, _json_fields(request), []
    for key, (recorded, options) in zip(groups, map_io(options_of, groups), strict=True):
        types = RowTypes(json_fields=json_fields, stored_as=_stored_as_json(request, key[0]))
        parts = [JsonPart(each, given, options) for each in groups[key]]
        details = Details(read_options=recorded)
        splits.append(Split(*key, parts, given, None if given else types, details=details))
    return Source(splits)


def _field_for_all(inputs: Sequence[Input], options: dict[str, Any], columns: Spec) -> str | None:
    """Where the first file is a table in one object, the `field` for all. If unsure, refuse."""
    file = inputs[0].file
    with JsonPart(inputs[0], None, options).open() as text:
        if not (whole := only_object(text)):
            return None
    # Several files may well be a record each, and so is one that fits the known columns.
    is_expected = len(inputs) > 1 or _fits(whole, columns)
    is_line = bool(re.search(rf"(?i)\.({'|'.join(_LINES)})\b", posixpath.basename(file.name)))
    return plain_field(whole, file, is_expected, is_line)


def _fits(record: dict[str, Any], columns: Spec) -> bool:
    shared = record.keys() & columns.keys()
    nested = (key for key in shared if isinstance(record[key], list | dict))
    return bool(shared) and all(kind(columns[key]) != "Value" for key in nested)


def _stored_as_json(request: Request, config: str) -> dict[str, Spec]:
    """New values of these fields are stored as the old ones are, whatever their types."""
    found: dict[str, Spec] = {}
    for split in request.stored_splits(config):
        found |= json_fields_in(split.features or {}, split.details.json_text)
    return found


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
        caveat="It can fail on late keys, and it alters dates and mixed values.",
        notes=["The features come from the first rows. convert takes them from all rows."],
    ),
    aliases=_LINES,
    suffix=rf"\.(json|jsonl|ndjson)({COMPRESSED})?",
    options=("features", "field", "json_fields", "encoding"),
    stock_builder="json",
)

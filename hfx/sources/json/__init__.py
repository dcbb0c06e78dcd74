"""JSON and JSON Lines files."""

from collections.abc import Iterator, Sequence
from typing import cast

import pyarrow as pa

from hfx.common.errors import HfxError
from hfx.common.threads import map_io
from hfx.data.batches import in_turn, is_huge
from hfx.data.schema import Schema
from hfx.sources.base import Batch, Part, ReadContext, Source, Split
from hfx.sources.formats import Description, Format, Groups, Request
from hfx.sources.json.build import without_columns
from hfx.sources.json.documents import TEXT_COLUMN, Block, blocks, table_warning
from hfx.sources.json.parse import BadLine, Parsed, parse_block
from hfx.sources.json.types import JsonTypes
from hfx.sources.lines import COMPRESSED, BrokenFileError, rejected
from hfx.sources.media import MediaFiles
from hfx.stores.base import File


class JsonPart(Part):
    """Parses blocks of lines on idle cores, while it inflates the next."""

    def __init__(self, file: File, name: str, schema: Schema | None, field: str | None) -> None:
        self._file, self._field, self.schema = file, field, schema
        self.name, self.files, self.weight = name, [file], file.info.size
        version = None if self.schema and self.schema.has_media else file.identity
        self.identity = version and f"{version} {self._field!r}"

    def batches(self, context: ReadContext) -> Iterator[Batch]:
        media = MediaFiles.beside(self._file)
        return media.embedded(self._batches(context), self.schema or Schema({}), context)

    def _batches(self, context: ReadContext) -> Iterator[Batch]:
        types, line = cast("JsonTypes | None", context.types), 1

        def parse(data: memoryview) -> Parsed:
            with in_turn(len(data)):
                stop_at_bad = not context.skip_bad_lines
                return parse_block(data, types, self.schema, stop_at_bad, context.columns)

        def parsed(block: Block | BrokenFileError) -> tuple[Block, Parsed] | BrokenFileError:
            if isinstance(block, BrokenFileError):
                return block
            return block._replace(data=memoryview(b"")), parse(block.data)

        for each in context.pool.map(parsed, self._blocks(context.batch_bytes), _is_huge):
            if isinstance(each, BrokenFileError):
                raise self._broken(each, each.line or line + each.further)
            (block, result), first = each, line
            weight = block.weight
            while True:
                own = range(line, line + result.lines)
                lines = block.lines[line - first :] if block.lines else own
                line += result.lines
                types = types and types.merge(result.types)
                weight -= (share := int(weight * result.share))
                table = _joined(result.tables)
                yield Batch(table, share, types, *self._faults(result, lines, context))
                if not result.rest:
                    break
                result = parse(result.rest)
            del each, result, table  # Or they stay in memory while the next are parsed.

    def _broken(self, fault: BrokenFileError, line: int) -> HfxError:
        is_whole = line == 1 and "limit" in fault.reason and self._field is None
        cure = " If it holds the records under a key, pass field= (--field)." if is_whole else ""
        return HfxError(f"{self._file}, line {line}: {fault.reason}.{cure}")

    def _faults(
        self, result: Parsed, lines: Sequence[int], context: ReadContext
    ) -> tuple[list[bytes], list[tuple[str, str]]]:
        """The rejects and warnings of a batch."""
        return [self._rejected(bad, lines[bad.line], context) for bad in result.bad], [
            (change, f"{self._file}, line {lines[index]}: {change}. There may be more.")
            for change, index in result.changes.items()
        ]

    def _blocks(self, size: int) -> Iterator[Block | BrokenFileError]:
        """A fault comes in its turn, when the lines before it have been counted."""
        columns = list(self.schema.spec) if self.schema else []
        text_column = columns[0] if len(columns) == 1 else TEXT_COLUMN
        try:
            yield from blocks(self._file, size, self._field, text_column)
        except BrokenFileError as error:
            yield error

    def _rejected(self, bad: BadLine, line: int, context: ReadContext) -> bytes:
        text = bad.text.removesuffix(b"\r")
        return rejected(self._file, self.name, line, bad.reason, text, context.skip_bad_lines)


def _is_huge(block: Block | BrokenFileError) -> bool:
    return isinstance(block, Block) and is_huge(len(block.data))


def _joined(tables: list[pa.Table]) -> pa.Table:
    if tables and tables[0].num_columns:
        return pa.concat_tables(tables)
    return without_columns(sum(map(len, tables)))  # Joining those would lose their rows.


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
    return frozenset(path for split in members for path in split.details.json_text)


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

"""Plain text as an entry of the registry: each line is a row."""

import codecs
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hfx.data.schema import Schema
from hfx.data.spec import value
from hfx.sources.base import Batch, Part, ReadContext, Source, Split
from hfx.sources.dataset import StreamTypes
from hfx.sources.formats import Description, Format, Groups, Rank, Request
from hfx.sources.lines import (
    AS_UTF8,
    COMPRESSED,
    BrokenFileError,
    after_last,
    inflated,
    places_of,
    read_up_to,
    rejected,
    require_single_bytes,
    whole_lines,
)
from hfx.stores.base import File

_TYPES = StreamTypes(Schema({"text": value("string")}))


class TextPart(Part):
    """One file. Its lines end as in Python and stock `datasets`: at LF, CRLF or CR."""

    def __init__(self, file: File, name: str) -> None:
        self._file, self.identity = file, file.identity
        self.name, self.files, self.weight = name, [file], file.info.size

    def batches(self, context: ReadContext) -> Iterator[Batch]:
        size, line, used = context.batch_bytes, 1, 0
        try:
            with inflated(self._file, max(16 << 10, size // 64)) as (stream, raw):
                require_single_bytes(head := read_up_to(stream.readinto, 4))
                head = head.removeprefix(codecs.BOM_UTF8)
                for view in whole_lines(head, stream.readinto, size, _end_of_lines):
                    lines = _lines(view)
                    texts, rejects = self._decoded(lines, line, context.skip_bad_lines)
                    yield Batch(pa.table({"text": texts}), raw.used - used, rejects=rejects)
                    line, used = line + len(lines), raw.used
        except BrokenFileError as error:
            raise error.located(self._file, line) from None

    def _decoded(self, lines: pa.Array, first: int, skip: bool) -> tuple[pa.Array, list[bytes]]:
        try:
            return lines.cast(pa.string()), []
        except pa.ArrowInvalid:
            texts, rejects, reason = [], [], f"it is not UTF-8. {AS_UTF8}"
        for number, line in enumerate(lines.to_pylist(), first):
            try:
                texts.append(line.decode())
            except UnicodeDecodeError:
                rejects.append(rejected(self._file, self.name, number, reason, line, skip))
        return pa.array(texts, pa.string()), rejects


def _end_of_lines(view: memoryview) -> int:
    return after_last(view) or after_last(view[:-1], b"\r")  # An LF may follow the last byte.


def _lines(view: memoryview) -> pa.Array:
    """As bytes, without their ends."""
    data, returns = np.frombuffer(view, np.uint8), places_of(view, b"\r")
    alone = returns[data.take(returns + 1, mode="clip") != ord("\n")]
    ends = np.union1d(np.append(places_of(view, b"\n"), len(view) - 1), alone) + 1
    offsets = pa.py_buffer(np.append(0, ends).astype(np.int32))
    ended = pa.Array.from_buffers(pa.string(), len(ends), [None, offsets, pa.py_buffer(view)])
    return pc.ascii_rtrim(ended, "\r\n").view(pa.binary())


def _source(groups: Groups, request: Request) -> Source:
    parts = {key: [TextPart(e.files[0], e.name) for e in inputs] for key, inputs in groups.items()}
    return Source([Split(*key, each, None, _TYPES) for key, each in parts.items()])


def _describe(*_: object) -> Description:
    return Description("text", doubt="It gives the same rows, but keeps a byte order mark.")


TEXT = Format(
    "text",
    _source,
    _describe,
    aliases=("txt",),
    suffix=rf"\.(txt|text)({COMPRESSED})?",
    stock_builder="text",
    rank=Rank.LOOSE,
)

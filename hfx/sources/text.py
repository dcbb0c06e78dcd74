"""Plain text as an entry of the registry: each line is a row."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hfx.data.infer import RowTypes
from hfx.data.spec import value
from hfx.format.manifest import Details
from hfx.sources.base import Batch, ReadContext, Source, Split
from hfx.sources.formats import Description, Format, Groups, Request
from hfx.sources.lines import COMPRESSED, NOT_UTF8, LinesPart, Text, after_last, places_of

_TYPES = RowTypes(declared={"text": value("string")})


class TextPart(LinesPart):
    """One file. Its lines end as in Python and stock `datasets`: at LF, CRLF or CR."""

    def parse(self, text: Text, context: ReadContext) -> Iterator[Batch]:
        for lines in map(_lines, text.blocks(_end_of_lines)):
            texts, rejects = _decoded(lines, text)
            text.line += len(lines)
            yield Batch(pa.table({"text": texts}), text.weight(), rejects=rejects)


def _decoded(lines: pa.Array, text: Text) -> tuple[pa.Array, list[bytes]]:
    try:
        return lines.cast(pa.string()), []
    except pa.ArrowInvalid:
        texts, rejects = [], []
    for number, line in enumerate(lines.to_pylist(), text.line):
        try:
            texts.append(line.decode())
        except UnicodeDecodeError:
            rejects.append(text.reject(number, NOT_UTF8, line))
    return pa.array(texts, pa.string()), rejects


def _end_of_lines(view: memoryview) -> int:
    return after_last(view) or after_last(view[:-1], b"\r")  # An LF may follow the last byte.


def _lines(view: memoryview) -> pa.Array:
    """As bytes, without their ends."""
    data, returns = np.frombuffer(view, np.uint8), places_of(view, b"\r")
    alone = returns[data.take(returns + 1, mode="clip") != ord("\n")]
    ends = np.sort(np.append(places_of(view, b"\n"), alone), kind="stable") + 1
    ends = np.append(ends[ends < len(view)], len(view))
    offsets = pa.py_buffer(np.append(0, ends).astype(np.int32))
    ended = pa.Array.from_buffers(pa.string(), len(ends), [None, offsets, pa.py_buffer(view)])
    return pc.ascii_rtrim(ended, "\r\n").view(pa.binary())


def _source(groups: Groups, request: Request) -> Source:
    splits = []
    for key, inputs in groups.items():
        options = request.read_options(key)
        parts = [TextPart(each, None, options) for each in inputs]
        splits.append(Split(*key, parts, None, _TYPES, details=Details(read_options=options)))
    return Source(splits)


TEXT = Format(
    "text",
    _source,
    lambda *_: Description("text", caveat="It gives the same rows, but keeps a byte order mark."),
    aliases=("txt",),
    suffix=rf"\.(txt|text)({COMPRESSED})?",
    options=("encoding",),
    stock_builder="text",
)

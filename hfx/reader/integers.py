"""Rows of hfx's integer pages, which numpy decodes several times as fast as pyarrow."""

from bisect import bisect_left
from collections.abc import Sequence
from threading import Lock

import pyarrow as pa

from hfx.parquet.footer import Column
from hfx.parquet.integer_decoder import DecodedPage, IntegerDecoder, take
from hfx.reader import gather
from hfx.reader.cache import METADATA
from hfx.reader.gather import Selection

_LONG_RUN = 8  # Pages.
_NUMPY = Lock()

_PageRows = tuple[IntegerDecoder, DecodedPage, list[int]]


class IntegerColumn:
    """Made before its selections are fetched: a decoder that is kept spares them the dictionary."""

    def __init__(self, column: Column, selections: Sequence[Selection]) -> None:
        self._column, self._selections = column, selections
        self._decoders = [METADATA.get((each.dictionary_key, "decoder")) for each in selections]
        for each, decoder in zip(selections, self._decoders, strict=True):
            each.is_decodable = bool(decoder)

    def decode(self) -> pa.Array:
        """numpy takes short steps under the GIL, so beside it, long runs are left to pyarrow."""
        if _NUMPY.acquire(blocking=False):
            try:
                return self._decode_quickly()
            finally:
                _NUMPY.release()
        first, after = self._selections[0].runs[0]
        return self._decode_slowly() if after - first >= _LONG_RUN else self._decode_quickly()

    def _decode_quickly(self) -> pa.Array:
        """Other pages, and damaged ones, are left to pyarrow."""
        wanted: list[_PageRows] = []
        for each, known in zip(self._selections, self._decoders, strict=True):
            decoder = self._decoder(each) if known is None else known
            if not (decoder and (pages := _pages(decoder, each))):
                return self._decode_slowly()
            wanted += pages
        return take(wanted) or self._decode_slowly()

    def _decoder(self, selection: Selection) -> IntegerDecoder | None:
        codec, key = selection.pages.chunk.codec, selection.dictionary_key
        decoder = IntegerDecoder.of(self._column.type, codec, selection.dictionary)
        METADATA.put((key, "decoder"), decoder or False, 1000 + (decoder.nbytes if decoder else 0))
        if decoder:
            METADATA.pop(key)
        return decoder

    def _decode_slowly(self) -> pa.Array:
        spared = [each for each in self._selections if each.is_decodable]
        for each in spared:
            each.is_decodable = False
        gather.fetch(spared)
        return gather.decode(self._column.leaves[0], self._selections)


def _pages(decoder: IntegerDecoder, selection: Selection) -> list[_PageRows] | None:
    wanted = []
    (_, offsets, first_rows), rows, done = selection.pages, selection.wanted.rows, 0
    for (first, after), data in zip(selection.runs, selection.data, strict=True):
        view, origin = memoryview(data), offsets[first]
        for number in range(first, after):
            page = decoder.decode(view[offsets[number] - origin : offsets[number + 1] - origin])
            start, stop = first_rows[number], first_rows[number + 1]
            if page is None or page.rows != stop - start:
                return None
            reached = bisect_left(rows, stop, done)
            wanted.append((decoder, page, [row - start for row in rows[done:reached]]))
            done = reached
    return wanted

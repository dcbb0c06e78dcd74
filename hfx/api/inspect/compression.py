"""`hfx inspect --compare-compression`: project each codec's cost from samples."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from hfx.common.errors import HfxError
from hfx.common.options import Codec
from hfx.common.progress import progress
from hfx.data.schema import Schema
from hfx.parquet.encode import Encoder
from hfx.parquet.group import Bytes, RowGroup
from hfx.parquet.join import JoinedFile
from hfx.sources.base import ReadContext, Source
from hfx.sources.rows import RowReader, Rows

CODECS = [Codec("snappy", None), *(Codec("zstd", level) for level in (1, 3, 6, 9, 15))]
_SAMPLES, _SAMPLE_BYTES = 6, 4 << 20


@dataclass(frozen=True)
class Projection:
    """For the whole source, with the times shared evenly among the cores."""

    compression: str
    compression_level: int | None
    bytes: int
    write_seconds: float
    read_seconds: float


def compare_compression(source: Source, cores: int) -> list[Projection]:
    samples = list(_samples(source))
    if not samples:
        raise HfxError("There are no rows to compare the codecs on.")
    total = sum(part.weight for split in source.splits for part in split.parts)
    scale = total / sum(weight for _, weight, _ in samples)
    projections = []
    sampled = sum(rows.table.nbytes for rows, _, _ in samples)
    with progress("Comparing codecs", sampled * len(CODECS)) as advance:
        for codec in CODECS:
            size, writing, reading = 0, sum(seconds for _, _, seconds in samples), 0.0
            for rows, _, _ in samples:
                start = time.perf_counter()
                group = Encoder(codec).encode(rows.table, rows.schema)
                middle = time.perf_counter()
                _read_back(group)
                writing, reading = writing + middle - start, reading + time.perf_counter() - middle
                size += group.page_bytes
                advance(rows.table.nbytes)
            seconds = (scale * spent / cores for spent in (writing, reading))
            projections.append(Projection(codec.name, codec.level, round(scale * size), *seconds))
    return projections


def _read_back(group: RowGroup) -> None:
    pieces: list[Bytes] = []
    file = JoinedFile(pieces.extend)
    file.add(group)
    file.finish()
    pq.ParquetFile(pa.BufferReader(b"".join(pieces))).read(use_threads=False)


def _samples(source: Source) -> Iterator[tuple[Rows, int, float]]:
    """Rows from places spread by weight, with the weight and the seconds that reading took."""
    places = [(split, part) for split in source.splits for part in split.parts if part.weight]
    ends = np.cumsum([part.weight for _, part in places])
    wanted = (np.arange(_SAMPLES) + 0.5) / _SAMPLES * ends[-1] if places else []
    seen = set()
    for position in wanted:
        split, part = places[index := int(np.searchsorted(ends, position))]
        start = int((part.rows or 0) * (1 - (ends[index] - position) / part.weight))
        if (index, start) in seen:
            continue
        seen.add((index, start))
        part = part.slice(start, part.rows) if part.rows else part
        context = ReadContext(split.schema or Schema({}), split.types, batch_bytes=_SAMPLE_BYTES)
        (first := RowReader([part.for_sampling()], context)).sample()  # A run learns types once.
        context = replace(context, schema=first.schema, types=first.types)
        began = time.perf_counter()
        rows = (reader := RowReader([part.for_sampling()], context)).sample()
        if rows and reader.weight:
            yield rows, reader.weight, time.perf_counter() - began

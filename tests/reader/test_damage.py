"""A flipped bit gives the right rows or an HfxError, wherever it lies."""

import operator
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import Dataset

import hfx
from hfx.common.options import Access
from hfx.parquet import encode, integers
from hfx.parquet.read import SEAL_BYTES, open_parquet
from hfx.reader.shard import METADATA, ROWS
from hfx.stores import open_store
from hfx.stores.base import File
from tests.support.checks import numbered, shards, values
from tests.support.reads import mixed

pytestmark = pytest.mark.usefixtures("cache")

TABLES = {
    "flat": mixed(40).select(["id", "kind", "text"]),
    "nested": mixed(40).select(["gaps", "nested"]),
    "tokens": pa.table({"ids": [[n, 900 - n] * 60 for n in range(40)], "mask": [[1] * 120] * 40}),
}


def flipped(data, place, bit=0):
    return data[:place] + bytes([data[place] ^ 1 << bit]) + data[place + 1 :]


def footer_start(data):
    return len(data) - 8 - int.from_bytes(data[-8:-4], "little")


def read_as_convert_does(shard):
    store = open_store(shard.parent, Access())
    with open_parquet(File(store, shard.name, store.info(shard.name))) as file:
        return file.read(use_threads=False)


@pytest.mark.parametrize("kind", TABLES)
@pytest.mark.parametrize("flips", [300, pytest.param(2000, marks=pytest.mark.slow)])
def test_bits_flipped_all_over_a_shard(out, monkeypatch, kind, flips):
    """Pages are tiny, so that most bits are those of headers, indexes and the footer."""
    monkeypatch.setattr(encode, "_SMALLEST", 64)
    monkeypatch.setattr(integers, "_PAGE_BYTES", 1000)
    hfx.save(Dataset(table := TABLES[kind], fingerprint="x"), out)
    (shard,), opened = shards(out), hfx.load_from_disk(out).data
    good, random, refused = shard.read_bytes(), np.random.default_rng(0), [0] * 4
    ways = [
        (lambda: opened.read(range(40)), table),
        (lambda: opened.read(np.array([39, 1, 9])), table.take([39, 1, 9])),
        (lambda: opened.read(range(21, 22)), table[21:22]),
        (lambda: read_as_convert_does(shard), table),
    ]
    assert all(read().equals(expected) for read, expected in ways)
    for place in random.integers(0, 8 * len(good), flips).tolist():
        shard.write_bytes(flipped(good, *divmod(place, 8)))
        METADATA.clear()
        ROWS.clear()
        for number, (read, expected) in enumerate(ways):
            try:
                assert read().equals(expected), divmod(place, 8)
            except hfx.HfxError as error:
                refused[number] += shard.name in str(error)
    assert min(refused) > flips / 5


@pytest.mark.parametrize("compression", ["zstd", "none"])
def test_every_bit_of_a_page_header_is_covered(out, compression):
    hfx.save(Dataset(TABLES["nested"], fingerprint="x"), out, compression=compression)
    (shard,), opened = shards(out), hfx.load_from_disk(out).data
    good, chunk = shard.read_bytes(), pq.read_metadata(shard).row_group(0).column(0)
    for place, bit in np.ndindex(24, 8):
        shard.write_bytes(flipped(good, chunk.data_page_offset + place, bit))
        for read in lambda: opened.read(range(40)), lambda: read_as_convert_does(shard):
            with pytest.raises(hfx.HfxError, match="header of a page"):
                read()


def test_a_chunk_with_an_empty_page_is_covered_too(out, monkeypatch):
    """pyarrow writes one where a page of lists is full just before the last row."""
    monkeypatch.setattr(encode, "_SMALLEST", 64)
    hfx.save(Dataset(table := TABLES["nested"], fingerprint="x"), out)
    (shard,), opened = shards(out), hfx.load_from_disk(out).data
    assert all(opened.read(range(n, 40)).equals(table[n:]) for n in (0, 38, 39))
    start = pq.read_metadata(shard).row_group(0).column(0).data_page_offset
    shard.write_bytes(flipped(shard.read_bytes(), start + 14, 2))
    for read in lambda: opened.read(range(40)), lambda: read_as_convert_does(shard):
        with pytest.raises(hfx.HfxError, match="header of a page"):
            read()


def test_convert_gives_no_damage_a_new_checksum(out, tmp_path):
    table, other = pa.table({"x": np.arange(5000) + 10**9}), tmp_path / "other.parquet"
    pq.write_table(table, other, write_page_checksum=True, compression="none", use_dictionary=False)
    other.write_bytes(flipped(other.read_bytes(), 2000))
    hfx.save(table, export := tmp_path / "export")
    (shard,) = shards(export)
    shard.write_bytes(flipped(data := shard.read_bytes(), footer_start(data) + 20))
    for source in other, shard, export:
        with pytest.raises(hfx.HfxError, match=r"parquet is cut short, damaged.*(checksum|CRC)"):
            hfx.convert(source, out)


def test_the_manifest_vouches_for_the_seal_and_the_order_of_shards(out):
    hfx.save(Dataset.from_dict({"n": [1, 2, 3, 4]}), out, num_shards=2)
    first, second = shards(out)
    good = first.read_bytes()
    assert len(good) == second.stat().st_size
    for wrong in second.read_bytes(), flipped(good, footer_start(good) - SEAL_BYTES // 2):
        first.write_bytes(wrong)
        with pytest.raises(hfx.HfxError, match="checksum in the manifest"):
            hfx.load_from_disk(out)[0]


@pytest.mark.parametrize("name", ["outer", "inner"])
def test_a_column_that_only_the_card_names_is_not_nulls(out, name):
    hfx.save([{"outer": {"inner": 1}}], out)
    card = out / "README.md"
    card.write_text(card.read_text().replace(f"name: {name}", "name: other"))
    with pytest.raises(hfx.HfxError, match=r"names the column .*other.*not saved"):
        hfx.load_from_disk(out)


def test_a_walk_gets_as_far_as_the_damage(out):
    hfx.save(numbered(0, 200, 100), out, num_shards=2)
    shards(out)[1].write_bytes(flipped(shards(out)[1].read_bytes(), 60))
    order, seen = [*range(99, -1, -1), 100], []
    with pytest.raises(hfx.HfxError, match="damaged"):
        seen.extend(row["id"] for row in hfx.load_from_disk(out).select(order))
    assert seen == order[:-1]


def test_a_shard_that_is_gone_is_not_taken_for_a_compaction(out):
    hfx.save(numbered(0, 4), out, num_shards=2)
    opened = hfx.load_from_disk(out)
    shards(out)[0].unlink()
    with pytest.raises(hfx.HfxError, match="replaced or removed"):
        opened[0]
    shutil.rmtree(out)
    with pytest.raises(hfx.HfxError, match="replaced or removed"):
        opened[3]


@pytest.mark.parametrize("column", ["text", "tokens"])
def test_a_damaged_page_is_an_error_by_every_way_of_reading(out, column):
    hfx.save(Dataset(mixed(500).select([column]), fingerprint="x"), out)
    (shard,), opened = shards(out), hfx.load_from_disk(out)
    opened[499]
    data = bytearray(shard.read_bytes())
    chunk = pq.read_metadata(shard).row_group(0).column(0)
    data[(chunk.dictionary_page_offset or 4) + chunk.total_compressed_size - 9] ^= 1
    shard.write_bytes(data)
    for read in list, values, operator.itemgetter([3, 499]), lambda d: d.data.table:
        with pytest.raises(hfx.HfxError, match=f"{shard.name} is cut short, damaged"):
            read(opened)
    shard.write_bytes(data[:-1])
    with pytest.raises(hfx.HfxError, match="was written with"):
        hfx.load_from_disk(out)

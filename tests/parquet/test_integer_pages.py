"""The pages that hfx encodes itself, as three independent readers see them."""

from itertools import pairwise

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import Array2D, Array3D, Array4D, Dataset, Features, Sequence
from hypothesis import given, settings
from hypothesis import strategies as st

import hfx
from hfx.parquet.decoders import IntegerDecoder, take
from hfx.parquet.integers import integer_pages, zstd
from hfx.parquet.pages import checked_page
from tests.support.checks import assert_same, shards

DTYPES = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64"]
ZSTD = 6  # Parquet's number for it.


def lists(values, lengths, large=False):
    offsets = np.cumsum([0, *lengths])
    return (pa.LargeListArray if large else pa.ListArray).from_arrays(offsets, values)


def pages_of(column):
    return integer_pages(pa.chunked_array(column), pa.Codec("zstd", 1))


def has_own_pages(column):
    return pages_of(column) is not None


def stored(column):
    """The bytes of the dictionary page, and of each data page."""
    return [page.header + page.body.to_pybytes() for page in pages_of(column)]


def decoded(pages, arrow_type):
    """All rows by hfx's own decoder, or None if it leaves them to pyarrow."""
    decoder = IntegerDecoder.of(arrow_type, ZSTD, pages[0])
    if not (decoder and all(found := [decoder.decode(page) for page in pages[1:]])):
        return None
    return pa.chunked_array([take([(decoder, page, range(page.rows)) for page in found])])


def tensors(rows, shape, dtype="uint8"):
    feature = {2: Array2D, 3: Array3D, 4: Array4D}[len(shape)](shape, dtype)
    column = pa.array(np.concatenate([row.ravel() for row in rows]).astype(dtype))
    for size in reversed(shape[1:]):
        column = pa.ListArray.from_arrays(np.arange(0, len(column) + 1, size), column)
    return pa.chunked_array([feature().wrap_array(lists(column, map(len, rows)))])


def assert_read_alike(column, out):
    """Between other columns, whose pages have to move, and of which one has two leaves."""
    rows = range(len(column))
    pairs = [{"a": n, "b": str(n)} for n in rows]
    table = pa.table({"pair": pairs, "tokens": column, "id": list(rows), "again": column})
    hfx.save(Dataset(table, fingerprint="x"), out)
    (shard,) = shards(out)
    by_duckdb = pa.table(duckdb.sql("FROM read_parquet(?)", params=[str(shard)]).arrow())
    by_pyarrow = pq.read_table(shard, page_checksum_verification=True)
    for read in (by_pyarrow, pl.read_parquet(shard).to_arrow(), by_duckdb):
        assert read.cast(table.schema).equals(table)


@st.composite
def token_columns(draw):
    limits = np.iinfo(draw(st.sampled_from(DTYPES)))
    entries = draw(st.sampled_from([1, 2, 255, 256, 257, 1000]))
    step = draw(st.sampled_from([1, 1, 7, 1000]))
    width = min((entries - 1) * step, limits.max - limits.min)
    low = draw(st.sampled_from([limits.min, max(limits.min, -100), limits.max]))
    low = min(low, limits.max - width)
    random = np.random.default_rng(draw(st.integers(0, 99)))
    longest = draw(st.sampled_from([1, 9, 3000]))
    lengths = random.integers(1, longest + 1, 12_000 // longest + 20)
    offsets = np.minimum(random.integers(0, entries, lengths.sum()) * step, width)
    whole = lists((low + offsets).astype(limits.dtype), lengths, large=draw(st.booleans()))
    cut = draw(st.integers(1, len(whole)))
    return pa.chunked_array([whole[1:cut], whole[cut:]])


@settings(max_examples=120)
@given(token_columns())
def test_integers_of_every_type_and_range(tmp_path_factory, column):
    assert decoded(stored(column), column.type).equals(column)
    assert_read_alike(column, tmp_path_factory.mktemp("out"))


@pytest.mark.parametrize(
    ("entries", "step", "own"), [(65536, 1, True), (65536, 3, True), (65537, 1, False)]
)
def test_the_largest_dictionary_over_several_pages(out, entries, step, own):
    lengths = [3, 600_000, *[997] * 700]
    column = lists((np.arange(sum(lengths)) % entries * step).astype(np.int32), lengths)
    assert has_own_pages([column]) == own
    assert_read_alike(column, out)


@pytest.mark.parametrize("odd", [None, [], [1, None], [2**40]])
def test_what_they_cannot_hold_is_left_to_pyarrow(out, odd):
    column = pa.array([[1, 2, 3] * 2000, odd, [4]], pa.list_(pa.int64()))
    assert not has_own_pages([column])
    assert_read_alike(column, out)


@st.composite
def nested_columns(draw):
    random, depth = np.random.default_rng(draw(st.integers(0, 99))), draw(st.integers(2, 7))
    longest = draw(st.lists(st.sampled_from([1, 2, 5]), min_size=depth, max_size=depth))
    counts = [random.integers(1, longest[0] + 1, 4200)]
    for most in longest[1:]:
        counts.append(random.integers(1, most + 1, counts[-1].sum()))
    whole = random.integers(0, draw(st.sampled_from([2, 256, 700])), counts[-1].sum(), np.int16)
    for lengths in reversed(counts):
        whole = lists(whole, lengths, large=draw(st.booleans()))
    cut = draw(st.integers(3, len(whole)))
    return pa.chunked_array([whole[3:cut], whole[cut:]])


@settings(max_examples=30)
@given(nested_columns())
def test_ragged_lists_of_every_depth(tmp_path_factory, column):
    assert has_own_pages(column)
    assert_read_alike(column, tmp_path_factory.mktemp("out"))


@pytest.mark.parametrize(("depth", "own"), [(3, True), (7, True), (8, False)])
def test_rows_that_are_longer_than_a_page(out, depth, own):
    column = lists((np.arange(3 * 366_669) % 251).astype(np.uint8), [3] * 366_669)
    for _ in range(depth - 2):
        column = lists(column, [1] * len(column))
    column = lists(column, [1, 366_667, 1])
    assert has_own_pages([column]) == own
    assert_read_alike(column, out)


@pytest.mark.parametrize("odd", [None, [], [None], [[]], [[1], []], [[1, None]]])
def test_a_gap_at_any_depth_is_left_to_pyarrow(out, odd):
    column = pa.array([[[1, 2, 3]] * 2000, odd, [[4]]], pa.list_(pa.list_(pa.int8())))
    assert not has_own_pages([column])
    assert has_own_pages([column[:1], column[2:]])
    assert_read_alike(column, out)


def test_empty_lists_whose_items_come_without_offsets():
    """Arrow's format lets an empty array leave out even its first offset."""
    buffers, nothing = [None, pa.py_buffer(b"")], pa.array([], pa.int8())
    items = pa.Array.from_buffers(pa.list_(pa.int8()), 0, buffers, children=[nothing])
    assert not has_own_pages([lists(items, [0, 0])])


@pytest.mark.parametrize(
    ("rows", "feature"),
    [
        (5, Array3D((5, 7, 3), "uint8")),
        (None, Array3D((None, 7, 3), "uint8")),
        (None, Sequence(Array2D((7, 3), "uint8"))),
    ],
)
def test_pixels_through_stock(out, rows, feature):
    random = np.random.default_rng(0)
    frames = [random.integers(0, 256, (rows or 1 + n % 9, 7, 3), np.uint8) for n in range(200)]
    data = Dataset.from_dict({"frame": frames}, Features(frame=feature))
    assert has_own_pages(data.data["frame"])
    hfx.save(data := data.shuffle(0), out, verify=True)
    assert_same(out, data)


def test_tokenized_text_through_stock(out):
    random = np.random.default_rng(0)
    ids = [random.integers(0, 900, n).tolist() for n in random.integers(1, 90, 400)]
    columns = {"input_ids": ids, "labels": [[-100, *row[1:]] for row in ids]}
    data = Dataset.from_dict({**columns, "attention_mask": [[1] * len(row) for row in ids]})
    hfx.save(data := data.shuffle(0), out, verify=True)
    assert_same(out, data)


@settings(max_examples=15)
@given(st.lists(st.sampled_from([1, 2, 3, 8]), min_size=1, max_size=3), st.integers(0, 99))
def test_tensors_of_every_shape_are_decoded(item_shape, seed):
    random = np.random.default_rng(seed)
    counts = random.integers(1, 9, 1 + 9000 // np.prod(item_shape))
    rows = [random.integers(-9, 300, (count, *item_shape)) for count in counts]
    column = tensors(rows, (None, *item_shape), "int16")
    assert decoded(stored(column), column.type).equals(column)


def test_tensors_that_break_their_shape_are_left_to_pyarrow():
    arrow_type = Array2D((None, 3), "uint8")()
    column = pa.array([[[1, 2, 3], [4, 5], [6, 7, 8, 9]]] * 999, arrow_type.storage_type)
    assert decoded(stored([column]), arrow_type) is None
    assert decoded(stored([column]), column.type) is None


def test_no_damaged_byte_gives_other_rows():
    column = pa.chunked_array([lists(np.arange(4200, dtype=np.int32) % 7 * 99, [1400] * 3)])
    pages = stored(column)
    assert decoded(pages, column.type).equals(column)
    for number, page in enumerate(pages):
        body = len(page) - len(checked_page(page).body)
        for at, bit in np.ndindex(len(page), 8):
            damaged = page[:at] + bytes([page[at] ^ 1 << bit]) + page[at + 1 :]
            rows = decoded([*pages[:number], damaged, *pages[number + 1 :]], column.type)
            assert rows is None or (at < body and rows.equals(column))
    assert decoded([pages[0], pages[1][:-1]], column.type) is None


@pytest.mark.parametrize("small_rows", [0, 9])
def test_no_page_declares_a_window_above_8_mb(out, small_rows):
    """Java's readers refuse such pages, which zstd's highest levels would give."""
    table = pa.table({"text": ["a" * (9 << 20), *["b"] * small_rows]})
    hfx.save(table, out, compression_level=22)
    (shard,) = hfx.load_from_disk(out).data.splits[0].rows.shards
    pages = shard.pages(0, (0,))[0]
    edges = dict.fromkeys([pages.chunk.start, *pages.offsets])
    limit = {zstd.DecompressionParameter.window_log_max: 23}
    for page in map(checked_page, shard.read(list(pairwise(edges)))):
        decompressor = zstd.ZstdDecompressor(options=limit)  # In two steps, it needs its window.
        raw = decompressor.decompress(page.body[:8]) + decompressor.decompress(page.body[8:])
        assert len(raw) == page.raw_size


def test_rows_of_tokens_lie_in_small_pages():
    ids = np.random.default_rng(0).integers(0, 9000, 300_000)
    sizes = [page.raw_size for page in pages_of([lists(ids, [500] * 600)])[1:-1]]
    assert 64_000 < min(sizes) <= max(sizes) < 72_000


@pytest.mark.parametrize("by_frame", [True, False])
def test_the_codec_sees_the_earlier_frames_of_a_still_camera(out, by_frame):
    """They are larger than zstd's usual window. Noisy ones gain nothing, and keep a page each."""
    random = np.random.default_rng(0)
    still = np.repeat(random.integers(0, 250, (1, 300, 640, 3), np.uint8), 8, axis=0)
    still[np.arange(8), np.arange(8)] = 0
    noisy = still + random.integers(0, 4, still.shape, np.uint8)
    columns = [
        tensors(video, video.shape[1:]) if by_frame else tensors([video], video.shape)
        for video in (still, noisy)
    ]
    assert sum(map(len, stored(columns[0]))) < 1.1 * still[0].nbytes
    assert len(stored(columns[1])) == 1 + (8 if by_frame else 1)
    assert decoded(stored(columns[0]), columns[0].type).equals(columns[0])
    assert_read_alike(columns[0].chunk(0).storage, out)

"""The pages that hfx encodes itself, as three independent readers see them."""

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import Array2D, Array3D, Dataset, Features, Sequence
from hypothesis import given, settings
from hypothesis import strategies as st

import hfx
from hfx.parquet.integers import integer_pages
from tests.support.checks import assert_same, shards

DTYPES = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64"]


def lists(values, lengths, large=False):
    offsets = np.cumsum([0, *lengths])
    return (pa.LargeListArray if large else pa.ListArray).from_arrays(offsets, values)


def has_own_pages(column):
    return integer_pages(pa.chunked_array(column), pa.Codec("zstd", 1)) is not None


def assert_read_alike(column, out):
    """Between other columns, whose pages have to move, and of which one has two leaves."""
    rows = range(len(column))
    pairs = [{"a": n, "b": str(n)} for n in rows]
    table = pa.table({"pair": pairs, "tokens": column, "id": list(rows), "again": column})
    hfx.save(Dataset(table, fingerprint="x"), out)
    (shard,) = shards(out)
    by_duckdb = pa.table(duckdb.sql("FROM read_parquet(?)", params=[str(shard)]).arrow())
    for read in (pq.read_table(shard), pl.read_parquet(shard).to_arrow(), by_duckdb):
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
    assert has_own_pages(column)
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

"""The pages that hfx encodes itself, as three independent readers see them."""

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import Dataset
from hypothesis import given, settings
from hypothesis import strategies as st

import hfx
from hfx.parquet.tokens import token_pages
from tests.support.checks import assert_same, shards

DTYPES = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64"]


def lists(values, lengths, large=False):
    offsets = np.cumsum([0, *lengths])
    return (pa.LargeListArray if large else pa.ListArray).from_arrays(offsets, values)


def has_own_pages(column):
    return token_pages(pa.chunked_array(column), pa.Codec("zstd", 1)) is not None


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


def test_tokenized_text_through_stock(out):
    random = np.random.default_rng(0)
    ids = [random.integers(0, 900, n).tolist() for n in random.integers(1, 90, 400)]
    columns = {"input_ids": ids, "labels": [[-100, *row[1:]] for row in ids]}
    data = Dataset.from_dict({**columns, "attention_mask": [[1] * len(row) for row in ids]})
    hfx.save(data := data.shuffle(0), out, verify=True)
    assert_same(out, data)

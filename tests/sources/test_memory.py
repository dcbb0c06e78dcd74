"""`hfx.save` takes data frames, Arrow streams and dicts."""

from random import Random

import duckdb
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from datasets import Dataset

import hfx
from hfx.data.compat import HAS_JSON_FEATURE
from tests.support.checks import ids, stream
from tests.support.inputs import loaded

ROWS = [{"id": 0, "text": "a", "tags": ["x"]}, {"id": 1, "text": None, "tags": []}]
TABLE = pa.Table.from_pylist(ROWS)
MAKERS = {
    "pyarrow": lambda: TABLE,
    "reader": TABLE.to_reader,
    "pandas": lambda: pd.DataFrame(ROWS),
    "Polars": lambda: pl.DataFrame(ROWS),
    "DuckDB": lambda: duckdb.from_arrow(TABLE),
    "list": lambda: ROWS,
    "generator": lambda: (row for row in ROWS),
    "Dataset": lambda: Dataset(TABLE),
    "stream": lambda: stream(lambda: ROWS),
}


@pytest.mark.parametrize("kind", MAKERS)
def test_stock_loads_the_rows_or_some_columns(out, kind):
    hfx.save(MAKERS[kind](), out, verify=True)
    assert loaded(out).to_pylist() == ROWS
    with pytest.raises(hfx.HfxError, match=r"no column 'txt'\. It has 'id', 'tags', 'text'"):
        hfx.save(MAKERS[kind](), out, columns=["id", "txt"])
    hfx.save(MAKERS[kind](), out, columns=["text", "id"])
    assert list(loaded(out).to_pydict().items()) == [("text", ["a", None]), ("id", [0, 1])]


@pytest.mark.filterwarnings("ignore:Removed")
def test_a_dict_holds_any_of_them_by_split_and_replaces_the_config(out):
    hfx.save(ROWS, out, split="old")
    hfx.save({kind: make() for kind, make in MAKERS.items()}, out, columns=["id"], overwrite=True)
    assert ids(out) == {kind: [0, 1] for kind in MAKERS}


def test_queries_of_one_connection_are_read_in_turn(out):
    query = duckdb.connect().sql
    parts = {"train": "SELECT * FROM range(5000) t(id)", "test": "SELECT * FROM range(3) t(id)"}
    hfx.save({name: query(text) for name, text in parts.items()}, out)
    assert ids(out) == {"train": list(range(5000)), "test": [0, 1, 2]}


def test_a_stream_is_written_while_it_is_read(out):
    schema, stored = pa.schema({"blob": pa.binary()}), []

    def batches():
        for n in range(24):
            stored.append(sum(file.stat().st_size for file in out.rglob("*") if file.is_file()))
            yield pa.record_batch([[Random(n).randbytes(100_000)]], schema)

    hfx.save(
        pa.RecordBatchReader.from_batches(schema, batches()),
        out,
        max_shard_size="300kB",
        num_proc=1,
    )
    assert stored[-1] > 1_000_000


@pytest.mark.skipif(not HAS_JSON_FEATURE, reason="needs Json")
def test_a_stream_of_arrow_may_have_json_inside_a_list(out):
    texts = pa.ListArray.from_arrays([0, 1], pa.array(["1"], pa.json_()))
    hfx.save(pa.table({"x": texts}).to_reader(), out)
    assert hfx.load_from_disk(out)[0] == {"x": [1]}


def test_the_categories_of_polars_are_text(out):
    hfx.save(pl.DataFrame({"x": pl.Series(["a", None, "a"], dtype=pl.Categorical)}), out)
    assert loaded(out).to_pydict() == {"x": ["a", None, "a"]}


def test_a_named_index_of_pandas_is_a_column(out):
    hfx.save(pd.DataFrame({"x": [5, 6]}).rename_axis("id"), out)
    assert loaded(out).to_pydict() == {"x": [5, 6], "id": [0, 1]}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (pd.DataFrame({"x": [1, b"a"]}), "row 1, column 'x' mixes binary and int"),
        (iter([{"id": 1}, 2]), "Row 1 is int, not a dict"),
        (pa.table([[1], [2]], names=["a", "a"]), "Two columns are named 'a'"),
        ({}, "no splits"),
    ],
)
def test_what_is_no_table_is_refused(out, data, message):
    with pytest.raises(hfx.HfxError, match=message):
        hfx.save(data, out)
    assert not (out / "README.md").exists()

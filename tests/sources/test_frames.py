"""The special types of Arrow and of data frames keep their values, or are refused by name."""

import datetime
import uuid

import duckdb
import numpy as np
import pandas as pd
import PIL.Image
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import Array2D, Features, load_dataset
from pyarrow import feather

import hfx

MAP = pa.map_(pa.string(), pa.int64())
PAIR = {"key": "a", "value": 1}
CUBES = np.arange(3 * 24).reshape(3, 2, 3, 4)


def tensors(values, mask=None):
    whole = pa.FixedShapeTensorArray.from_numpy_ndarray(values)
    return whole if mask is None else whole.take(pa.array(range(len(whole)), mask=np.array(mask)))


SPECIAL = {
    "map": (pa.array([[("b", 0)], [("a", 1)], None, []], MAP)[1:], [[PAIR], None, []]),
    "map inside": (
        pa.array([{"m": [[("a", 1)]]}], pa.struct({"m": pa.list_(MAP)})),
        [{"m": [[PAIR]]}],
    ),
    "tensor": (tensors(CUBES, [False, False, True])[1:], [CUBES[1].tolist(), None]),
    "tensor with other axes": (
        tensors(CUBES.transpose(0, 3, 2, 1)),
        CUBES.transpose(0, 3, 2, 1).tolist(),
    ),
    "tensors in a list": (pa.ListArray.from_arrays([0, 3], tensors(CUBES)), [CUBES.tolist()]),
    "bool8": (pa.bool8().wrap_array(pa.array([2, 0], pa.int8())), [True, False]),
}


def column(out):
    return list(load_dataset(str(out), split="train")["x"])


@pytest.mark.parametrize("source", ["table", "stream", "parquet", "feather"])
def test_special_types_of_arrow(tmp_path, out, source):
    for number, (array, expected) in enumerate(SPECIAL.values()):
        table, dest = pa.table({"x": array}), out / str(number)
        if source == "parquet" and array.null_count and "tensor" in str(array.type):
            continue  # Older releases of pyarrow cannot read that back.
        if source in ("table", "stream"):
            hfx.save(table if source == "table" else table.to_reader(), dest, verify=True)
        else:
            write = pq.write_table if source == "parquet" else feather.write_feather
            write(table, file := tmp_path / f"{number}.{source}")
            hfx.convert(file, dest, verify=True)
        assert repr(column(dest)) == repr(expected)


def test_a_tensor_may_be_given_an_array_feature(tmp_path, out):
    feather.write_feather(pa.table({"x": tensors(CUBES[0])}), tmp_path / "a.arrow")
    hfx.convert(tmp_path / "a.arrow", out, features=Features(x=Array2D((3, 4), "int8")))
    assert column(out) == CUBES[0].tolist()


def test_a_map_of_duckdb(out):
    hfx.save(duckdb.sql("SELECT map(['a'], [1]) AS x"), out)
    assert column(out) == [[PAIR]]


def test_pictures_and_matrices_in_cells_are_as_in_dicts(tmp_path):
    picture, matrix = PIL.Image.new("RGB", (2, 3), "red"), np.eye(2, dtype="float32")
    rows = [{"picture": picture, "matrix": matrix}, {"picture": None, "matrix": None}]
    hfx.save(rows, tmp_path / "dicts")
    hfx.save(pd.DataFrame(rows), tmp_path / "frame")
    dicts, frame = (load_dataset(str(tmp_path / n), split="train") for n in ("dicts", "frame"))
    assert (frame.features, frame.data.table) == (dicts.features, dicts.data.table)
    assert frame[0]["picture"].tobytes() == picture.tobytes()
    assert frame[0]["matrix"] == matrix.tolist()


MONTHS = pd.period_range("2020-01", periods=2, freq="M")
DAYS = [datetime.date(2020, 1, 1), datetime.datetime(2020, 1, 1, 5, 6)]
REFUSED = {
    "objects": lambda: pl.DataFrame({"x": [uuid.uuid4()]}),
    "128 bits": lambda: pl.DataFrame({"x": pl.Series([1], dtype=pl.Int128)}),
    "128 bits inside": lambda: duckdb.sql("SELECT [1::UHUGEINT] AS x"),
    "a zone": lambda: duckdb.sql("SELECT '01:00:00+02'::TIMETZ AS x"),
    "periods as categories": lambda: pd.DataFrame({"x": pd.Categorical(MONTHS)}),
    "periods in lists": lambda: pa.table({"x": pa.ListArray.from_arrays([0, 2], pa.array(MONTHS))}),
    "dates and times": lambda: pd.DataFrame({"x": DAYS}),
    "those as categories": lambda: pd.DataFrame({"x": pd.Series(DAYS).astype("category")}),
    "those as the index": lambda: pd.DataFrame(index=pd.Index(DAYS, object, name="x")),
    "unclear axes": lambda: pa.table({"x": tensors(CUBES.transpose(0, 3, 1, 2))}),
    "complex": lambda: pd.DataFrame({"x": [1j]}),
    "sparse": lambda: pd.DataFrame({"x": pd.Series([1], dtype="Sparse[int]")}),
}


@pytest.mark.parametrize("case", REFUSED)
def test_what_would_change_is_refused_by_name(out, case):
    with pytest.raises(hfx.HfxError, match="olumn 'x'"):
        hfx.save(REFUSED[case](), out)


def test_such_a_column_may_be_left_out_and_a_value_may_be_named_like_its_type(out):
    kinds = pl.Series(["Object"], dtype=pl.Enum(["Object"]))
    hfx.save(pl.DataFrame({"id": [uuid.uuid4()], "x": kinds}), out, columns=["x"])
    assert column(out) == ["Object"]

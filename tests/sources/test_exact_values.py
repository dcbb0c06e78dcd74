"""Every source widens by the same rule, and refuses a value that its features would change."""

import datetime
import json
from decimal import Decimal

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import Array2D, ClassLabel, Dataset, Features, Image, Sequence, Value, load_dataset

import hfx
from tests.support.checks import hfx_command, stream

NOON = datetime.datetime(2024, 1, 2, 12)


def write(source, runs, folder, features=None):
    """Each run of values is a file, or more than one batch of a stream."""
    out = folder / "out"
    if source == "stream":
        rows = [{"x": given} for run in runs for given in run * 1001]
        hfx.save(stream(lambda: rows, features), out, verify=True)
        return load_dataset(str(out), split="train").to_dict()["x"][::1001]
    for number, run in enumerate(runs):
        pq.write_table(pa.table({"x": run}), folder / f"{number}.parquet")
    if source == "parquet":
        hfx.convert(folder / "*.parquet", out, features=features, verify=True)
    else:
        rows = Dataset.from_dict({"x": runs[0]}).to_iterable_dataset()
        hfx.save(rows.cast(features), out)
    return load_dataset(str(out), split="train").to_dict()["x"]


@pytest.mark.parametrize("source", ["parquet", "stream"])
@pytest.mark.parametrize(
    ("first", "later"),
    [
        (2**60, 0.5),
        (np.int32(1), 2**40),
        (1, np.uint64(2**63)),
        ([1], [0.5]),
        (Decimal("1.5"), Decimal("1000.25")),
    ],
    ids=str,
)
def test_later_rows_widen_a_column(tmp_path, source, first, later):
    assert write(source, [[first], [later]], tmp_path) == [first, later]


@pytest.mark.parametrize("source", ["parquet", "stream"])
@pytest.mark.parametrize(
    "values", [(np.int64(2**53 + 1), 0.5), (0.5, np.int64(2**53 + 1)), (-1, np.uint64(2**63))]
)
def test_widening_is_exact_or_not_at_all(tmp_path, source, values):
    with pytest.raises(hfx.HfxError, match="'x'"):
        write(source, [[given] for given in values], tmp_path)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("nulls", [0, 2])
def test_a_parquet_column_without_values_has_no_say(tmp_path, nulls):
    runs = [pa.nulls(nulls, pa.float64()), ["a"], pa.nulls(nulls, pa.int64())]
    assert write("parquet", runs, tmp_path) == [None] * nulls + ["a"] + [None] * nulls


@pytest.mark.parametrize("source", ["parquet", "stream", "arrow stream"])
@pytest.mark.parametrize(
    ("given", "feature"),
    [
        (1e300, Value("float32")),
        (7, Value("bool")),
        (2.5, Value("int64")),
        (NOON, Value("date32")),
        (9, ClassLabel(names=["no", "yes"])),
        ([2.5], Sequence(Value("int8"))),
        ({"a": 1, "b": 2}, {"a": Value("int8")}),
        ([[0.5]], Array2D((1, 1), "int8")),
        ([[1], [2, 3, 4]], Array2D((2, 2), "int8")),
    ],
    ids=str,
)
def test_a_value_that_does_not_fit_the_features_is_an_error(tmp_path, source, given, feature):
    with pytest.raises(hfx.HfxError, match=r"'x['.[]"):
        write(source, [[given]], tmp_path, Features(x=feature))


def test_python_values_of_several_types_share_a_batch(out):
    rows = [
        {"day": NOON.date(), "n": 2**63, "v": np.array([1], "int8")},
        {"day": NOON, "n": True, "v": [0.5]},
        {"day": None, "n": np.int8(1), "v": None},
    ]
    features = Features(day=Value("timestamp[s]"), n=Value("uint64"), v=Sequence(Value("float32")))
    hfx.save(stream(lambda: rows, features), out)
    assert load_dataset(str(out), split="train").to_dict() == {
        "day": [NOON.replace(hour=0), NOON, None],
        "n": [2**63, 1, 1],
        "v": [[1.0], [0.5], None],
    }


@pytest.mark.skipif(not hasattr(datasets, "Json"), reason="This release has no Json feature.")
@pytest.mark.parametrize("source", ["parquet", "stream"])
def test_json_keeps_all_digits(tmp_path, source):
    given = {"p": [1.2345678901234567e-12, None]}
    write(source, [[given]], tmp_path, Features(x=datasets.Json()))
    stored = load_dataset(str(tmp_path / "out"), split="train").data["x"][0].as_py()
    assert json.loads(stored) == given


def test_bytes_in_parquet_become_media(tmp_path):
    stored = write("parquet", [[b"pixels"]], tmp_path, Features(x=Image(decode=False)))
    assert stored == [{"bytes": b"pixels", "path": None}]


@pytest.mark.parametrize("features", [None, Features(x=Value("int8"))])
def test_parquet_columns_that_are_left_out_need_no_common_type(tmp_path, out, features):
    for number, other in enumerate([1, "a"]):
        pq.write_table(pa.table({"other": [other], "x": [number]}), tmp_path / f"{number}.parquet")
    hfx.convert(tmp_path / "*.parquet", out, columns=["x"], features=features)
    assert load_dataset(str(out), split="train").to_dict() == {"x": [0, 1]}


def test_json_keys_that_are_left_out_need_no_feature(tmp_path, out):
    source, features = tmp_path / "a.jsonl", Features(x={"a": Value("int8")})
    source.write_text('{"x": {"a": 1}, "other": 1}\n{"other": "b"}')
    hfx.convert(source, out, columns=["x"], features=features)
    assert load_dataset(str(out), split="train").to_dict() == {"x": [{"a": 1}, None]}
    source.write_text('{"x": {"a": 1, "b": 2}, "other": 1}')
    with pytest.raises(hfx.HfxError, match=r"'x\.b' is not in the features"):
        hfx.convert(source, out, columns=["x"], features=features)


NEAR, FAR = datetime.datetime(2020, 1, 2, 3, 4, 5, 6), datetime.datetime(9999, 12, 31)


def int96_file(path, table, **options):
    pq.write_table(
        table, path, use_deprecated_int96_timestamps=True, write_page_index=True, **options
    )
    return path


@pytest.mark.parametrize("nest", [lambda time: time, lambda time: {"all": [time], "n": 1}])
def test_far_dates_of_spark_are_exact(tmp_path, out, nest):
    table = pa.table({"t": [nest(NEAR), None, nest(FAR), nest(datetime.datetime.min)]})
    source = int96_file(tmp_path / "a.parquet", table, row_group_size=2, store_schema=False)
    opened = hfx.load_from_disk(source, split="train")
    assert (opened[2]["t"], opened[:]) == (nest(FAR), table.to_pydict())
    hfx.convert(source, out, verify=True)
    assert load_dataset(str(out), split="train").to_dict() == table.to_pydict()


def test_nanoseconds_of_hive_are_kept_or_refused(tmp_path, out):
    table = pa.table({"t": pa.array([1, 1000], pa.timestamp("ns"))})
    source = int96_file(tmp_path / "a.parquet", table, compression="none", use_dictionary=False)
    hfx.convert(source, out)
    assert load_dataset(str(out), split="train").data.table.equals(table)
    second, day = (1000).to_bytes(8, "little"), (2_440_588).to_bytes(4, "little")
    far_day = (5_373_484).to_bytes(4, "little")  # 9999-12-31, as a Julian day.
    source.write_bytes(source.read_bytes().replace(second + day, second + far_day))
    with pytest.raises(hfx.HfxError, match="both nanoseconds and dates"):
        hfx.convert(source, out, features=Features(t=Value("timestamp[us]")))


def test_pandas_periods_are_refused(tmp_path, out):
    frame = pd.DataFrame({"p": pd.period_range("2020-01", periods=2, freq="M")})
    with pytest.raises(hfx.HfxError, match="'p' holds pandas periods"):
        hfx.save(frame, out)
    frame.to_parquet(tmp_path / "a.parquet")
    done = hfx_command(
        "convert", tmp_path / "a.parquet", out
    )  # pandas has not registered the type.
    assert "'p' holds pandas periods" in done.stderr

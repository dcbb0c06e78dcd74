"""Types widen by one rule, and a cast is exact or an error."""

import datetime
import warnings
from decimal import Decimal

import pyarrow as pa
import pytest
from datasets import Dataset, load_dataset

import hfx
from hfx import HfxError
from hfx.data.cast import cast_table
from hfx.data.schema import Schema, schema_of, spec_of
from hfx.data.spec import TypeConflictError, list_of, value
from hfx.data.widening import widen
from tests.support.features import HAS_JSON

LABEL = {"names": ["no", "yes"], "_type": "ClassLabel"}
GRID = {"shape": [2, 2], "dtype": "int8", "_type": "Array2D"}
NOON = datetime.datetime(2024, 1, 2, 12)


@pytest.mark.parametrize(
    ("one", "other", "wider"),
    [
        (pa.null(), pa.list_(pa.string()), pa.list_(pa.string())),
        (pa.int8(), pa.int32(), pa.int32()),
        (pa.uint8(), pa.uint16(), pa.uint16()),
        (pa.uint32(), pa.int8(), pa.int64()),
        (pa.uint64(), pa.int64(), pa.uint64()),
        (pa.float16(), pa.float32(), pa.float32()),
        (pa.int32(), pa.float32(), pa.float64()),
        (pa.decimal128(2, 1), pa.decimal128(6, 2), pa.decimal128(6, 2)),
        (pa.decimal128(38, 0), pa.decimal128(3, 2), pa.decimal256(40, 2)),
        (pa.int8(), pa.decimal128(3, 2), pa.decimal128(5, 2)),
        (pa.string(), pa.large_string(), pa.large_string()),
        (pa.binary(), pa.large_binary(), pa.large_binary()),
        (pa.timestamp("s", "UTC"), pa.timestamp("us", "UTC"), pa.timestamp("us", "UTC")),
        (pa.time32("s"), pa.time64("us"), pa.time64("us")),
        (pa.duration("ms"), pa.duration("ns"), pa.duration("ns")),
        (pa.date32(), pa.date64(), pa.date64()),
        (pa.list_(pa.int8(), 2), pa.list_(pa.int16(), 2), pa.list_(pa.int16(), 2)),
        (pa.list_(pa.int8(), 2), pa.list_(pa.int8(), 3), pa.list_(pa.int8())),
        (pa.list_(pa.int64()), pa.large_list(pa.float32()), pa.large_list(pa.float64())),
        (
            pa.struct({"a": pa.int8()}),
            pa.struct({"b": pa.bool_(), "a": pa.int16()}),
            pa.struct({"a": pa.int16(), "b": pa.bool_()}),
        ),
    ],
    ids=str,
)
def test_two_types_widen_in_either_order(one, other, wider):
    assert widen(spec_of(one), spec_of(other)) == spec_of(wider)
    assert widen(spec_of(other), spec_of(one)) == spec_of(wider)


def test_arrays_widen_in_their_first_dimension():
    other = {**GRID, "shape": [3, 2], "dtype": "int32"}
    assert widen(GRID, other) == {**other, "shape": [None, 2]}


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (value("int64"), value("string")),
        (value("int64"), value("bool")),
        (value("string"), value("binary")),
        (value("float64"), value("decimal128(3, 1)")),
        (value("decimal256(76, 0)"), value("decimal128(3, 1)")),
        (value("timestamp[s]"), value("timestamp[s, tz=UTC]")),
        (value("timestamp[s]"), value("duration[s]")),
        (value("int64"), list_of(value("int64"))),
        (value("int64"), LABEL),
        (LABEL, {**LABEL, "names": ["yes", "no"]}),
        (GRID, {**GRID, "shape": [2, 3]}),
        (value("string"), {"_type": "Json"}),
    ],
    ids=str,
)
def test_a_conflict_names_its_column(one, other):
    with pytest.raises(TypeConflictError, match=r"'a\.b'"):
        widen({"a": {"b": one}}, {"a": {"b": other}})


def cast(values, spec):
    table = pa.table({"x": values})
    return cast_table(table, Schema({"x": spec}), schema_of(table.schema))["x"].to_pylist()


@pytest.mark.parametrize(
    ("values", "spec", "expected"),
    [
        ([2**60, -(2**63), None], value("float64"), [2.0**60, -(2.0**63), None]),
        ([2048, -3], value("float16"), [2048.0, -3.0]),
        ([0.5, float("inf")], value("float32"), [0.5, float("inf")]),
        ([2.0], value("int8"), [2]),
        ([0, 1], value("bool"), [False, True]),
        ([7], value("string"), ["7"]),
        (["7"], value("int8"), [7]),
        ([7], value("decimal128(3, 2)"), [Decimal(7)]),
        ([Decimal("1.5")], value("decimal128(6, 2)"), [Decimal("1.5")]),
        (["2024-01-02T12:00:00"], value("timestamp[s]"), [NOON]),
        ([NOON.replace(hour=0)], value("date32"), [NOON.date()]),
        (pa.nulls(1, pa.float64()), list_of(value("string")), [None]),
        ([1, -1, None], LABEL, [1, -1, None]),
        ([{"a": ["yes", None]}], {"a": list_of(LABEL), "b": LABEL}, [{"a": [1, None], "b": None}]),
        ([[[1, 2], [3, 4]]], GRID, [[[1, 2], [3, 4]]]),
    ],
    ids=str,
)
def test_values_that_fit_are_cast(values, spec, expected):
    assert cast(values, spec) == expected


@pytest.mark.parametrize(
    ("values", "spec"),
    [
        ([2**53 + 1], value("float64")),
        ([2**63 - 1], value("float64")),
        ([2**24 + 1], value("float32")),
        ([2049], value("float16")),
        ([-(2**20)], value("float16")),
        ([1e300], value("float32")),
        ([1e5], value("float16")),
        (["1e300"], value("float32")),
        ([2.5], value("int64")),
        ([float("nan")], value("int64")),
        ([300], value("int8")),
        ([-1], value("uint64")),
        ([7], value("bool")),
        ([0.5], value("bool")),
        (["007"], value("int64")),
        ([0.125], value("decimal128(4, 2)")),
        ([Decimal("0.125")], value("decimal128(4, 2)")),
        ([Decimal("0.12345678901234567890123")], value("float64")),
        ([NOON], value("date32")),
        ([NOON], value("time64[us]")),
        ([NOON.replace(year=3000)], value("timestamp[ns]")),
        ([b"\xff"], value("string")),
        ([1], value("null")),
        ([1], list_of(value("int64"))),
        ([[1]], value("string")),
        ([[1, 2]], list_of(value("int64"), 3)),
        ([{"a": 1, "b": 2}], {"a": value("int64")}),
        ([[{"a": 7}]], list_of({"a": value("bool")})),
        ([9], LABEL),
        ([-2], LABEL),
        (["maybe"], LABEL),
        ([{"a": [2]}], {"a": list_of(LABEL)}),
        ([[[1, 2, 3], [4]]], GRID),
    ],
    ids=str,
)
def test_a_value_that_would_change_is_refused(values, spec):
    with pytest.raises(HfxError, match="column 'x"):
        cast(values, spec)


def test_absent_columns_are_null_and_extra_ones_refused():
    schema = Schema({"a": value("int8"), "b": LABEL})
    assert cast_table(pa.table({"a": [1]}), schema).to_pylist() == [{"a": 1, "b": None}]
    with pytest.raises(HfxError, match="'c'"):
        cast_table(pa.table({"a": [1], "c": [2]}), schema)


@pytest.mark.parametrize("together", [True, False])
@pytest.mark.parametrize("in_chat", [False, True])
def test_splits_whose_objects_have_other_keys_stay_in_one_config(out, together, in_chat):
    first = {"role": "user"} if in_chat else {}
    objects = {"train": first | {"a": 1, "b": "x"}, "test": first | {"a": 2, "c": [0.7]}}
    data = {name: Dataset.from_list([{"x": [each]}]) for name, each in objects.items()}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Split .* gets the wider|The features widen|Rewrote")
        for name in [None] if together else data:
            hfx.save(data.get(name, data), out, split=name, verify=True)
    absent = {} if in_chat and HAS_JSON else dict.fromkeys("bc")
    assert {name: split[0]["x"] for name, split in load_dataset(str(out)).items()} == {
        name: [absent | each] for name, each in objects.items()
    }
    for name, split in hfx.load_from_disk(out).items():
        assert split[:] == data[name][:]
        # Messages that were stored before they became Json are written again, as that.
        if together or not in_chat:
            assert split.features == data[name].features

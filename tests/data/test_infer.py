"""The same Python values get the same features from every source, and come back as they were."""

import copy
import datetime
import json
import math
import pickle
import struct
from random import Random
from unittest import mock

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import Dataset, Features, load_dataset
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import feather

import hfx
from hfx.data.build import TableBuilder, build_cells
from hfx.data.cast import cast_table
from hfx.data.infer import RowTypes
from hfx.data.json_text import for_json_feature
from hfx.sources.json.parse import parse_block
from tests.support.checks import contents, jsonl, stream
from tests.support.features import HAS_JSON, decoded

pytestmark = pytest.mark.filterwarnings("ignore:Field")
needs_json = pytest.mark.skipif(not HAS_JSON, reason="This release has no Json feature.")

# The values of a column, of which none may change.
COLUMNS = {
    "a number among strings": ["a", "1", '"b"', "null", 1],
    "a string among numbers": [1, None, "1"],
    "a bool among numbers": [1, True],
    "an integer that no float holds": [0.7, 2**53 + 1],
    "both ends of 64 bits": [-1, 2**63],
    "deep inside": [{"y": [1], "z": "a"}, {"y": ["a"], "z": "b"}],
    "a bool among token ids": [[1] * 20, [1] * 20 + [True]],
    "a bool among floats": [[0.5] * 20, [0.5, True]],
    "lists of floats, and of integers that none holds": [[0.5], [0, 2**53 + 1, 2**60]],
    "a list, then none": [[0.7], 0.1],
    "empty objects": [{}, {}],
    "a chat": [[{"role": "user", "content": "hi"}], [{"role": "user", "content": [{"a": "hi"}]}]],
}


def write(source, values, folder):
    rows, out = [{"x": each} for each in values], folder / source
    if source == "file":
        (folder / "a.jsonl").write_bytes(jsonl(rows))
        return hfx.convert(folder / "a.jsonl", out, verify=True)
    makers = {"list": list, "generator": iter, "frame": lambda it: pd.DataFrame(it, dtype=object)}
    return hfx.save(makers[source](rows), out, verify=True)


def features(export):
    return datasets.load_dataset_builder(export.path).info.features


@pytest.mark.parametrize("case", COLUMNS)
def test_every_source_gives_the_same_features_and_rows(tmp_path, case):
    *early, last = COLUMNS[case]
    values = early * 1001 + [last]
    sources = ["file", "list", "frame", *["generator"] * HAS_JSON]
    exports = [write(source, values, tmp_path) for source in sources]
    for export in exports:
        assert features(export) == features(exports[0])
        assert repr([row["x"] for row in decoded(export)]) == repr(values)
        assert bool(export.warnings) != HAS_JSON


_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**64), 2**64) | st.floats() | st.text(max_size=2),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["a", "role", "tools"]), inner, max_size=2)
    ),
    max_leaves=6,
)


@settings(max_examples=300)
@given(st.lists(st.fixed_dictionaries({"x": _VALUES}), min_size=1, max_size=4))
def test_json_and_dicts_build_the_same_table(rows):
    parsed = parse_block(memoryview(jsonl(rows)), RowTypes(), None)
    builder = TableBuilder()
    table = builder.table(rows)
    assert builder.types.spec == parsed.types.spec
    assert repr(table.to_pylist()) == repr(pa.concat_tables(parsed.tables).to_pylist())


_NUMBERS = st.sampled_from([0, -1, 2**53 + 1, 2**60, 2**63, 2**70, 0.5, -0.0, True, np.True_, None])
_LISTS = st.builds(list.__mul__, st.lists(_NUMBERS, max_size=2), st.sampled_from([1, 20]))


@settings(max_examples=300)
@given(st.lists(_VALUES, min_size=1, max_size=4) | st.lists(st.none() | _LISTS, min_size=1))
def test_the_cells_of_a_frame_build_the_table_that_rows_do(cells):
    builder = TableBuilder()
    expected = builder.table({"x": cells})
    arrays, types = build_cells({"x": cells})
    table = pa.table(arrays)
    assert (types.spec, table.schema) == (builder.types.spec, expected.schema)
    assert repr(table.to_pylist()) == repr(expected.to_pylist())


def test_the_types_of_batches_and_processes_merge():
    first, second = TableBuilder(), TableBuilder()
    tables = [
        first.table([{"n": 1, "day": None}]),
        first.table({"n": np.array([2], "int8"), "day": [datetime.date(2020, 1, 2)]}),
        second.table([{"n": 0.5, "tags": ("a",)}]),
    ]
    schema = first.types.merge(pickle.loads(pickle.dumps(second.types))).schema
    assert pa.concat_tables(cast_table(table, schema) for table in tables).to_pydict() == {
        "n": [1.0, 2.0, 0.5],
        "day": [None, datetime.date(2020, 1, 2), None],
        "tags": [None, None, ["a"]],
    }
    with pytest.raises(hfx.HfxError, match="'n' has 1, 'day' has 0"):
        first.table({"n": [1], "day": []})


NOON = datetime.datetime(2024, 1, 2, 12)


@pytest.mark.parametrize("row", [1, 1500])
@pytest.mark.parametrize(
    ("first", "later", "cause"),
    [
        ("a", b"a", "'x' mixes binary and string"),
        ({"y": [NOON]}, {"y": [NOON.date()]}, r"'x\.y\[\]' mixes date32 and timestamp"),
        (NOON, NOON.replace(tzinfo=datetime.timezone.utc), "'x' mixes timestamp"),
        ({"a": 1}, {1: 1}, "'x' has the key 1, which is not a string"),
        (NOON.time(), datetime.time(tzinfo=datetime.timezone.utc), "'x' holds datetime.time"),
        (1, 1j, "'x' holds 1j, which no feature keeps"),
    ],
)
def test_a_conflict_names_the_column_and_row(out, row, first, later, cause):
    with pytest.raises(hfx.HfxError, match=f"row {row:,}, column {cause}"):
        hfx.save(stream(lambda: [{"x": first}] * row + [{"x": later}]), out)
    assert not out.exists()


@pytest.mark.parametrize("early", [1, "a"])
def test_rows_that_are_read_once_do_not_become_json_text_later(tmp_path, early):
    values = [early] * 1000 + [2**70]
    with pytest.raises(hfx.HfxError, match=r"row 1,000, column 'x' .*a list is read twice"):
        write("generator", values, tmp_path)
    assert [row["x"] for row in decoded(write("list", values, tmp_path))] == values


def test_a_split_of_plain_strings_does_not_pass_for_json_text(out):
    with pytest.warns(UserWarning, match="JSON text"):
        hfx.save({"train": iter([{"x": 2**70}]), "test": iter([{"x": "a"}])}, out)
    assert hfx.load_from_disk(out, split="test")[0] == {"x": "a"}
    with pytest.raises(hfx.HfxError, match="JSON text, not string"):
        hfx.save([{"x": 2**70}], out, split="test", append=True)


@needs_json
def test_the_strings_of_one_split_join_the_numbers_of_another(out):
    hfx.save({"train": iter([{"x": "1"}]), "test": iter([{"x": 1}])}, out, verify=True)
    assert [split[0]["x"] for split in load_dataset(str(out)).values()] == ["1", 1]


def test_arrays_keep_their_dtype_and_times_their_nanoseconds():
    days = np.array(["2020-01-02", "NaT"], "datetime64[D]")
    row = {"empty": np.zeros(0, "float32"), "days": days, "at": pd.Timestamp(1)}
    table = TableBuilder().table([row])
    assert table.schema.types == [pa.list_(pa.float32()), pa.list_(pa.date32()), pa.timestamp("ns")]
    assert table.to_pylist() == [row | {"empty": [], "days": [datetime.date(2020, 1, 2), None]}]


def test_a_generator_may_fill_the_same_objects_again(out):
    def rows():
        row = {"v": np.zeros(1, "int8"), "list": [0]}
        for row["v"][0] in range(3):
            row["list"][0] += 1
            yield row

    export = hfx.save(rows(), out)
    assert decoded(export) == [{"v": [n], "list": [n + 1]} for n in range(3)]


# Floats inside Json.


@needs_json
def test_stock_decodes_floats_exactly():
    random = Random(0)
    floats = [0.7, 59.913868, 1e23, 0.0, -0.0, 2.0, math.inf, 1.2345678901234567e-12]
    floats += [round(random.uniform(-200, 200), n % 7) for n in range(2000)]
    floats += [random.gauss(0, 1) for _ in range(2000)]
    text = for_json_feature(floats)
    assert repr(datasets.Json().decode_example(text)) == repr(json.loads(text)) == repr(floats)
    assert for_json_feature([0.5, 2.0, "0.7"]) == '[0.5,2.0,"0.7"]'


@needs_json
def test_hfx_decodes_any_float_exactly(out):
    floats = [*struct.unpack("1000d", Random(0).randbytes(8000)), 5e-324, math.nan, "a"]
    hfx.save([{"x": floats}], out)
    opened = hfx.load_from_disk(out)
    for data in (opened, opened.shuffle(0), pickle.loads(pickle.dumps(opened))):
        assert repr(data[0]["x"]) == repr(floats)
    assert copy.deepcopy(opened.features) == load_dataset(str(out), split="train").features


@needs_json
@pytest.mark.parametrize("source", ["parquet", "arrow", "csv", "stream"])
def test_text_that_is_given_the_feature_json_is_json_text(tmp_path, out, source):
    table, given = pa.table({"x": ["[1]"]}), Features(x=datasets.Json())
    if source == "stream":
        hfx.save(stream(table.to_pylist, given), out)
    else:
        writers = {"parquet": pq.write_table, "arrow": feather.write_feather}
        write = writers.get(source, lambda _, file: file.write_text("x\n[1]\n"))
        write(table, file := tmp_path / f"a.{source}")
        hfx.convert(file, out, features=given)
    assert list(load_dataset(str(out), split="train")) == [{"x": [1]}]


# Appending.


def append(values, folder, out, **options):
    file = folder / f"{len(list(folder.glob('*.jsonl')))}.jsonl"
    file.write_bytes(jsonl({"x": each} for each in values) + b"\n" * int(file.stem))
    return hfx.convert(file, out, append=True, **options)


@pytest.mark.parametrize("columns", [None, ["x"]])
@pytest.mark.parametrize("has_json", {False, HAS_JSON})
@pytest.mark.parametrize("late", [["1", "y"], [2, 0.7], [{"a": 1}, {"b": 1}]])
def test_what_is_appended_to_mixed_values_is_stored_as_they_are(
    tmp_path, out, late, has_json, columns
):
    with mock.patch("hfx.data.compat.HAS_JSON_FEATURE", has_json):
        append([1, "x"], tmp_path, out, columns=columns)
    for _ in range(2):
        export = append(late, tmp_path, out, columns=columns)
        hfx.compact(out)
    assert repr([row["x"] for row in decoded(export)]) == repr([1, "x", *late, *late])


@needs_json
@pytest.mark.parametrize("make", [list, iter, Dataset.from_list, pd.DataFrame])
def test_strings_that_are_saved_onto_json_stay_strings(out, make):
    hfx.save([{"x": 1}, {"x": "a"}], out)
    export = hfx.save(make([{"x": "1"}, {"x": "b"}]), out, append=True, verify=True)
    assert [row["x"] for row in decoded(export)] == [1, "a", "1", "b"]


@needs_json
@pytest.mark.filterwarnings("ignore:Rewrote", "ignore:The features")
def test_stored_numbers_become_json(tmp_path, out):
    append([0.7], tmp_path, out)
    assert [row["x"] for row in decoded(append([1, "a"], tmp_path, out))] == [0.7, 1, "a"]


@pytest.mark.parametrize("is_export", [False, True])
@pytest.mark.parametrize(
    ("old", "new"), [(["x"], [1, "y"]), (["x"], [2**70]), ([2**70], ["x"]), ([1, "y"], [2**70])]
)
def test_plain_strings_and_json_text_are_never_mixed(tmp_path, out, old, new, is_export):
    if not HAS_JSON and old == [1, "y"]:
        pytest.skip("Both are JSON text.")
    append(old, tmp_path, out)
    before, rows = contents(out), [{"x": each} for each in new]
    hfx.save(rows, tmp_path / "other")
    call, data = (hfx.convert, tmp_path / "other") if is_export else (hfx.save, rows)
    with pytest.raises(hfx.HfxError, match="column 'x' is"):
        call(data, out, append=True)
    assert contents(out) == before

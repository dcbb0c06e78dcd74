"""The paths that keep memory down for huge cells and for thousands of keys, at a small scale."""

import json
import re
from pathlib import Path
from unittest import mock

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import Array2D, Dataset, Features, Image, Sequence, Value, load_dataset

import hfx
from hfx.data import batches as huge
from hfx.parquet import encode
from hfx.parquet.decoders import IntegerDecoder
from hfx.pipeline import verify
from hfx.sources.json import parse
from tests.support.checks import assert_same, jsonl, shards

NOISE = np.random.default_rng(0).bytes(1_200_000)


@pytest.fixture
def small_is_huge(monkeypatch):
    monkeypatch.setattr(huge, "HUGE_ROW_BYTES", 1_000_000)
    monkeypatch.setattr(verify, "_VALUES_AT_ONCE", 1_000_000)


@pytest.mark.usefixtures("small_is_huge")
@pytest.mark.parametrize(
    ("feature", "cell"),
    [
        (Value("binary"), NOISE),
        (Value("large_string"), NOISE.hex()),
        (Image(decode=False), {"bytes": NOISE, "path": "a.png"}),
    ],
    ids=["binary", "text", "media"],
)
def test_every_reader_reads_the_page_of_a_huge_value(out, feature, cell):
    features = Features(head={"n": Value("int8"), "m": Value("int8")}, x=feature, n=Value("int8"))
    data = Dataset.from_list([{"head": {"n": 1, "m": 2}, "x": cell, "n": 3}], features)
    with mock.patch.object(encode, "_as_file", wraps=encode._as_file) as by_pyarrow:
        hfx.save(data, out, verify=True)
    assert max(each.args[0].nbytes for each in by_pyarrow.call_args_list) < 1000
    (file,) = shards(out)
    assert_same(out, data)
    assert pq.read_table(file, page_checksum_verification=True)["x"].to_pylist() == [cell]
    assert pl.read_parquet(file)["x"].to_list() == [cell]
    assert duckdb.read_parquet(str(file)).select("x").fetchall() == [(cell,)]
    assert hfx.load_from_disk(out, split="train")[0]["x"] == cell


@pytest.mark.usefixtures("small_is_huge")
@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("shape", [(-1,), (-1, 1000)])
def test_long_lists_are_verified_without_pyarrow(out, shape, rows):
    cell = np.frombuffer(NOISE, np.uint8).reshape(shape)
    feature = Sequence(Value("uint8")) if cell.ndim == 1 else Array2D(cell.shape, "uint8")
    features = Features(head={"n": Value("int8"), "m": Value("int8")}, x=feature, n=Value("int8"))
    data = Dataset.from_list([{"head": {"n": 1, "m": 2}, "x": cell, "n": 3}] * rows, features)
    hfx.save(data, out, verify=True)
    assert load_dataset(str(out), split="train").data["x"].equals(data.data["x"])
    with (
        mock.patch.object(IntegerDecoder, "fill", lambda _, values, pieces: values.fill(0)),
        pytest.raises(hfx.HfxError, match="column 'x' differs in row 0"),
    ):
        hfx.save(data, out / "again", verify=True)


@pytest.mark.usefixtures("small_is_huge")
def test_many_short_lists_are_verified_a_few_at_a_time(out):
    offsets = np.arange(0, len(NOISE) + 1, 1000, dtype=np.int32)
    lists = pa.ListArray.from_arrays(offsets, np.frombuffer(NOISE, np.uint8))
    with mock.patch.object(verify, "first_difference", wraps=verify.first_difference) as compared:
        hfx.save(pa.table({"x": lists}), out, verify=True)
    assert [len(call.args[1]) for call in compared.call_args_list] == [1000, 200]


def test_a_wider_table_is_not_sampled_more_often(tmp_path):
    calls = []
    for width in (30, 300):
        table = pa.table({f"c{n}": np.arange(1000.0) for n in range(width)})
        with mock.patch.object(encode, "RowGroup", wraps=encode.RowGroup) as encoded:
            hfx.save(table, tmp_path / str(width))
        calls.append(encoded.call_count)
    assert calls == [2, 2]


@pytest.mark.filterwarnings("ignore:Skipped 1 bad line")
@pytest.mark.parametrize("as_array", [False, True])
def test_lines_of_rare_keys_are_parsed_a_few_at_a_time(tmp_path, out, monkeypatch, as_array):
    monkeypatch.setattr(parse, "_MOST_CELLS", 5000)
    records = [{"id": n, f"key{n % 100}": [{"a": n}] if n % 2 else "x"} for n in range(300)]
    lines = [*records[:250], 7, *records[250:]]
    text = jsonl(lines)
    (tmp_path / "a.json").write_bytes(
        b"[%b]" % text[:-1].replace(b"\n", b",\n") if as_array else text
    )
    with mock.patch.object(parse, "build_table", wraps=parse.build_table) as built:
        export = hfx.convert(tmp_path / "a.json", out, on_error="skip", verify=True)
    assert 0 < max(len(each.args[0]) for each in built.call_args_list) <= 50
    rows = load_dataset(str(out), split="train").data.to_pylist()
    assert [{key: each for key, each in row.items() if each is not None} for row in rows] == records
    rejects = Path(re.search("kept in (.*)[.]$", export.warnings[0])[1])
    assert json.loads(rejects.read_bytes())["line"] == 251

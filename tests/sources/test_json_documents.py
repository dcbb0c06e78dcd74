"""Records that lie inside one JSON value."""

import gzip
import json

import pandas as pd
import pytest
from datasets import Features, Value, load_dataset

import hfx
from hfx.sources.json.documents import Scanner
from tests.support.checks import jsonl

RECORDS = [{"n": n, "text": f"é {n}"} for n in range(50)]
FRAME = pd.DataFrame(RECORDS)


@pytest.fixture
def convert(tmp_path, out):
    def run(content, **options):
        text = content if isinstance(content, str) else json.dumps(content)
        (tmp_path / "a.json.gz").write_bytes(gzip.compress(text.encode()))
        hfx.convert(tmp_path / "a.json.gz", out, **options)
        return load_dataset(str(out), split="train").to_list()

    return run


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    "data", [RECORDS, FRAME.to_dict("list"), FRAME.to_dict()], ids=["records", "lists", "pandas"]
)
def test_field_names_the_records(convert, data, indent):
    whole = {"version": 1.5, "test": [{"data": 1}], "data": data, "more": {"data": []}}
    assert convert(json.dumps(whole, indent=indent), field="data") == RECORDS


@pytest.mark.parametrize("size", range(1, 8))
def test_a_value_may_be_cut_anywhere(size):
    text = b'{"v" : 1.5e-3, "data": {"a": [10.25, -2e+10], "b": ["\\"", null]}, "w": 12}'
    chunks = (text[at : at + size] for at in range(0, len(text), size))
    found = [json.loads(record) for _, record in Scanner(chunks, "text").records("data")]
    assert found == [{"a": 10.25, "b": '"'}, {"a": -2e10, "b": None}]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({"rows": RECORDS, "v": 1}, "no field 'data', only 'rows', 'v'"),
        (RECORDS, "not an object"),
        ({"data": 1}, "neither an array nor columns"),
        ({"data": {"a": [1], "b": [1, 2]}}, "columns of one length"),
        ({"data": {"id1": {"n": 1}, "id2": {"n": 2}}}, "neither an array nor columns"),
        ('{"data": [{"n": 1}]', "the object lacks a comma or its end"),
        ('{"data" [{"n": 1}]}', "lacks a key or a colon"),
    ],
)
def test_a_field_without_records_is_refused(convert, content, cause):
    with pytest.raises(hfx.HfxError, match=f"a.json.gz, line 1: .*{cause}"):
        convert(content, field="data")


def test_an_array_of_strings_is_one_column(convert):
    assert convert(["a", None, "b"]) == [{"text": "a"}, {"text": None}, {"text": "b"}]
    assert convert({"data": ["a"]}, field="data") == [{"text": "a"}]
    assert convert(["a"], features=Features(word=Value("string"))) == [{"word": "a"}]


@pytest.mark.parametrize(
    ("content", "cure"),
    [
        ({"version": "1", "data": RECORDS}, "50 records under 'data'.*field='data'"),
        (json.dumps({"train": RECORDS, "test": RECORDS}, indent=1), "field='train'"),
        (FRAME.to_json(), "orient='records'"),
        (FRAME[["n"]].to_json(orient="split"), "orient='records'"),
        (FRAME.to_json(orient="table"), "field='data'"),
        (FRAME.to_dict("list"), "columns of a table"),
        ({f"id{n}": record for n, record in enumerate(RECORDS)}, "50 records by their ids"),
    ],
    ids=range(7),
)
def test_a_table_in_one_object_gets_a_warning_with_the_cure(convert, content, cure):
    with pytest.warns(UserWarning, match=cure):
        assert len(convert(content)) == 1


def test_too_many_ids_for_a_row(convert):
    with pytest.raises(hfx.HfxError, match="10,001 records by their ids"):
        convert({f"id{n}": {"n": n} for n in range(10_001)})


def test_records_that_hold_tables_stay_rows(convert, tmp_path):
    chat = {"messages": [{"role": "user"}, {"role": "assistant"}]}
    assert convert(chat) == [chat]
    assert len(convert(jsonl([{"data": RECORDS}] * 2).decode())) == 2
    for name in "ab":
        (tmp_path / f"{name}.json").write_text(json.dumps({"data": RECORDS}))
    export = hfx.convert(tmp_path / "*.json", tmp_path / "folder")
    assert (export.rows, export.warnings) == (2, [])

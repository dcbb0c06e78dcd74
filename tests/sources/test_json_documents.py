"""Records that lie inside one JSON value."""

import gzip
import json

import pandas as pd
import pytest
from datasets import Features, Value, load_dataset

import hfx
from hfx.sources.json.documents import Scanner
from tests.support.checks import jsonl
from tests.support.inputs import converted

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
        ({"data": 1}, "neither an array, nor columns"),
        ({"data": {"a": [1], "b": [1, 2]}}, "columns of one length"),
        ({"data": {"columns": ["a"], "data": [[1], [1, 2]]}}, "neither an array"),
        ('{"data": [{"n": 1}]', "the object lacks a comma or its end"),
        ('{"data" [{"n": 1}]}', "lacks a key or a colon"),
    ],
)
def test_a_field_without_records_is_refused(convert, content, cause):
    with pytest.raises(hfx.HfxError, match=f"a.json.gz, line 1: .*{cause}"):
        convert(content, field="data")


def test_lines_are_counted_across_many_blank_ones(convert):
    blank = "\r\n" * 100_000
    assert convert(blank + json.dumps(RECORDS, indent=1)) == RECORDS
    assert len(convert(f'{{"a": [1, 2], "b": [3, 4]}}{blank}' * 3, overwrite=True)) == 3
    for start in ("[{},", '{"a": 1}'):
        with pytest.raises(hfx.HfxError, match="line 100002: it is not valid JSON"):
            convert(f"{blank}{start}\n{{x")


def test_an_array_of_strings_is_one_column(convert):
    assert convert(["a", None, "b"]) == [{"text": "a"}, {"text": None}, {"text": "b"}]
    assert convert({"data": ["a"]}, field="data") == [{"text": "a"}]
    assert convert(["a"], features=Features(word=Value("string"))) == [{"word": "a"}]


KEYED = {f"case_{n}": record for n, record in enumerate(RECORDS)}
WITH_KEYS = [{"id": key, **record} for key, record in KEYED.items()]
EVEN = FRAME[::2]


@pytest.mark.parametrize(
    ("content", "rows"),
    [
        (FRAME.to_json(), RECORDS),
        (FRAME[:1].to_json(), RECORDS[:1]),
        (FRAME.to_json(orient="split", indent=1), RECORDS),
        (FRAME.to_json(orient="split", index=False), RECORDS),
        (FRAME.to_json(orient="table", index=False), RECORDS),
        (FRAME.to_dict("list"), RECORDS),
        (EVEN.to_json(), EVEN.reset_index().to_dict("records")),
        (EVEN.to_json(orient="split"), EVEN.reset_index().to_dict("records")),
        (FRAME.set_index("text").to_json(), [{"index": r["text"], "n": r["n"]} for r in RECORDS]),
        (FRAME.to_json(orient="index"), [{"id": str(r["n"]), **r} for r in RECORDS]),
        (KEYED, WITH_KEYS),
        (json.dumps(KEYED, indent=2), WITH_KEYS),
        ({k: {"id": 1} for k in "abc"}, [{"key": k, "id": 1} for k in "abc"]),
        (dict.fromkeys(KEYED, "x"), [{"id": key, "value": "x"} for key in KEYED]),
        (
            {"q1": {"a": 1}, "q2": {}, "q3": None, "q4": {"a": 4}, "q5": {"a": 5}},
            [{"id": f"q{n}", "a": None if n in (2, 3) else n} for n in range(1, 6)],
        ),
    ],
    ids=range(15),
)
def test_a_plain_table_in_one_object_gives_its_rows(convert, content, rows):
    assert convert(content) == rows


def test_more_ids_than_a_row_may_have_keys(convert):
    assert convert({f"id{n}": {"n": n} for n in range(10_001)})[-1] == {"id": "id10000", "n": 10000}


def test_the_digits_of_a_table_are_kept(convert):
    text = '{"a": {"0": 18446744073709551615}, "b": {"0": 0.30000000000000004}}'
    assert convert(text) == [{"a": 2**64 - 1, "b": 0.1 + 0.2}]


@pytest.mark.parametrize(
    ("content", "field", "rows"),
    [
        ({"version": "1", "data": RECORDS}, "data", RECORDS),
        (json.dumps({"train": RECORDS, "test": RECORDS}, indent=1), "train", RECORDS),
        ({"ok": True, "response": {"count": 50, "docs": RECORDS}}, "response.docs", RECORDS),
        ({"version": 1, "cases": KEYED}, "cases", WITH_KEYS),
        ({"version": 1, "frame": FRAME.to_dict()}, "frame", RECORDS),
    ],
    ids=range(5),
)
def test_a_table_under_a_key_is_refused_until_it_is_named(convert, content, field, rows):
    with pytest.raises(hfx.HfxError, match=f"50 rows under .*field='{field}'.*format='jsonl'"):
        convert(content)
    assert len(convert(content, format="jsonl")) == 1
    assert convert(content, field=field) == rows


@pytest.mark.parametrize(
    "content",
    [
        {name: dict.fromkeys(["ann", "bob", "cy", "di"], "x") for name in ("city", "job", "pet")},
        {f"f{n}": [0.5] * 30 for n in range(12)},
    ],
)
def test_rows_that_could_be_columns_are_refused(convert, content):
    with pytest.raises(hfx.HfxError, match="its rows or its columns"):
        convert(content)


def test_several_files_and_appends_are_read_alike(tmp_path):
    halves = {"a.json": FRAME[:2].to_json().encode(), "b.json": FRAME[2:3].to_json().encode()}
    assert converted(tmp_path / "frames", halves)["n"].to_pylist() == [0, 1, 2]
    record = {"tokens": ["a", "b"], "tags": [0, 1]}
    for names in ("ab", "c"):
        files = {
            f"{name}.json": json.dumps({**record, "tokens": [name, "b"]}).encode() for name in names
        }
        table = converted(tmp_path, files, append=True)
    assert table["tags"].to_pylist() == [[0, 1]] * 3
    assert converted(tmp_path / "line", {"a.jsonl": jsonl([record])}).to_pylist() == [record]


def test_records_that_hold_tables_stay_rows(convert, tmp_path):
    chat = {"messages": [{"role": "user"}, {"role": "assistant"}]}
    assert convert(chat) == [chat]
    assert len(convert(jsonl([{"data": RECORDS}] * 2).decode())) == 2
    for name in "ab":
        (tmp_path / f"{name}.json").write_text(json.dumps({"data": RECORDS}))
    export = hfx.convert(tmp_path / "*.json", tmp_path / "folder")
    assert (export.rows, export.warnings) == (2, [])

"""Objects in conversations and tools keep exactly their own keys, from files and from streams."""

import io
import json
import re
import tarfile
from unittest import mock

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import Features, Value, load_dataset
from pyarrow import feather

import hfx
from hfx.sources.json import parse as exact
from tests.support.checks import jsonl, stream
from tests.support.features import HAS_JSON

needs_json = pytest.mark.skipif(not HAS_JSON, reason="This release has no Json feature.")


def call(**arguments):
    return {"role": "assistant", "tool_calls": [{"function": {"arguments": arguments}}]}


def said(content, **more):
    return {"role": "user", "content": content, **more}


# A first record, and a later one whose objects differ from the first's.
CHATS = {
    "messages": ({"m": [said("hi")]}, {"m": [said("hi"), call(a=1)]}),
    "arguments": ({"m": [call(city="Oslo")]}, {"m": [call(a=1, b=[None, {}])]}),
    "no arguments": ({"m": [call()]}, {"m": [call()]}),
    "a key less": ({"m": [said("a", name="b")]}, {"m": [said("a")]}),
    "null, then absent": ({"m": [said("a", name=None)]}, {"m": [said("a")]}),
    "parts": ({"m": [said("hi")]}, {"m": [said([{"type": "text", "text": "hi"}])]}),
    "nested": ({"pair": {"m": [said("a", n=1)]}}, {"pair": {"m": [said("a")]}}),
    "tools": ({"tools": [{"p": {"a": "x"}}]}, {"tools": [{"p": {"b": "x"}}]}),
    "functions": ({"functions": {"a": 1, "b": 2}}, {"functions": {"a": 1}}),
    "twice": ({"m": [call(a=1), call(b=1)]}, {"m": [call(c=1), said("hi")]}),
}


@pytest.fixture
def convert(tmp_path, out):
    def run(records, **options):
        (tmp_path / "a.jsonl").write_bytes(jsonl(records))
        run.export = hfx.convert(tmp_path / "a.jsonl", out, verify=True, **options)
        return load_dataset(str(out), split="train")

    return run


@needs_json
@pytest.mark.parametrize("source", ["file", "stream"])
@pytest.mark.parametrize("case", CHATS)
def test_keys_that_vary_late_are_kept(convert, out, case, source):
    first, late = ({**record, "pad": "x" * 1000} for record in CHATS[case])
    records = [first] * 1500 + [late]
    if source == "file":
        loaded, export = convert(records), convert.export
    else:
        export = hfx.save(stream(lambda: records), out, verify=True)
        loaded = load_dataset(str(out), split="train")
    assert [loaded[0], loaded[-1]] == [first, late]
    assert any("stored as Json" in note and "lack that type" in note for note in export.notes)


@needs_json
@pytest.mark.parametrize("case", ["messages", "a key less", "nested", "tools"])
def test_a_pandas_frame_keeps_the_keys(out, case):
    (name,) = CHATS[case][0]
    records = [CHATS[case][0] | {"n": 1}] * 1500 + [CHATS[case][1] | {"n": 2}, {"n": 3}]
    export = hfx.save(pd.DataFrame(records), out, verify=True)
    assert list(load_dataset(str(out), split="train")) == [{name: None} | each for each in records]
    assert any("stored as Json" in note for note in export.notes)


def write_tar(table, path):
    with tarfile.open(path, "w") as tar:
        member = tarfile.TarInfo("0.json")
        member.size = len(text := jsonl(table.to_pylist()))
        tar.addfile(member, io.BytesIO(text))


WRITERS = {"parquet": pq.write_table, "feather": feather.write_feather, "tar": write_tar}


@pytest.fixture(params=WRITERS)
def join_files(request, tmp_path, out):
    """Converts a file for each record."""

    def run(*records):
        for number, record in enumerate(records):
            table = pa.Table.from_pylist([record])
            WRITERS[request.param](table, tmp_path / f"{number}.{request.param}")
        export = hfx.convert(tmp_path / f"*.{request.param}", out, verify=True)
        return export, [row.get("json", row) for row in load_dataset(str(out), split="train")]

    return run


@needs_json
@pytest.mark.parametrize("case", ["arguments", "a key less", "parts", "nested", "tools"])
def test_files_whose_chats_differ_keep_their_own_keys(join_files, case):
    records = [*CHATS[case], CHATS[case][0]]
    if case == "arguments":
        records[1] = {"m": [call(a=1)]}  # Parquet has no empty struct.
    export, rows = join_files(*records)
    assert rows == records
    assert any("stored as Json" in note for note in export.notes)


@needs_json
def test_parquet_files_whose_chats_differ_open_with_their_own_keys(tmp_path):
    for number, record in enumerate(CHATS["nested"]):
        pq.write_table(pa.Table.from_pylist([record]), tmp_path / f"{number}.parquet")
    assert tuple(hfx.load_from_disk(tmp_path, split="train")) == CHATS["nested"]


def test_files_whose_other_objects_differ_get_nulls_and_a_note(join_files):
    export, rows = join_files({"meta": {"a": 1}}, {"meta": {"b": 2}})
    assert rows == [{"meta": {"a": 1, "b": None}}, {"meta": {"a": None, "b": 2}}]
    assert any("meta': some objects lack keys" in note for note in export.notes)


@pytest.mark.filterwarnings("ignore:.*lacks Json")
def test_without_the_json_feature_the_summary_tells_of_chats_that_differ(join_files):
    with mock.patch("hfx.data.compat.HAS_JSON_FEATURE", False):
        export, _ = join_files(*CHATS["a key less"])
    (told,) = [*export.notes, *export.warnings]
    assert re.search(r"m\[\]'(: some objects lack keys| holds .* JSON text)", told)


@needs_json
def test_splits_whose_messages_differ_share_json(tmp_path, out):
    chats = {"train": {"m": [said("a")]}, "test": {"m": [said("a", name="b")]}}
    for name, record in chats.items():
        (tmp_path / f"{name}.jsonl").write_bytes(jsonl([record]))
    hfx.convert(tmp_path / "*.jsonl", out)
    assert {name: split[0] for name, split in load_dataset(str(out)).items()} == chats


@pytest.mark.parametrize("more", [{}, {"name": None}])
def test_messages_with_the_same_keys_stay_structs_and_take_the_fast_parser(convert, more):
    records = [{"m": [said('"name": null' * 50, **more)] * 2, "name": None}] * 3000
    with mock.patch.object(exact, "parse_exactly", wraps=exact.parse_exactly) as slow:
        assert convert(records).data.to_pylist() == records
    assert sum(len(each.args[0]) for each in slow.call_args_list) < 500
    assert not convert.export.notes


def test_without_the_json_feature_they_are_text(convert):
    records = [{"m": [said("hi"), call(a=0.7)]}]
    with (
        mock.patch("hfx.data.compat.HAS_JSON_FEATURE", False),
        pytest.warns(UserWarning, match=r"'m\[\]' holds objects of a chat.* lacks Json"),
    ):
        loaded = convert(records)
    assert list(map(json.loads, loaded[0]["m"])) == records[0]["m"]


def test_without_the_json_feature_those_of_a_stream_are_text_too(out):
    chat = [said("hi"), call(a=1)]
    with (
        mock.patch("hfx.data.compat.HAS_JSON_FEATURE", False),
        pytest.warns(UserWarning, match=r"'m\[\]' holds objects of a chat"),
    ):
        hfx.save(stream(lambda: [{"m": chat}]), out)
    assert list(map(json.loads, load_dataset(str(out), split="train")[0]["m"])) == chat


@needs_json
def test_numbers_that_json_decodes_badly(convert):
    record = {"m": [said("hi"), call(p=0.7, q=0.12345678901234568, lat=59.913868)]}
    assert convert([record])[0] == record
    with pytest.warns(UserWarning, match="cannot decode such large numbers"):
        assert json.loads(convert([{"m": [said("hi"), call(n=2**70)]}])[0]["m"][1]) == call(n=2**70)


@pytest.mark.parametrize("source", ["file", "stream"])
def test_other_objects_get_nulls_and_a_note(convert, out, source):
    records = [{"meta": {"a": 1, "b": 2}, "pad": "x" * 1000}] * 1500 + [{"meta": {"a": 1}}]
    if source == "file":
        convert(records)
    export = convert.export if source == "file" else hfx.save(stream(lambda: records), out)
    assert load_dataset(str(out), split="train")[-1]["meta"] == {"a": 1, "b": None}
    assert [note.partition(" lack")[0] for note in export.notes] == ["Field 'meta': some objects"]


@pytest.mark.filterwarnings("ignore:.*lacks Json")
@pytest.mark.parametrize("name", ["meta[].extra", "meta.extra", ["meta[].extra"]])
def test_json_fields_are_kept_as_they_are(convert, name):
    extras = [{"a": 1}, {"b": None}, None]
    loaded = convert([{"meta": [{"n": 1, "extra": each}]} for each in extras], json_fields=name)
    found = [row["meta"][0]["extra"] for row in loaded]
    assert found == (extras if HAS_JSON else ['{"a":1}', '{"b":null}', None])


def test_json_fields_that_cannot_apply(convert):
    with pytest.warns(UserWarning, match="'mta' is named in json_fields, but no record has it"):
        convert([{"meta": 1}], json_fields="mta")
    with pytest.raises(hfx.HfxError, match="exclude each other"):
        convert([{"meta": 1}], json_fields="meta", features=Features(meta=Value("int8")))

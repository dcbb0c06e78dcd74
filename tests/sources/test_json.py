"""JSON Lines: no value is altered, however the file was saved."""

import bz2
import gzip
import json
import lzma
import math
import os
import random
import re
from pathlib import Path
from unittest import mock

import datasets
import pytest
from datasets import ClassLabel, Features, Sequence, Value, load_dataset
from hypothesis import given, settings
from hypothesis import strategies as st

import hfx
from hfx.data.schema import Schema
from hfx.sources.json import documents as blocks
from hfx.sources.json import parse as exact
from hfx.sources.json import parse as fast
from hfx.sources.lines import zstd
from tests.support.checks import FIXTURES, assert_no_leftovers, contents, jsonl, manifest, span
from tests.support.crashes import killed_after, stores_a_shard
from tests.support.features import HAS_JSON, decoded, json_fields

pytestmark = pytest.mark.filterwarnings("ignore:Field")


@pytest.fixture
def convert(tmp_path, out):
    def run(data, name="a.jsonl", **options):
        (tmp_path / name).write_bytes(data)
        run.export = hfx.convert(tmp_path / name, out, verify=True, **options)
        return load_dataset(str(out), split="train")

    return run


@pytest.mark.parametrize(
    ("case", "columns", "warning"),
    [
        ("null-then-typed", {"id": [1, 2], "note": [None, "late"], "tags": [[], ["a"]]}, None),
        (
            "late-keys",
            {
                "id": [1, 2],
                "head": [{"a": "x", "b": None}, {"a": "z", "b": "y"}],
                "lang": [None, "de"],
            },
            None,
        ),
        ("int-then-float", {"score": [2.0, 2.6, 1.5e-12]}, None),
        (
            "date-like",
            {"at": ["2019-04-25T12:57:54Z", "2020-01-01T08:00:00+02:00", "2020-01-01"]},
            None,
        ),
        ("big-ints", {"hash": [2**64 - 1, 7], "huge": ["1", str(2**128 - 1)]}, "'huge'"),
        ("windows", {"t": ["café", "b", "no final newline"]}, None),
    ],
)
def test_cases_that_other_tools_alter(out, case, columns, warning):
    export = hfx.convert(FIXTURES / "jsonl" / case, out)
    assert repr(load_dataset(str(out), split="train").to_dict()) == repr(columns)
    assert [warning in text for text in export.warnings] == ([True] if warning else [])


@pytest.mark.parametrize(("case", "column"), [("mixed-types", "answer"), ("empty-object", "meta")])
def test_values_of_no_one_type_come_back_as_they_were(out, case, column):
    export = hfx.convert(FIXTURES / "jsonl" / case, out)
    lines = (FIXTURES / "jsonl" / case / "part-0.jsonl").read_text().splitlines()
    assert repr(decoded(export)) == repr(list(map(json.loads, lines)))
    assert [repr(column) in text for text in export.warnings] == [True] * (not HAS_JSON)


@pytest.mark.parametrize(
    ("case", "cause"), [("broken-line", "is not valid JSON"), ("lone-surrogate", "holds half")]
)
def test_a_broken_line_commits_nothing(out, case, cause):
    with pytest.raises(hfx.HfxError, match=rf"part-0\.jsonl, line 2: it {cause}"):
        hfx.convert(FIXTURES / "jsonl" / case, out)
    assert not out.exists()


# Before release 4, `datasets` has no notation for a list of objects under the key "_type".
_KEYS = st.sampled_from(["a", "b", "c", "é.f", *["_type"] * hasattr(datasets, "List")])
_SCALARS = [
    st.booleans(),
    st.integers(-9, 9),
    st.sampled_from(
        [2**53, 2**53 + 1, -(2**53) - 1, 2**63, 2**64 - 1, 2**64, -(2**63), -(2**63) - 1]
    ),
    st.floats(),
    st.floats(-9, 9) | st.integers(-9, 9),
    st.text(max_size=8) | st.just("2020-01-01"),
]
# Strategies of strategies: a field mostly keeps its kind, as in real files, and sometimes not.
_KINDS = st.recursive(
    st.sampled_from(_SCALARS),
    lambda inner: st.one_of(
        inner.map(lambda kind: st.lists(st.none() | kind, max_size=3)),
        st.dictionaries(_KEYS, inner, max_size=3).map(
            lambda kinds: st.fixed_dictionaries({}, optional=kinds)
        ),
        st.tuples(inner, inner).map(st.one_of),
        inner.map(lambda kind: st.none() | kind),
    ),
    max_leaves=5,
)


def is_same(stored, original, path, text_fields):
    if original is None or stored is None:
        return stored is original
    if path in text_fields:
        return repr(json.loads(stored)) == repr(original)
    if isinstance(original, dict):
        return original.keys() <= stored.keys() and all(
            is_same(child, original.get(key), f"{path}.{key}" if path else key, text_fields)
            for key, child in stored.items()
        )
    if isinstance(original, list):
        pairs = zip(stored, original, strict=True)
        return all(is_same(one, other, f"{path}[]", text_fields) for one, other in pairs)
    if type(original) is int and type(stored) is float:
        return stored == original
    return repr(stored) == repr(original)


@pytest.mark.slow
@settings(max_examples=120)
@given(st.data())
def test_drifting_records_equal_what_python_reads_with_either_parser(tmp_path_factory, data):
    kinds = data.draw(st.dictionaries(_KEYS, _KINDS, max_size=3))
    record = st.fixed_dictionaries({"id": st.just(0)}, optional=kinds)
    files = data.draw(st.lists(st.lists(record, min_size=1, max_size=4), min_size=1, max_size=5))
    root = tmp_path_factory.mktemp("drift")
    for number, records in enumerate(files):  # Only the first and the last file are sampled.
        (root / f"part_{number}.jsonl").write_bytes(jsonl(records, ensure_ascii=number % 2))
    export = hfx.convert(root / "*.jsonl", root / "fast", one_to_one=True)
    with mock.patch.object(fast, "parse_fast", return_value=None):
        hfx.convert(root / "*.jsonl", root / "exact", one_to_one=True)
    checksums = [
        [each["xxh3"] for each in manifest(root / name)["splits"][0]["shards"]]
        for name in ("fast", "exact")
    ]
    assert checksums[0] == checksums[1]

    text_fields = json_fields(export)
    stored = load_dataset(str(root / "fast"), split="train").data.to_pylist()
    originals = [json.loads(json.dumps(record)) for records in files for record in records]
    for one, original in zip(stored, originals, strict=True):
        assert is_same(one, original, "", text_fields)


def test_the_usual_case_takes_the_fast_parser(convert):
    records = [{"id": n, "text": "x" * 200, "head": {"p": [n / 7, None]}} for n in range(30_000)]
    with mock.patch.object(exact, "parse_exactly", wraps=exact.parse_exactly) as slow:
        assert convert(jsonl(records).replace(b"\n", b"\r\n")).to_list() == records
    assert 0 < sum(len(call.args[0]) for call in slow.call_args_list) < 1500


@pytest.mark.parametrize("padding", range(8))
def test_the_fast_parser_finds_the_line_ends_of_a_large_block(padding):
    schema = Schema({"t": {"_type": "Value", "dtype": "string"}})
    texts = ["x" * padding, *(None if n % 3 else "x" * (n % 500) for n in range(30_000))]
    lines = [b"{}" if text is None else b'{"t":"%s"}' % text.encode() for text in texts]
    assert fast.parse_fast(memoryview(b"\n".join(lines)), schema, None)["t"].to_pylist() == texts
    lines[padding : padding + 2] = [b"{}{}", b'{"t":', b'""}']
    assert fast.parse_fast(memoryview(b"\n".join(lines)), schema, None) is None


@pytest.mark.parametrize(
    ("early", "late", "stored"),
    [
        (1, 2.5, [1.0, 2.5]),
        (None, {"a": 1}, [None, {"a": 1}]),
        ("a", 1, ["a", 1]),
        (0.5, 2**53 + 1, [0.5, 2**53 + 1]),
        (2**53 + 1, 0.5, [2**53 + 1, 0.5]),
        (1, 2**63, [1, 2**63]),
        (-1, 2**63, [-1, 2**63]),
        ({"deep": [{"x": 1, "y": 1}]}, {"deep": [{"x": "a", "y": 2}]}, None),
    ],
)
def test_the_last_row_of_a_large_file_decides_too(convert, early, late, stored):
    convert(jsonl([{"x": early, "text": "x" * 1000}] * 3000 + [{"x": late}]))
    rows = decoded(convert.export)
    assert repr([rows[0]["x"], rows[-1]["x"]]) == repr(stored or [early, late])


def test_a_new_key_in_every_file(local, tmp_path):
    for number in range(12):
        (tmp_path / f"part_{number}.jsonl").write_bytes(jsonl([{"id": number, f"k{number:02}": 1}]))
    hfx.convert(tmp_path / "*.jsonl", local.url, one_to_one=True, num_proc=1)
    loaded = local.load(split="train")
    assert all(row[f"k{row['id']:02}"] == 1 for row in loaded)
    assert loaded.column_names == ["id", "k00", "k11", *(f"k{n:02}" for n in range(1, 11))]
    assert_no_leftovers(local)


def test_keys_that_are_data_become_json(convert):
    convert(jsonl({"head": {"id": n, "counts": {f"word{n}": 1}}} for n in range(3000)))
    assert decoded(convert.export)[7]["head"] == {"id": 7, "counts": {"word7": 1}}
    (told,) = [*convert.export.notes, *convert.export.warnings]
    assert re.search("'head.counts'.* has more than 1,000 different keys", told)


def test_numbers_as_python_writes_and_json_text_as_it_was_written(convert):
    lines = b'{"f":NaN,"t":0.12345678901234567890123,"o":1e400}\n{"f":-Infinity,"t":1e400,"o":1}'
    loaded = convert(lines).to_dict()
    assert (math.isnan(loaded["f"][0]), loaded["f"][1]) == (True, -math.inf)
    assert (loaded["t"][0], loaded["o"]) == ("0.12345678901234567890123", ["1e400", "1"])


def test_a_key_may_be_repeated_only_with_the_same_value(convert):
    assert convert(b'{"a":1}\n{"a":2,"a":2}')["a"] == [1, 2]
    with pytest.raises(hfx.HfxError, match="line 2: an object gives the key 'a' two different"):
        convert(b'{"a":1}\n{"a":2,"a":3}')


RECORDS = [{"id": n, "text": f"café \u2028 \U0001f600 {n}\n"} for n in range(3000)]
CLEAN = jsonl(RECORDS)
HALVES = CLEAN[: len(CLEAN) // 2], CLEAN[len(CLEAN) // 2 :]


def long_window(data):
    compressor = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 31})
    return compressor.compress(data) + compressor.flush()


SAVED_AS = {
    "A.JSONL": CLEAN,
    "a.ndjson": CLEAN.rstrip(),
    "crlf.jsonl": CLEAN.replace(b"\n", b"\r\n"),
    "cr.jsonl": CLEAN.replace(b"\n", b"\r"),
    "blank.jsonl": b"\n" + CLEAN.replace(b"\n", b" \n\t\n  "),
    "bom.jsonl": b"\xef\xbb\xbf" + CLEAN,
    "joined boms.jsonl": CLEAN.replace(b"\n", b"\n\xef\xbb\xbf", 2),
    **{f"{name}.json": CLEAN.decode().encode(name) for name in ("utf-16", "utf-32")},
    "utf-16-be.json": b"\xfe\xff" + CLEAN.decode().encode("utf-16-be"),
    "members.json.GZ": b"".join(map(gzip.compress, HALVES)),
    "utf-16.json.gz": gzip.compress(CLEAN.decode().encode("utf-16")),
    "already inflated.json.gz": CLEAN,
    "frames.jsonl.zst": b"\x50\x2a\x4d\x18\1\0\0\0x" + b"".join(map(zstd.compress, HALVES)),
    "long.jsonl.zst": long_window(CLEAN),
    "a.jsonl.bz2": b"".join(map(bz2.compress, HALVES)),
    "a.jsonl.xz": b"\0\0\0\0".join(map(lzma.compress, HALVES)),
    "array.json": json.dumps(RECORDS).encode(),
    "indented.json.gz": gzip.compress(json.dumps(RECORDS, indent=2, ensure_ascii=False).encode()),
    "jq.json": "\r\n".join(json.dumps(record, indent=2) for record in RECORDS).encode("utf-16"),
}


@pytest.mark.parametrize("name", SAVED_AS)
def test_files_as_people_save_them(convert, name):
    assert convert(SAVED_AS[name], name).to_list() == RECORDS


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 0x55]) + data[at + 1 :]


GOOD = b'{"a":1}\n'
BAD = {
    "array.jsonl": (GOOD + b"[1]\n", "line 2: it is an array, not an object"),
    "first.jsonl": (b"[1]\n" + GOOD, "line 1: it is an array"),
    "null.jsonl": (GOOD + b"\nnull\n", "line 3: it is null"),
    "two.jsonl": (GOOD + b'{"a":1}{"a":2}\n{"a":\n3}\n', "line 2: it is not valid JSON"),
    "late.jsonl": (CLEAN * 20 + b"{", "line 60001: it is not valid JSON"),
    "cp1252.jsonl": (GOOD + '{"t":"café"}'.encode("cp1252"), "line 2: it is not UTF-8"),
    "item.json": (b'[\n{"a":1},\n\n2]', "line 4: it is a number"),
    "open.json": (b'[\n{"a":1},\n{"a":2}\n', "line 4: the array lacks"),
    "cut.json": (b'[\n{"a":1},\n{"a":"b', r"line 3: .* JSON \(Unterminated string\)"),
    "tab.json": (b'[\n{"a":"\t"}\n]', r"line 2: .* JSON \(Invalid control character\)"),
    "deep.jsonl": (GOOD + b'{"a":' + b"[" * 32 + b"]" * 32 + b"}", "line 2: .* 32 levels"),
    "endless depth.jsonl": (GOOD + b'{"a":' + b"[" * 10**6, "line 2: .* 32 levels"),
    "cut.json.gz": (gzip.compress(CLEAN)[:-4], r"line \d+: the archive is cut short"),
    "flipped.json.gz": (flipped(gzip.compress(CLEAN), -6), "cut short or corrupt"),
    "cut.jsonl.zst": (SAVED_AS["frames.jsonl.zst"][:-1], r"line \d+: the archive is cut short"),
    "second.jsonl.bz2": (bz2.compress(CLEAN) + flipped(bz2.compress(CLEAN), 1), "corrupt"),
    "cut.jsonl.xz": (lzma.compress(CLEAN)[:-9], "cut short"),
    "empty.json.gz": (b"", "is empty"),
    "zip.json.gz": (b"PK\3\4....", "Unpack it"),
    "pointer.json.gz": (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    "blank.jsonl": (b"\n", "holds no records"),
    "nothing.jsonl": (b"{}\n{}\n", "no columns"),
}


@pytest.mark.parametrize("name", BAD)
def test_bad_input_names_the_file_and_line(convert, out, name):
    data, cause = BAD[name]
    with pytest.raises(hfx.HfxError, match=cause) as caught:
        convert(data, name)
    assert name in str(caught.value) or name == "nothing.jsonl"
    assert not out.exists()


def test_the_deepest_nesting_that_is_allowed_loads(convert):
    lists, objects = 1, 1
    for _ in range(exact.MAX_DEPTH - 1):
        lists, objects = [lists], {"a": objects}
    assert convert(jsonl([record := {"lists": lists, "objects": objects}])).to_list() == [record]


def test_long_lines(convert):
    records = [{"text": "a"}, {"text": "x" * 40_000_000}, {"text": "b"}]
    assert convert(jsonl(records)).to_list() == records


@pytest.mark.parametrize("start", [b'{"a":1}\n{"a":"', b'[{"a":1},\n{"a":"'])
@pytest.mark.slow
def test_a_small_archive_of_one_endless_line_is_refused(convert, start):
    endless = zstd.compress(start) + zstd.compress(b"x" * (64 << 20)) * 1000
    with pytest.raises(hfx.HfxError, match=r"line 2: .* longer than the limit of 256 MB"):
        convert(endless, "a.json.zst", on_error="skip")


def test_skipped_lines_are_kept_and_counted(convert, out):
    with pytest.warns(UserWarning, match="Skipped 3 bad lines"):
        loaded = convert(GOOD + b'{"a":\n\n[2]\r\n{"a":"\xff"}\n{"a":5}', on_error="skip")
    file = Path(re.search("kept in (.*)[.]$", convert.export.warnings[0])[1])
    kept = [json.loads(line) for line in file.read_bytes().splitlines()]
    assert (loaded["a"], convert.export.skipped_lines) == ([1, 5], 3)
    assert [
        (each["file"], each["line"], each["text"].encode(errors="surrogateescape")) for each in kept
    ] == [
        ("a.jsonl", 2, b'{"a":'),
        ("a.jsonl", 4, b"[2]"),
        ("a.jsonl", 5, b'{"a":"\xff"}'),
    ]
    assert not list(out.rglob("rejects*"))


def test_a_file_of_nothing_but_bad_lines_keeps_them(tmp_path, out):
    (tmp_path / "a.jsonl").write_bytes(b"one\ntwo\n")
    with pytest.warns(UserWarning, match="Skipped 2 bad lines|is empty|No split has rows"):
        assert hfx.convert(tmp_path / "a.jsonl", out, on_error="skip").skipped_lines == 2


FEATURES = Features(
    small=Value("int8"),
    p=Value("float32"),
    name=Value("string"),
    label=ClassLabel(names=["no", "yes"]),
    at=Value("timestamp[s, tz=UTC]"),
    pair=Sequence(Value("int64"), 2),
)


def test_features_set_the_schema(convert):
    records = [
        {"small": 2.0, "p": 3, "label": "yes", "at": "1970-01-01T00:01:00Z", "pair": [1, 2]},
        {"label": 0},
    ]
    loaded = convert(jsonl(records), features=FEATURES)
    assert loaded.features == FEATURES
    assert (loaded["small"], loaded["p"], loaded["label"]) == ([2, None], [3.0, None], [1, 0])
    assert loaded[0]["at"].timestamp() == 60


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize(
    "record",
    [
        *({"small": value} for value in (128, 2.5, True, "1")),
        *({"p": value} for value in (1e300, 2**24 + 1, True)),
        {"name": 1},
        {"label": "maybe"},
        {"label": 2},
        {"at": "yesterday"},
        {"pair": [1]},
        {"other": 1},
    ],
)
def test_a_value_that_does_not_fit_the_features_is_an_error(convert, record, plain):
    features = (
        Features({name: FEATURES[name] for name in ("small", "p", "name")}) if plain else FEATURES
    )
    with pytest.raises(hfx.HfxError, match=f"line 2: .*'{next(iter(record))}'"):
        convert(jsonl([{"small": 1}, record]), features=features)


def test_an_interrupted_conversion_does_not_read_finished_files_again(place, tmp_path):
    def write(number, first):
        records = [
            {"id": n, "text": random.Random(n).randbytes(50).hex()} for n in span(first, first + 10)
        ]
        records[-1]["late"] = 1 if number == 4 else None
        (tmp_path / "in" / f"part_{number}.jsonl").write_bytes(jsonl(records))

    (tmp_path / "in").mkdir()
    for number in range(10):
        write(number, 10 * number)
    last_pass = lambda operation: stores_a_shard(operation) and "r1." in operation  # noqa: E731
    with killed_after(8, place, last_pass):
        hfx.convert(tmp_path / "in", place.url, one_to_one=True, num_proc=1)
    before = contents(tmp_path / "in")
    with mock.patch("hfx.sources.json.blocks", wraps=blocks.blocks) as read:
        hfx.convert(tmp_path / "in", place.url, one_to_one=True)
    assert len({call.args[0].name for call in read.call_args_list}) <= 5
    assert place.rows() == {"train": span(0, 100)}
    assert contents(tmp_path / "in") == before
    assert_no_leftovers(place)


def test_a_file_that_was_edited_between_two_runs_is_converted_anew(local, tmp_path):

    files = [tmp_path / f"part_{number}.jsonl" for number in range(4)]
    for number, file in enumerate(files):
        file.write_bytes(jsonl([{"id": number}]))
    with killed_after(3, local, stores_a_shard):
        hfx.convert(files, local.url, one_to_one=True, num_proc=1)
    status = files[0].stat()
    files[0].write_bytes(jsonl([{"id": 9}]))
    os.utime(files[0], ns=(status.st_atime_ns, status.st_mtime_ns))
    hfx.convert(files, local.url, one_to_one=True)
    assert local.rows() == {"train": [9, 1, 2, 3]}

"""CSV and TSV are read exactly, however they were saved."""

import bz2
import csv
import gzip
import io
import json
import lzma
import pickle
from datetime import date

import pyarrow as pa
import pytest
from datasets import ClassLabel, Features, Image, Value, load_dataset
from hypothesis import given, settings
from hypothesis import strategies as st

import hfx
from hfx.common.options import Access
from hfx.common.threads import CorePool
from hfx.sources.base import ReadContext
from hfx.sources.files import files_source
from hfx.sources.formats import Request
from hfx.sources.lines import zstd
from hfx.sources.rows import RowReader
from tests.support.checks import png
from tests.support.inputs import converted, inspected, loaded, rejects, written

CLEAN = 'id,zip,note,score\n1,00001,NA,0.5\n2,10115,"a, ""b""\nc; é",\n3,,null,2\n'.encode()
ROWS = [
    {"id": 1, "zip": "00001", "note": "NA", "score": 0.5},
    {"id": 2, "zip": "10115", "note": 'a, "b"\nc; é', "score": None},
    {"id": 3, "zip": None, "note": "null", "score": 2.0},
]


def saved(rows, **dialect):
    csv.writer(text := io.StringIO(newline=""), **dialect).writerows(rows)
    return text.getvalue().encode()


CELLS = list(csv.reader(io.StringIO(CLEAN.decode())))


def read(path, batch_bytes=1 << 20, skip=False, cores=1):
    """Without writing: a scan for the types, then the rows and the bad lines."""
    (split,) = files_source(path, Request(), Access(), None).splits
    parts, bad = pickle.loads(pickle.dumps(split.parts)), []

    def reader(types, reject):
        context = ReadContext(types.schema, types, CorePool(cores), batch_bytes, skip)
        return RowReader(parts, context, reject=reject)

    (scan := reader(split.types, lambda line: bad.append(json.loads(line)))).drain()
    tables = [rows.table for rows in reader(scan.types, lambda line: None)]
    return pa.concat_tables([scan.types.schema.arrow.empty_table(), *tables]), bad


def test_stock_loads_the_exact_values_plain_and_streamed(tmp_path, out):
    assert converted(tmp_path, {"a.csv": CLEAN}).to_pylist() == ROWS
    assert list(load_dataset(str(out), split="train", streaming=True)) == ROWS


FORMS = {
    "crlf.csv": saved(CELLS),
    "cr.csv": saved(CELLS, lineterminator="\r"),
    "semicolons.csv": saved(CELLS, delimiter=";"),
    "bars.csv": saved(CELLS, delimiter="|"),
    "tabs.csv": saved(CELLS, delimiter="\t"),
    "tabs.tsv": saved(CELLS, delimiter="\t"),
    "commas.tsv": CLEAN,
    "stated.csv": b"sep=;\r\n" + saved(CELLS, delimiter=";"),
    "mark.csv": b"\xef\xbb\xbf" + saved(CELLS, quoting=csv.QUOTE_ALL),
    "wide.csv": CLEAN.decode().encode("utf-16"),
    "no end.csv": CLEAN.rstrip(),
    "empty rows.csv": b"\n,,,\n" + CLEAN.replace(b"\n3", b"\n\n,,,\n  \n,\n3") + b",,,\n\n",
    "padded.csv": saved([*row, "", ""] for row in CELLS),
    "A.CSV.GZ": gzip.compress(CLEAN),
    "a.csv.zst": zstd.compress(CLEAN),
    "a.csv.bz2": bz2.compress(CLEAN),
    "a.tsv.xz": lzma.compress(saved(CELLS, delimiter="\t")),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_rows_of_a_clean_file(tmp_path, name):
    table, _ = read(written(tmp_path, {name: FORMS[name]}) / name)
    assert table.to_pylist() == ROWS


COLUMNS = [
    (["1", "-2", "0", ""], [1, -2, 0, None]),
    (["9223372036854775807", "1"], [2**63 - 1, 1]),
    (["1", "2.50", "-1e-3", "-0.0"], [1.0, 2.5, -0.001, -0.0]),
    (["0.30000000000000004", "1.000000000000000056e-01", "1e+22"], [0.1 + 0.2, 0.1, 1e22]),
    (["-0", "1"], [-0.0, 1.0]),
    (["true", "FALSE", "True"], [True, False, True]),
    (["", ""], [None, None]),
    *(
        (["1", odd], ["1", odd])
        for odd in (
            *("1e" + "9" * 30, "-", "-007", "00.5", "1e", "1.2.3", "0x10", "1-2", "1 2", "1d5"),
            *("007", "+1", "0x1F", " 1", "1 ", "1_000", ".5", "5.", "NA", "nan", "inf", "true"),
            *(
                "1e999",
                "1e-999",
                "9223372036854775808",
                "0.12345678901234567890123",
                "1\n",
                "\u0661",
            ),
        )
    ),
    (["9007199254740993", "0.5"], ["9007199254740993", "0.5"]),
    (["2024-01-02", "yes"], ["2024-01-02", "yes"]),
]


@pytest.mark.parametrize("batch_bytes", [4, 1 << 20])
def test_a_column_is_typed_only_if_every_cell_plainly_is(tmp_path, batch_bytes):
    for cells, expected in COLUMNS:
        (tmp_path / "a.csv").write_bytes(saved([("n", "x"), *enumerate(cells)]))
        table, _ = read(tmp_path / "a.csv", batch_bytes, cores=2)
        assert repr(table["x"].to_pylist()) == repr(expected)


def test_types_come_from_the_last_row_of_the_last_split(tmp_path, out):
    many = saved([("id", "code", "late"), *((n, "1.10", "") for n in range(120_000))])
    files = {"train.csv": many + b"0.5,v2,\n", "test.csv": b"late,id\ntrue,7\n"}
    table = converted(tmp_path, files)
    assert table[:1].to_pylist() == [{"id": 0.0, "code": "1.10", "late": None}]
    assert loaded(out, split="test").to_pylist() == [{"id": 7.0, "code": None, "late": True}]


@settings(max_examples=120)
@given(
    st.lists(st.tuples(*[st.text('a,;\t"\r\n \ufeffé\\', max_size=5)] * 2), max_size=8),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.integers(2, 60),
)
def test_what_a_csv_writer_wrote_comes_back(tmp_path, rows, delimiter, quoting, batch_bytes):
    data = saved([("a", "b"), *rows], delimiter=delimiter, quoting=quoting)
    table, _ = read(written(tmp_path, {"a.csv": data}) / "a.csv", batch_bytes)
    assert table.to_pylist() == [{"a": a or None, "b": b or None} for a, b in rows if a or b]


@pytest.mark.parametrize("batch_bytes", [8, 1 << 20])
@pytest.mark.parametrize(
    ("name", "data", "expected"),
    [
        ("a.csv", b'a,b\n3.5" disk,"x\ny"\n1" x 2",z\n', ['3.5" disk', '1" x 2"']),
        ("a.tsv", b'a\tb\n"Hi"\t1\n"Hi," he said\t2\n', ['"Hi"', '"Hi," he said']),
        ("a.tsv", b'a\tb\n"Open\t1\nshut\t2\n', ['"Open', "shut"]),
        ("a.tsv", b'a\tb\nx\t1\n"y\tz"\t2\n', ["x", "y\tz"]),
        ("a.tsv", b"a\nx, y\nz, w\nv, u\n", ["x, y", "z, w", "v, u"]),
        ("a.csv", b'a\nx; y\n""\n\nz\n', ["x; y", None, "z"]),
        ("a.csv", b"b, c;a\nv,w;x\nw,v;y\n", ["x", "y"]),
        ("a.csv", b"b;c,a\n1,x\n2,y\n", ["x", "y"]),
    ],
)
def test_quotes_and_delimiters_that_are_text(tmp_path, name, data, expected, batch_bytes):
    table, _ = read(written(tmp_path, {name: data}) / name, batch_bytes)
    assert table["a"].to_pylist() == expected


@pytest.mark.parametrize("longest", [3000, 600_000])
def test_a_large_file_of_long_cells_with_line_breaks(tmp_path, longest):
    cells = ["\r\n" * (longest if n == 50 else 3000) + str(n) for n in range(500)]
    table, _ = read(written(tmp_path, {"a.csv": saved([("n", "a"), *enumerate(cells)])}), 1 << 24)
    assert table["a"].to_pylist() == cells


def test_an_unnamed_column_with_values_stays(tmp_path):
    table, _ = read(written(tmp_path, {"a.csv": b",a,b,c,d,,\n0,1,2,3,4,,z\n"}))
    assert table.column_names == ["Unnamed: 0", *"abcd", "Unnamed: 6"]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (CLEAN + b"4,5\n", "line 6: it has 2 cells, and the header on line 1 has 4"),
        (CLEAN + b"4,5,6,7,8\n", "line 6: it has 5 cells"),
        (saved([*CELLS, "45"], lineterminator="\r"), "line 5: it has 2 cells"),
        (CLEAN + b'4,5,6,"cut sho', "line 6: a quote opens a cell and none closes it"),
        (CLEAN + b'4,5,"a \\"b\\" c",7\n', "line 6: text follows the quote"),
        (CLEAN.decode().encode("cp1252"), "line 3: it is not UTF-8.*iconv"),
        ("é,b\n1,2\n".encode("cp1252"), "line 1: it is not UTF-8.*iconv"),
        (b"Sales\n\n" + CLEAN, "line 1: 'Sales' looks like a title"),
        (b"Sales\n" + saved(CELLS, delimiter=";"), "line 1: 'Sales' looks like a title"),
        (b"Sales,2024,,\n,,,\n" + CLEAN, "line 1: 'Sales' looks like a title"),
        (b"Sales,2024\n" + CLEAN, "line 2: it has 4 cells.*no title"),
        (b"a,b,a\n1,2,3\n", "line 1: two columns are named 'a'"),
        (gzip.compress(CLEAN)[:-9], r"line \d: the archive is cut short"),
        (b"a,b\n", "is empty"),
        (b"", "is empty"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_bad_input_is_named_with_its_line(tmp_path, out, data, message):
    with pytest.raises(hfx.HfxError, match=rf"a\.csv,? {message}"):
        hfx.convert(written(tmp_path / "in", {"a.csv": data}), out)
    assert not (out / "README.md").exists()


@pytest.mark.parametrize("batch_bytes", [5, 1 << 20])
def test_bad_lines_can_be_set_aside(tmp_path, batch_bytes):
    data = b'a,b\r\n"x\r\ny",1\r\nshort\r\n\xff,2\r\n\r\n"q"q,3\r\nz,4\r\n"open,5'
    table, bad = read(written(tmp_path, {"a.csv": data}), batch_bytes, skip=True)
    assert table.to_pydict() == {"a": ["x\r\ny", "z"], "b": [1, 4]}
    texts = {4: "short", 5: "\udcff,2", 7: '"q"q,3', 9: '"open,5'}
    assert {each["line"]: each["text"] for each in bad} == texts


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"a;b\n1,5;2\n3;4\n", "column 'a' have decimal commas"),
        (b"1.5,2\n3,4\n", "line 1: the column names are numbers"),
        (b"a, b\n1, 2\n", "line 1: a space follows each delimiter"),
    ],
)
def test_what_may_be_meant_otherwise_is_refused(tmp_path, data, cause):
    with pytest.raises(hfx.HfxError, match=cause):
        converted(tmp_path, {"a.csv": data})


def test_files_with_other_columns(tmp_path, out):
    source = written(tmp_path / "in", {"1.csv": b"a,b\n1,2\n", "2.tsv": b"c\ta\n3\t4\n"})
    assert "2.tsv and 1.csv differ in the columns b, c." in str(hfx.convert(source, out))
    assert loaded(out).to_pydict() == {"a": [1, 4], "b": [2, None], "c": [None, 3]}
    with pytest.raises(hfx.HfxError, match=r"3\.csv shares no column with"):
        hfx.convert(written(source, {"3.csv": b"x,y\n5,6\n"}), out)


def test_a_column_of_text_stays_text_in_an_append(tmp_path):
    converted(tmp_path, {"1.csv": b"zip,n\n00601,1\n"})
    for more in ({"2.csv": b"zip,n,x\n10001,2,a\n"}, {}):
        table = converted(tmp_path, more, append=True, columns=["zip", "n"])
        assert table.to_pydict() == {"zip": ["00601", "10001"], "n": [1, 2]}


def test_features_say_what_the_text_means(tmp_path, out):
    features = Features(
        zip=Value("int32"),
        code=Value("string"),
        day=Value("date32"),
        label=ClassLabel(names=["no", "yes"]),
        x=Value("float32"),
        image=Image(),
    )
    rows = [
        "007,1,2024-01-02,yes,0.5,a.png",
        ",,,,,",
        "3000000000,1,,no,1,",
        "1,1,,maybe,1,",
        "1,1,,0,1e300,",
        "1,1,,0,1e999,",
        "1,,,0,nan,",
    ]
    files = {"a.csv": "\n".join([",".join(features), *rows]).encode(), "a.png": png(0)}
    with pytest.raises(hfx.HfxError, match="line 4: '3000000000' in column 'zip' is no int32"):
        converted(tmp_path, files, features=features)
    with pytest.warns(UserWarning, match="4 bad lines"):
        first, last = converted(tmp_path, files, features=features, on_error="skip").to_pylist()
    image = {"bytes": png(0), "path": "a.png"}
    assert list(first.values()) == [7, "1", date(2024, 1, 2), 1, 0.5, image]
    assert (last["label"], repr(last["x"])) == (0, "nan")
    assert [each["line"] for each in rejects(out)] == [4, 5, 6, 7]


def test_features_vouch_for_a_single_column(tmp_path):
    files = {"a.csv": b"tags\na;b\nc;d\n"}
    with pytest.raises(hfx.HfxError, match="only column, pass features="):
        converted(tmp_path, files)
    table = converted(tmp_path, files, features=Features(tags=Value("string")))
    assert table.to_pydict() == {"tags": ["a;b", "c;d"]}


def test_inspect_tells_where_stock_misreads(tmp_path):
    written(tmp_path, {"plain/a.csv": CLEAN, "other/a.csv": saved(CELLS, delimiter=";")})
    plain, other = inspected(tmp_path / "plain"), inspected(tmp_path / "other")
    assert (plain["kind"], plain["stock_reads_it"]) == ("CSV table", None)
    types = {"id": "int64", "zip": "string", "note": "string", "score": "float64"}
    assert plain["splits"][0]["features"] == types
    assert other["stock_detail"] == "It splits cells at ',', not at ';'."

"""CSV and TSV are read exactly, however they were saved."""

import bz2
import csv
import gzip
import io
import json
import lzma
import pickle
import shlex
from datetime import date

import pandas as pd
import pyarrow as pa
import pytest
from click.testing import CliRunner
from datasets import ClassLabel, Features, Image, Value, load_dataset
from hypothesis import given, settings
from hypothesis import strategies as st

import hfx
from hfx.cli import main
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


def read(path, batch_bytes=1 << 20, skip=False, cores=1, **csv_options):
    """Without writing: a scan for the types, then the rows and the bad lines."""
    (split,) = files_source(
        path, Request(options={"csv_options": csv_options}), Access(), None
    ).splits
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
    "wider.csv": b"\0\0\xfe\xff" + CLEAN.decode().encode("utf-32-be"),
    "spaces.csv": CLEAN.replace(b", ", b"_").replace(b",", b", ").replace(b"_", b", "),
    "spaced names.csv": CLEAN.replace(b"id,zip,note", b"id ,zip , note"),
    "late start.csv": b"\r\n" * 1_100_000 + CLEAN,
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
    ([".5", "-.25"], [0.5, -0.25]),
    (["NA", "1", "N/A", "#N/A", "NaN", "NULL"], [None, 1, None, None, None, None]),
    (["NA"] * 20 + ["0.5", "nan"], [None] * 20 + [0.5, None]),
    (["TRUE", "NA"], [True, None]),
    (["NA", "NULL", ""], ["NA", "NULL", None]),
    (["1", "NA", "DE"], ["1", "NA", "DE"]),
    (["12.50", "3.00", "3.0", "3.5", "7"], [12.5, 3.0, 3.0, 3.5, 7.0]),
    (["2.620", "2.875"], [2.62, 2.875]),
    *(
        (each, each)
        for each in (["3.1", "3.9", "3.10"], ["2024.10", "7", "2024.1"], ["1.100", "1.1"])
    ),
    *(
        (["1", odd], ["1", odd])
        for odd in (
            *("1e" + "9" * 30, "-", "-007", "00.5", "1e", "1.2.3", "0x10", "1-2", "1 2", "1d5"),
            *("007", "+1", "0x1F", " 1", "1 ", "1_000", "5.", "?", "-.", "inf", "true"),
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
        ("a.tsv", b'a\tb\nx\tO\n"\tO\n\ny\tO\n"\tO\n', ["x", '"', "y", '"']),
        ("a.tsv", b'b\ta\r\n1\t"\r\n2\ty\r\n3\t"\r\n', ['"', "y", '"']),
        ("a.tsv", b'a\tb\n""""\tO\ny\tO\n""""\tO\n', ['"', "y", '"']),
        ("a.tsv", b'a\tb\n"x\ny"\t1\nz\t2\n', ["x\ny", "z"]),
        ("a.tsv", b"a\tb, c\nx\ty, z\n", ["x"]),
        ("a.csv", b"prompt,a\nx, yes\ny, no\n", [" yes", " no"]),
        ("a.csv", b"n,m,a\n1, 2, yes\n3, 4, no\n", ["yes", "no"]),
        ("a.tsv", b'a\tb\nx\t1\n"y\tz"\t2\n', ["x", "y\tz"]),
        ("a.tsv", b"a\nx, y\nz, w\nv, u\n", ["x, y", "z, w", "v, u"]),
        ("a.csv", b'a\nx; y\n""\n\nz\n', ["x; y", None, "z"]),
        ("a.csv", b"b, c;a\nv,w;x\nw;y\n", ["x", "y"]),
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
        (CLEAN.decode().encode("cp1252"), "line 3: it is not UTF-8.*encoding=[^.]*.$"),
        ("é,b\n1,2\n".encode("cp1252"), "line 1: it is not UTF-8.*encoding="),
        (b"Sales\n\n" + CLEAN, "line 1: 'Sales' looks like a title"),
        (b"Sales\n" + saved(CELLS, delimiter=";"), "line 1: 'Sales' looks like a title"),
        (b"Sales,2024,,\n,,,\n" + CLEAN, "line 1: 'Sales' looks like a title"),
        (b"Sales,2024\n" + CLEAN, "line 2: it has 4 cells.*no title"),
        (b"\n" * 1_100_000 + b"a,b\n1\n", "line 1100002: it has 1 cell"),
        (b"a" * (1 << 20) + b",b\n", "line 1: no header ends within 1 MB.*column_names"),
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


TABLE = b"id,name,n\n1,a,2\n2,b,3\n"
NAMED = {"id": [1, 2], "name": ["a", "b"], "n": [2, 3]}
AB = {"column_names": ["a", "b"]}
# A file, what its refusal says, the options that cure it, and its columns then.
DOUBTFUL = [
    (b"5.1,oak\n4.9,elm\n", "column_names", AB, {"a": [5.1, 4.9], "b": ["oak", "elm"]}),
    (b"0,1\n0,2\n", "header=None", {"header": None}, {"0": [0, 0], "1": [1, 2]}),
    (b"1,2\n", "column_names", AB, {"a": [1], "b": [2]}),
    (b"1.5,2\n3,4\n", "header=0", {"header": 0}, {"1.5": [3], "2": [4]}),
    (b"Alien,1979\nHeat,1995\n", "column_names", AB, {"a": ["Alien", "Heat"], "b": [1979, 1995]}),
    (b"EU\tO\nno\tO\n", "column_names", AB, {"a": ["EU", "no"], "b": ["O", "O"]}),
    (
        b"Go.\tVa !\nHi.\tSalut.\n",
        "column_names",
        AB,
        {"a": ["Go.", "Hi."], "b": ["Va !", "Salut."]},
    ),
    (b"x.jpg,cat\ny.jpg,dog\n", "column_names", AB, {"a": ["x.jpg", "y.jpg"], "b": ["cat", "dog"]}),
    (b'39, "x, y"\n50, z\n', "column_names", AB, {"a": [39, 50], "b": ["x, y", "z"]}),
    (b"Report\n" + TABLE, "skiprows=1", {"skiprows": 1}, NAMED),
    (b"Report,March 2024,\n" + TABLE, "skiprows=1", {"skiprows": 1}, NAMED),
    (b"Report,,\r,,\r" + TABLE.replace(b"\n", b"\r"), "skiprows=2", {"skiprows": 2}, NAMED),
    (b"# From: x\n\n# On: y\n" + TABLE, "skiprows=3", {"skiprows": 3}, NAMED),
    (b"Report,March,2024\n" + TABLE, "skiprows=1", {"skiprows": 1}, NAMED),
    (b"Report, 2024\n" + TABLE, "skiprows", {"skiprows": 1}, NAMED),
    (TABLE.replace(b"n\n", b"n\n,,kg\n"), r"skiprows=\[1\]", {"skiprows": [1]}, NAMED),
    (TABLE.replace(b"n\n", b"n\n-,,-\n"), r"skiprows=\[1\]", {"skiprows": [1]}, NAMED),
    (TABLE + b"Total,,5\n\n", "skipfooter=1", {"skipfooter": 1}, NAMED),
    (b"a,b\nx,1\nsum,2\n", "skipfooter=0", {"skipfooter": 0}, {"a": ["x", "sum"], "b": [1, 2]}),
    (TABLE + b"From: x\n", "skipfooter", {"skipfooter": 1}, NAMED),
    (b"a\n1,2\n", "column_names", {**AB, "header": 0}, {"a": [1], "b": [2]}),
    (b"a;b\n1,5;2\n3;4\n", "decimal=,", {"decimal": ","}, {"a": [1.5, 3.0], "b": [2, 4]}),
    (b"a;b\n1,5;2\n3;4\n", "decimal='.'", {"decimal": "."}, {"a": ["1,5", "3"], "b": [2, 4]}),
    (
        b"a;b\n1.200;x\n15.000;y\n",
        "thousands=.",
        {"thousands": "."},
        {"a": [1200, 15000], "b": ["x", "y"]},
    ),
    (b"a\n1.200\n7\n", "decimal='.'", {"decimal": "."}, {"a": [1.2, 7.0]}),
    (b"a\n1.200.000\nNA\n", "thousands=.", {"thousands": "."}, {"a": [1_200_000, None]}),
    (b'a\n"1,200.5"\n7\n', "thousands", {"thousands": ","}, {"a": [1200.5, 7.0]}),
    (
        "a;b\n1\xa0200,5;3,1\n7;3,10".encode(),
        "thousands",
        {"decimal": ",", "thousands": " "},
        {"a": [1200.5, 7.0], "b": [3.1, 3.1]},
    ),
    (b"a;b,c\nx;y,z\n", "delimiter=;", {"delimiter": ","}, {"a;b": ["x;y"], "c": ["z"]}),
    (b" id  name n\n  1  a 2\n  2  b 3\n", "delimiter= ", {"delimiter": " "}, NAMED),
    (
        b'a\tb\n"x\t1\ny"\t2\n',
        "line 2.*quoting=3",
        {"quoting": 3},
        {"a": ['"x', 'y"'], "b": [1, 2]},
    ),
    (b'a\tb\n"x\t1\ny"\t2\n', "quoting=0", {"quoting": 0}, {"a": ["x\t1\ny"], "b": [2]}),
    (b'a,b\n"x" y,1\n', "quoting=3", {"quoting": 3}, {"a": ['"x" y'], "b": [1]}),
    (b'"a" x,b\ny,1\n', "quoting=3", {"quoting": 3}, {'"a" x': ["y"], "b": [1]}),
]


@pytest.mark.parametrize("batch_bytes", [8, 1 << 20])
@pytest.mark.parametrize(("data", "cure", "options", "columns"), DOUBTFUL, ids=range(len(DOUBTFUL)))
def test_a_doubt_is_refused_with_the_option_that_cures_it(
    tmp_path, data, cure, options, columns, batch_bytes
):
    file = written(tmp_path, {"a.csv": data}) / "a.csv"
    with pytest.raises(hfx.HfxError, match=cure):
        read(file, batch_bytes)
    assert read(file, batch_bytes, **options)[0].to_pydict() == columns


@pytest.mark.parametrize(
    ("names", "rows"),
    [
        ("country,2019,2020", "DE,83.1,83.2\nFR,67,68"),
        ("1990,2000", "5,6\n7,8"),
        ("0,1", "0.5,x\n0.25,y"),
        ("0,1,2,3,label", "5,1,1,2,a\n6,1,9,3,b"),
        ("id,10,50", "1,0.5,0.7\n2,0.1,0.3"),
        (",".join(map(str, range(400, 440, 2))), ",".join(["0.5"] * 20)),
        ("text,label", "It is on.,calm\nWin a boat!,loud"),
        (
            "Timestamp,What did you like?",
            "2024-01-02 10:00,It was quick.\n2024-01-03 9:00,All of it.",
        ),
        ("sentence1,sentence2", "A man runs.,He is fast.\nNo.,Yes."),
        ("a,b", "1.200,0.5\n7,2"),
    ],
)
def test_ordinary_headers_raise_no_doubt(tmp_path, names, rows):
    table, _ = read(written(tmp_path, {"a.csv": f"{names}\n{rows}\n".encode()}))
    assert (table.column_names, len(table)) == (names.split(","), rows.count("\n") + 1)


@pytest.mark.parametrize("names", ["id,why,why", "a,a,a.1,a", "a,,a,,b"])
def test_repeated_names_are_numbered_as_in_stock(tmp_path, names):
    data = f"{names}\n{','.join('1' * len(names.split(',')))}\n".encode()
    assert read(written(tmp_path, {"a.csv": data}))[0].column_names == list(
        pd.read_csv(io.BytesIO(data))
    )


def test_column_names_neither_lose_a_row_nor_take_a_header_for_one(tmp_path):
    files = {"1.csv": b"1,x\n", "2.csv": b"a,b\n2,y\n"}
    assert read(written(tmp_path, files), **AB)[0].to_pydict() == {"a": [1, 2], "b": ["x", "y"]}
    with pytest.raises(hfx.HfxError, match=r"3\.csv, line 1: .*like a header.*header=0"):
        read(written(tmp_path, {"3.csv": b"n,name\n3,z\n"}), **AB)


def test_na_values_are_null_in_every_column(tmp_path):
    table, _ = read(written(tmp_path, {"a.csv": b"n,job\n1,?\n?,NA\n-9,x\n"}), na_values=["?", -9])
    assert table.to_pydict() == {"n": [1, None, None], "job": [None, "NA", "x"]}


@pytest.mark.parametrize(
    "options",
    [
        "delimiter=;",
        {"seperator": ";"},
        {"delimiter": "::"},
        {"column_names": "a"},
        {"column_names": ["a", "a"]},
        {"skiprows": -1},
        {"header": 1},
        {"quoting": "none"},
        {"decimal": ",", "thousands": ","},
    ],
    ids=str,
)
def test_options_that_mean_nothing_are_refused(tmp_path, options):
    with pytest.raises(hfx.HfxError, match="csv_options"):
        converted(tmp_path, {"a.csv": TABLE}, csv_options=options)


def test_an_append_reads_its_files_the_same_way(tmp_path, out):
    def file(row, title="Bericht\n"):
        return f"{title}{row}\n".encode("cp1252")

    options = {"column_names": ("ort", "preis"), "skiprows": 1, "decimal": ","}
    converted(tmp_path, {"1.csv": file("Köln;1,5")}, encoding="cp1252", csv_options=options)
    converted(tmp_path, {"2.csv": file("Süd;NA")}, append=True)
    hfx.compact(out)
    hfx.save(hfx.load_from_disk(out, split="train").select([1, 0]), out, overwrite=True)
    converted(tmp_path, {"3.csv": file("Öd;2,5", "")}, append=True, csv_options={"skiprows": None})
    table = converted(tmp_path, {"4.csv": file("Aß;3,5", "")}, append=True)
    assert table.to_pydict() == {"ort": ["Süd", "Köln", "Öd", "Aß"], "preis": [None, 1.5, 2.5, 3.5]}


def test_other_options_give_other_rows_in_a_rerun(tmp_path):
    files = {"a.csv": b"a;b\n1.200;1\n"}
    assert converted(tmp_path, files, csv_options={"decimal": "."})["a"].to_pylist() == [1.2]
    assert converted(tmp_path, {}, csv_options={"thousands": "."})["a"].to_pylist() == [1200]


def test_the_flags_serve_convert_and_inspect(tmp_path, out):
    source = written(tmp_path / "in", {"a.csv": "Titel\n1.200,5\té\n?\tx\n".encode("cp1252")})
    pairs = [
        "column_names=a,b",
        "skiprows=1",
        r"delimiter=\t",
        "decimal=,",
        "thousands=.",
        "na_values=?",
    ]
    flags = ["--encoding=cp1252", *(f"--csv-option={pair}" for pair in pairs)]
    report = json.loads(CliRunner().invoke(main, ["inspect", str(source), "--json", *flags]).stdout)
    assert report["splits"][0]["features"] == {"a": "float64", "b": "string"}
    command = shlex.split(report["next_command"].replace("DEST", str(out)))
    assert CliRunner().invoke(main, command[1:]).exit_code == 0
    assert loaded(out).to_pydict() == {"a": [1200.5, None], "b": ["é", "x"]}


def test_inspect_does_not_advise_to_skip_another_encoding(tmp_path):
    report = inspected(written(tmp_path, {"a.csv": CLEAN.decode().encode("cp1252")}))
    assert report["next_command"].endswith("DEST --encoding ENCODING")


def test_the_options_serve_the_metadata_of_media(tmp_path):
    files = {"a.png": png(0), "metadata.csv": "file_name;ort;x\na.png;Köln;1,5\n".encode("cp1252")}
    table = converted(tmp_path, files, encoding="cp1252", csv_options={"decimal": ","})
    assert table.select(["ort", "x"]).to_pylist() == [{"ort": "Köln", "x": 1.5}]


def test_versions_in_different_files_stay_different(tmp_path, out):
    converted(tmp_path, {"train.csv": b"v\n3.1\n", "test.csv": b"v\n3.10\n"})
    assert [loaded(out, split=name)["v"][0].as_py() for name in ("train", "test")] == [
        "3.1",
        "3.10",
    ]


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


def test_features_take_marks_and_decimal_commas(tmp_path):
    features = Features(n=Value("int8"), x=Value("float32"), day=Value("date32"), s=Value("string"))
    files = {"a.csv": b"n;x;day;s\nNA;1,5;NULL;NA\n2;N/A;2024-01-02;1,5\n"}
    with pytest.raises(hfx.HfxError, match=r"line 2: '1,5' in column 'x'.*decimal"):
        converted(tmp_path, files, features=features)
    table = converted(tmp_path, files, features=features, csv_options={"decimal": ","})
    assert [list(row.values()) for row in table.to_pylist()] == [
        [None, 1.5, None, "NA"],
        [2, None, date(2024, 1, 2), "1,5"],
    ]


def test_features_vouch_for_a_single_column(tmp_path):
    files = {"a.csv": b"tags\na;b\nc;d\n"}
    with pytest.raises(hfx.HfxError, match=r"looks like a title.*header=0"):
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

"""Arrow IPC files and streams, and Feather."""

import gzip
import io

import polars as pl
import pyarrow as pa
import pytest
from datasets import ClassLabel, Dataset, Features, Value, load_dataset

import hfx
from tests.support.inputs import converted, inspected, loaded, written

TABLE = pa.table({"id": range(6), "tags": [["a"], [], None] * 2, "text": list("abcabc")})


def ipc(table, new=pa.ipc.new_stream, **options):
    with new(sink := io.BytesIO(), table.schema, options=pa.ipc.IpcWriteOptions(**options)) as out:
        out.write_table(table, max_chunksize=2)
    return sink.getvalue()


def by_polars(table):
    frame = pl.from_arrow(table).with_columns(pl.col("text").cast(pl.Categorical))
    frame.write_ipc(sink := io.BytesIO())
    return sink.getvalue()


def test_every_form_gives_the_same_rows(tmp_path):
    forms = {
        "1.arrow": ipc,
        "2.arrow": lambda table: ipc(table, pa.ipc.new_file),
        "3.feather": lambda table: ipc(table, pa.ipc.new_file, compression="lz4"),
        "4.arrows.gz": lambda table: gzip.compress(ipc(table, compression="zstd")),
        "5.ipc": by_polars,
        "6.feather.gz": lambda table: gzip.compress(by_polars(table)),
    }
    # Files of the same content would be read once.
    tables = [TABLE.append_column("form", pa.repeat(name, len(TABLE))) for name in forms]
    files = {name: forms[name](table) for name, table in zip(forms, tables, strict=True)}
    assert converted(tmp_path, files).to_pylist() == pa.concat_tables(tables).to_pylist()
    assert inspected(tmp_path / "in")["kind"] == "Arrow dataset"


def test_features_are_kept_widened_or_given(tmp_path, out):
    features = Features(label=ClassLabel(names=["a", "b"]), x=Value("int32"))
    first = Dataset.from_dict({"label": [1], "x": [1]}, features).data.table
    files = {"1.arrow": ipc(first), "2.arrow": ipc(pa.table({"x": [0.5]}))}
    assert converted(tmp_path, files).to_pydict() == {"label": [1, None], "x": [1.0, 0.5]}
    assert load_dataset(str(out), split="train").features["label"] == features["label"]
    with pytest.raises(hfx.HfxError, match=r"2\.arrow.*'x'"):
        converted(tmp_path, files, features=features)


def test_a_remote_file_without_a_suffix(s3, out):
    s3.write({"rows": ipc(TABLE, pa.ipc.new_file)})
    hfx.convert(f"{s3.url}/rows", out)
    assert loaded(out).to_pylist() == TABLE.to_pylist()


@pytest.mark.parametrize(
    "data",
    [
        ipc(TABLE[:4])[:-8],  # Cut between two batches.
        ipc(TABLE[:4])[:-8] + bytes(400),
        ipc(TABLE)[:-20],
        ipc(TABLE) * 2,
        ipc(TABLE, pa.ipc.new_file)[:-20],
        ipc(TABLE).replace(b"ab", b"\xff\xff"),
        gzip.compress(ipc(TABLE))[:-6],
        b"id\n1\n",
        b"",
    ],
    ids=range(9),
)
def test_damage_is_refused(tmp_path, out, data):
    with pytest.raises(hfx.HfxError, match=r"a\.arrow is .*damaged"):
        hfx.convert(written(tmp_path / "in", {"a.arrow": data}), out)
    assert not (out / "README.md").exists()

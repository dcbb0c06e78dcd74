"""A new input format is one entry of the registry."""

import json
from dataclasses import dataclass

import pyarrow as pa
import pytest
from click.testing import CliRunner

import hfx
from hfx.cli import main
from hfx.data.schema import schema_of
from hfx.sources.base import Batch, Part, Source, Split
from hfx.sources.formats import Description, Format
from hfx.sources.registry import FORMATS
from hfx.stores.base import File
from tests.support.checks import ids

COLUMNS = pa.schema({"id": pa.int64()})


@dataclass
class TallyPart(Part):
    """A file with one tally, such as `|||`, on each line."""

    file: File
    weight: int
    name: str

    def batches(self, context):
        counts = [len(line) for line in self.file.head().splitlines()]
        yield Batch(pa.table({"id": counts}, COLUMNS), self.weight)


def tallies(groups, request):
    parts = {
        key: [TallyPart(each.files[0], each.files[0].info.size, each.name) for each in inputs]
        for key, inputs in groups.items()
    }
    return Source([Split(*key, each, schema_of(COLUMNS)) for key, each in parts.items()])


@pytest.fixture
def folder(tmp_path, monkeypatch):
    description = Description("tally sheets", problems=["It cannot count strokes."])
    entry = Format("tally", tallies, lambda *_: description, suffix=r"\.tally")
    monkeypatch.setitem(FORMATS, "tally", entry)
    (folder := tmp_path / "in").mkdir()
    (folder / "train.tally").write_text("|\n|||\n")
    (folder / "test.tally").write_text("||\n")
    return folder


def test_convert_takes_it(folder, out):
    hfx.convert(folder, out, verify=True)
    assert ids(out) == {"train": [1, 3], "test": [2]}


def test_the_command_takes_it_by_name(folder, out):
    file = (folder / "train.tally").rename(folder / "strokes")
    result = CliRunner().invoke(main, ["convert", str(file), str(out), "--format", "tally"])
    assert (result.exit_code, ids(out)) == (0, {"train": [1, 3]})


def test_inspect_takes_it(folder):
    report = json.loads(CliRunner().invoke(main, ["inspect", str(folder), "--json"]).stdout)
    assert (report["kind"], report["stock_detail"]) == ("tally sheets", "It cannot count strokes.")
    assert {split["name"]: split["features"] for split in report["splits"]} == {
        "train": {"id": "int64"},
        "test": {"id": "int64"},
    }
    assert report["next_command"] == f"hfx convert {folder} DEST"

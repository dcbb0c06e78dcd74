"""`hfx head`, and `hfx.inspect` beside its command."""

import json
from decimal import Decimal

import pyarrow as pa
from click.testing import CliRunner
from datasets import Array2D, ClassLabel, Dataset, Image

import hfx
from hfx.cli import main
from tests.support.checks import png, splits


def run(*words):
    result = CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def test_long_values_and_media_are_shortened(out):
    row = {
        "text": "\x1b[2J\x9b\n" + "a" * 294,
        "tokens": list(range(100)),
        "image": {"bytes": png(0), "path": "a.png"},
        "label": 1,
        "grid": [[1] * 9] * 9,
        "odd": {"nan": float("nan"), "raw": b"abc", "price": Decimal("1.50"), "none": None},
    }
    table = pa.Table.from_pylist([row]).append_column("when", pa.array([2**40], "timestamp[s]"))
    data = Dataset(table.append_column("took", pa.array([5], "duration[s]")))
    data = data.cast_column("label", ClassLabel(names=["no", "yes"]))
    hfx.save(data.cast_column("grid", Array2D((9, 9), "int8")).cast_column("image", Image()), out)
    (shown,) = json.loads(run("head", out, "--json"))["splits"]["train"]["rows"]
    assert shown["text"].endswith("aaa... 100 more")
    assert shown["tokens"] == [*range(8), "... 92 more"]
    assert shown["image"] == f"<Image {len(png(0))} B a.png>"
    assert shown["label"] == "1 (yes)"
    assert shown["grid"] == [[1, 1, 1, "... 6 more"]] * 3 + ["... 6 more"]
    assert shown["odd"] == {"nan": "nan", "raw": "<3 B>", "price": "1.50", "none": None}
    assert shown["took"] == "5 s"
    text = run("head", out)
    assert len(text.splitlines()) == 2 + len(shown)
    assert not {"\x1b", "\x9b"} & set(text)


def test_the_count_split_and_columns(out):
    splits(train=(0, 9), test=(9, 10)).save_to_disk(out)
    found = json.loads(run("head", out, "--json"))["splits"]
    assert [(each["num_rows"], len(each["rows"])) for each in found.values()] == [(9, 5), (1, 1)]
    text = run("head", out, "-n", 1, "--split", "train[-2:]", "--columns", "id")
    assert text == "train[-2:]: 2 rows\n  row 0\n    id: 7\n"
    assert run("head", out, "-n", 0) == "train: 9 rows\ntest: 1 row\n"


def test_inspect_returns_what_the_command_prints(out):
    hfx.save(splits(train=(0, 3)), out)
    report = hfx.inspect(out)
    assert report.splits[0].rows == 3
    assert f"{report}\n" == run("inspect", out)
    assert report.to_dict() | {"compression": []} == json.loads(run("inspect", out, "--json"))

import json
import shlex
import subprocess
import sys

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner
from datasets import Dataset, DatasetDict, Features, Value, load_dataset, load_from_disk

import hfx
from hfx.cli import main
from tests.support import loopback
from tests.support.checks import (
    FIXTURES,
    assert_no_leftovers,
    contents,
    hfx_command,
    ids,
    jsonl,
    numbered,
    shards,
    splits,
)
from tests.support.crashes import killed_after
from tests.support.places import Local


def run(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def as_json(*arguments):
    return json.loads(run(*arguments, "--json").stdout)


@pytest.fixture
def tree(tmp_path):
    numbered(0, 3).save_to_disk(tmp_path / "all/a")
    splits(train=(3, 5), test=(5, 6)).save_to_disk(tmp_path / "all/deep/b")
    numbered(6, 9).save_to_disk(tmp_path / "all/broken")
    (tmp_path / "all/broken/data-00000-of-00001.arrow").write_bytes(b"")
    (tmp_path / "all/state.json").write_text('{"of": "another program"}')
    return tmp_path / "all"


def test_help_and_import_do_not_load_the_libraries():
    code = (
        "import sys, hfx.cli\n"
        "for command in hfx.cli.main.commands:\n"
        "    hfx.cli.main([command, '--help'], standalone_mode=False)\n"
        "assert not {'datasets', 'pyarrow', 'numpy', 'fsspec'} & set(sys.modules)"
    )
    result = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert (
        result.stdout.count("Examples:") == result.stdout.count("Exit codes") == len(main.commands)
    )


def test_piped_output_is_clean_and_an_error_is_one_message(tree):
    good, bad = hfx_command("migrate", tree / "a"), hfx_command("migrate", tree / "broken")
    assert (good.returncode, good.stderr) == (0, "")
    assert f'load_dataset("{tree / "a"}")' in good.stdout
    assert (bad.returncode, bad.stdout, bad.stderr.count("\n")) == (1, "", 1)
    assert "data-00000-of-00001.arrow is cut short" in bad.stderr


def test_recursive_carries_on_past_failures_and_can_run_again(tree):
    for totals in ("2 datasets migrated", "2 already migrated"):
        result = run("migrate", "--recursive", tree, "--keep-source")
        assert result.exit_code == 1
        assert f"1 failed.\n  {tree / 'broken'}" in result.stdout
        assert totals in result.stdout
    assert (ids(tree / "a"), ids(tree / "deep/b")["test"]) == ({"train": [0, 1, 2]}, [5])
    assert load_from_disk(tree / "deep/b/.save_to_disk")["test"]["id"] == [5]


def test_recursive_finishes_a_clean_up_that_was_stopped(local):
    splits(train=(0, 2), test=(2, 3)).save_to_disk(local.url)
    with killed_after(0, local, lambda operation: operation.endswith("state.json")):
        hfx.migrate(local.url)
    assert as_json("migrate", "--recursive", local.url)["failed"] == 0
    assert_no_leftovers(local)


def test_several_paths_to_one_folder(tree, out):
    before = contents(tree)
    result = as_json("migrate", tree / "a", tree / "deep", tree / "gone", "-r", "--to", out)
    assert ([each.get("rows") for each in result["results"]], result["failed"]) == ([3, 3, None], 1)
    assert ids(out / "deep/b")["test"] == [5]
    assert contents(tree) == before


def test_json_for_scripts(tree):
    plan = as_json("migrate", tree / "deep/b", "--dry-run", "--num-shards", "train=2")
    assert (plan["dry_run"], plan["splits"]["train"]["shards"], shards(tree)) == (True, 2, [])
    done = as_json("migrate", tree / "deep/b")
    assert as_json("verify", tree / "deep/b")["bytes"] == done["bytes"] > 0
    assert "cut short" in as_json("migrate", tree / "broken")["error"]


def test_convert_takes_features_from_a_file_and_level_zero(tmp_path, out):
    (tmp_path / "a.jsonl").write_bytes(jsonl([{"id": 1}]))
    (tmp_path / "features.json").write_text(json.dumps(Features(id=Value("int8")).to_dict()))
    flags = [
        "--features",
        tmp_path / "features.json",
        "--compression",
        "brotli",
        "--compression-level",
        0,
    ]
    assert run("convert", tmp_path / "a.jsonl", out, *flags).exit_code == 0
    assert load_dataset(str(out))["train"].features == Features(id=Value("int8"))


def test_wrong_usage_does_not_repeat_a_secret(out):
    result = run("verify", out, "--storage-option", "hunter2")
    assert result.exit_code == 2
    assert "hunter2" not in result.output


def test_storage_options(s3):
    hfx.save(numbered(0, 2), s3.url)
    pairs = [
        f"key={loopback.KEY}",
        f"secret={loopback.SECRET}",
        "anon=false",
        "client_kwargs.region_name=us-east-1",
    ]
    assert as_json("verify", s3.url, *(f"--storage-option={pair}" for pair in pairs))["rows"] == 2


@pytest.mark.filterwarnings("ignore:Split")
def test_names_stay_text_in_a_terminal_and_in_html(out):
    name = "[red]\x1b[2J<img src=x>"
    export = hfx.save(DatasetDict({name: Dataset.from_dict({name: [1]})}), out)
    for shown in (str(export), run("inspect", out).stdout):
        assert "[red]\\x1b[2J<img" in shown
        assert "\x1b" not in shown
    assert "<img" not in export._repr_html_()


def test_inspect_tells_what_each_kind_of_path_is(tree, tmp_path, out):
    hfx.save(splits(train=(0, 3), dev=(3, 4)), out)
    for folder, names in (("plain", ["train", "test"]), ("merged", ["dev", "validation"])):
        for name in names:
            numbered(0, 2).to_parquet(tmp_path / folder / f"{name}.parquet")
    expected = {
        tree / "a": ("save_to_disk Dataset", [3], False, "hfx migrate"),
        tree / "deep/b": ("save_to_disk DatasetDict", [2, 1], False, "hfx migrate"),
        tree / "deep": ("folder of 1 save_to_disk folder", [], False, "hfx migrate --recursive"),
        out: ("hfx export", [3, 1], True, "hfx verify"),
        tmp_path / "plain": ("Parquet dataset", [2, 2], True, "none needed"),
        tmp_path / "merged": ("Parquet dataset", [2, 2], False, "hfx convert"),
        FIXTURES / "jsonl/late-keys": ("JSON Lines corpus", [None], None, "hfx convert"),
        FIXTURES / "jsonl/big-ints/part-0.jsonl": (
            "JSON Lines corpus",
            [None],
            False,
            "hfx convert",
        ),
        FIXTURES / "minari/pixels-v0": ("arrays (minari)", [12], False, "hfx convert"),
    }
    for path, (kind, rows, reads, command) in expected.items():
        report = as_json("inspect", path)
        assert (report["kind"], [split["rows"] for split in report["splits"]]) == (kind, rows)
        assert report["stock_reads_it"] is reads
        assert report["next_command"].startswith(command)
        assert all(split["features"] and split["bytes"] for split in report["splits"])
        assert kind in run("inspect", path).stdout
    assert run("inspect", tmp_path / "nowhere").exit_code == 1


def test_compare_compression_projects_the_size(tmp_path, out):
    (file := tmp_path / "a.jsonl").write_bytes(jsonl(numbered(0, 12_000, 1000).to_list()))
    projected = {
        (each["compression"], each["compression_level"]): each
        for each in as_json("inspect", file, "--compare-compression")["compression"]
    }
    assert projected["zstd", 1]["bytes"] == pytest.approx(hfx.convert(file, out).bytes, rel=0.1)
    assert projected["snappy", None]["bytes"] > projected["zstd", 9]["bytes"]


def test_a_destination_without_its_flag_changes_nothing(tree, out):
    before = contents(tree)
    result = run("migrate", tree / "a", out)
    assert (result.exit_code, contents(tree)) == (1, before)
    assert f"pass --to {out}" in result.stderr


def test_the_totals_tell_what_was_migrated_before(tree):
    run("migrate", tree / "a")
    totals = run("migrate", tree / "a", tree / "deep/b").stdout.splitlines()[-1]
    assert totals.startswith("1 dataset migrated (")
    assert totals.endswith("1 already migrated, 0 failed.")


def test_inspect_goes_from_a_file_to_its_dataset_and_from_a_folder_to_its_exports(tree, out):
    hfx.save(numbered(0, 2), out / "x")
    expected = {
        tree / "a/data-00000-of-00001.arrow": f"hfx migrate {tree / 'a'}",
        tree / "deep/b/test/state.json": f"hfx migrate {tree / 'deep/b'}",
        shards(out)[0]: f"hfx verify {out / 'x'}",
        out: f"hfx inspect {out / 'x'}",
    }
    assert {path: as_json("inspect", path)["next_command"] for path in expected} == expected
    shards(out)[0].unlink()
    assert "Load it with" not in run("inspect", out / "x").stdout


@pytest.mark.parametrize(
    ("files", "path", "kind", "columns"),
    [
        ({"a.mp4": b"frames"}, "", "videofolder", ["video"]),
        ({"it's.mp4": b"frames"}, "it's.mp4", "videofolder", ["video"]),
    ],
)
def test_inspect_gives_a_working_command_for_what_only_stock_reads(
    tmp_path, monkeypatch, files, path, kind, columns
):
    Local(tmp_path / "in").write(files)
    report = as_json("inspect", tmp_path / "in" / path)
    assert report["kind"] == f"{kind} dataset"
    assert "hfx.save(load_dataset" in as_json("convert", tmp_path / "in" / path, "out")["error"]
    monkeypatch.chdir(tmp_path)
    exec(shlex.split(report["next_command"])[-1], {})
    assert load_dataset(str(tmp_path / "DEST"), split="train").column_names == columns


@pytest.mark.parametrize(
    "column",
    [pa.array([[("a", 1)]], pa.map_(pa.string(), pa.int64())), pa.array([b"0" * 16], pa.uuid())],
)
def test_inspect_knows_the_types_that_stock_lacks(tmp_path, out, column):
    if column.type == pa.uuid() and not hasattr(datasets, "List"):
        pytest.skip("this release of datasets has no bytes of a fixed size")
    (source := tmp_path / "in").mkdir()
    pq.write_table(pa.table({"id": [0], "odd": column}), source / "a.parquet")
    with pytest.raises(ValueError, match="datasets dtype"):
        load_dataset(str(source))
    report = as_json("inspect", source)
    assert (report["stock_reads_it"], "'odd'" in repr(report["splits"])) == (False, True)
    hfx.convert(source, out)
    assert ids(out) == {"train": [0]}


def test_inspect_reports_a_bad_line_and_splits_that_stock_would_merge(tmp_path):
    row = jsonl([{"id": 0}])
    Local(tmp_path).write(
        {"bad/a.jsonl": row + b'{"id": "', "two/dev.jsonl": row, "two/val.jsonl": row}
    )
    bad, two = (as_json("inspect", tmp_path / name) for name in ("bad", "two"))
    assert (bad["stock_reads_it"], two["stock_reads_it"]) == (False, False)
    assert "line 2: it is not valid JSON (Unterminated string, column 8" in bad["stock_detail"]
    assert bad["next_command"].endswith("DEST --on-error skip")

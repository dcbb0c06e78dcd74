import errno
import hashlib
import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
from functools import partial

import pyarrow as pa
import pytest
from datasets import ClassLabel, Dataset, DatasetDict, Image, load_dataset, load_from_disk

import hfx
from hfx.parquet.encode import Encoder
from tests.support.checks import (
    FIXTURES,
    assert_no_leftovers,
    contents,
    ids,
    numbered,
    png,
    span,
    splits,
)
from tests.support.crashes import killed_after
from tests.support.servers import until

CASES = sorted(
    path.relative_to(FIXTURES / "saved").as_posix()
    for path in FIXTURES.glob("saved/*/*/")
    if path.is_dir()
)
SHARD = "data-00000-of-00001.arrow"


def comparable(split):
    if "img" in split.features:
        images = split.cast_column("img", Image(decode=False))["img"]
        return [{"img": hashlib.sha256(image["bytes"]).hexdigest()} for image in images]
    return json.loads(json.dumps(list(split), default=lambda moment: moment.isoformat()))


@pytest.mark.filterwarnings("ignore:Split 'test' is empty")
@pytest.mark.parametrize("case", CASES)
def test_directories_of_every_release(local, case, monkeypatch):
    monkeypatch.setattr(pickle, "loads", lambda *_: pytest.fail("something was unpickled"))
    shutil.copytree(FIXTURES / "saved" / case, local.url)
    expected = json.loads((FIXTURES / "saved" / f"{case}.expected.json").read_bytes())["splits"]
    hfx.migrate(local.url)
    monkeypatch.undo()
    loaded = local.load()
    assert {name: comparable(split) for name, split in loaded.items()} == {
        name: rows for name, rows in expected.items() if rows
    }
    assert loaded["train"].column_names == list(expected["train"][0])
    if "label" in loaded["train"].features and case != "1.2.1/concat":  # Saved without its names.
        assert loaded["train"].features["label"] == ClassLabel(names=["neg", "neu", "pos"])
    if "empty" in case:
        assert {name: comparable(split) for name, split in hfx.load(local.url).items()} == expected
    assert b"/home/" not in local.read("README.md")
    assert_no_leftovers(local)


def test_only_what_the_state_names_is_removed(local):
    splits(train=(0, 3), data=(3, 5)).save_to_disk(local.url)
    mine = {
        "train/labels.csv": b"a",
        "raw.jsonl": b"{}",
        "data/data-00001-of-00002.arrow": b"earlier",
    }
    local.write({**mine, "train/cache-1.arrow": bytes(2000)})
    export = hfx.migrate(local.url)
    assert "1 cache file (2.0 kB)" in str(export)
    assert local.rows() == {"train": [0, 1, 2], "data": [3, 4]}
    assert_no_leftovers(local, [*mine, "train/cache-1.arrow"])


@pytest.mark.parametrize("later", [False, True])
def test_remove_cache(local, later):
    numbered(0, 3).save_to_disk(local.url)
    load_from_disk(local.url).map(lambda row: {"more": 1})
    assert any(name.startswith("cache-") for name in local.names())
    if later:
        assert "--remove-cache" in str(hfx.migrate(local.url))
    hfx.migrate(local.url, remove_cache=True)
    assert_no_leftovers(local)


def test_a_dry_run_writes_nothing_and_estimates_well(local):
    numbered(0, 5000, 1000).save_to_disk(local.url)
    before = local.contents()
    plan = hfx.migrate(local.url, dry_run=True, max_shard_size="500kB")
    assert local.contents() == before
    export = hfx.migrate(local.url, max_shard_size="500kB")
    assert (plan.rows, plan.dry_run) == (5000, True)
    assert plan.bytes == pytest.approx(export.bytes, rel=0.1)
    assert plan.shards == pytest.approx(export.shards, abs=1)


def test_one_split_of_a_dict_only_to_another_destination(local, out):
    splits(train=(0, 3), test=(3, 5)).save_to_disk(local.url)
    before = local.contents()
    with pytest.raises(hfx.HfxError, match=r"split 'test' of the saved DatasetDict.*whole folder"):
        hfx.migrate(f"{local.url}/test")
    with pytest.raises(hfx.HfxError, match="would remove the source"):
        hfx.migrate(f"{local.url}/test", local.url)
    with pytest.raises(hfx.HfxError, match=r"split 'test' of the saved DatasetDict.*whole folder"):
        hfx.migrate(f"{local.url}/test", f"{local.url}/test")
    hfx.migrate(f"{local.url}/test", out)
    assert (ids(out), local.contents()) == ({"test": [3, 4]}, before)


def test_a_newer_save_beside_an_export_is_migrated(local):
    for start in (0, 5):
        splits(train=(start, start + 2)).save_to_disk(local.url)
        with pytest.raises(hfx.HfxError, match="hfx migrate"):
            hfx.load(local.url)
        hfx.migrate(local.url)
        assert local.rows() == {"train": [start, start + 1]}
    assert_no_leftovers(local)


def test_a_split_saved_again_after_a_crash_is_not_removed(local):
    splits(train=(0, 3), test=(3, 5)).save_to_disk(local.url)
    with killed_after(0, local, lambda operation: operation.endswith("dataset_dict.json")):
        hfx.migrate(local.url)
    numbered(7, 9).save_to_disk(f"{local.url}/test")
    hfx.migrate(local.url)
    assert local.rows() == {"train": [0, 1, 2], "test": [7, 8]}
    assert_no_leftovers(local)


def _saved_with_paths(folder, path):
    """As releases up to 2.4 did, which left media where it was."""
    data = Dataset.from_dict({"image": [{"bytes": png(0), "path": None}]}).cast_column(
        "image", Image()
    )
    data.save_to_disk(folder)
    table = pa.table({"image": pa.array([{"bytes": None, "path": path}], Image.pa_type)})
    with pa.ipc.new_stream(str(folder / SHARD), table.schema) as writer:
        writer.write_table(table)


def test_media_by_relative_path(out):
    _saved_with_paths(out, "images/a.png")
    before = contents(out)
    with pytest.raises(hfx.HfxError, match=r"media file images/a\.png.*Put it back"):
        hfx.migrate(out)
    assert contents(out) == before
    (out / "images").mkdir()
    (out / "images/a.png").write_bytes(png(1))
    hfx.migrate(out)
    assert load_dataset(str(out), split="train").data["image"][0]["bytes"].as_py() == png(1)


def _after_two_batches(data):
    stream = pa.BufferReader(data)
    reader = pa.ipc.open_stream(stream)
    reader.read_next_batch(), reader.read_next_batch()
    return stream.tell()


def _named(name):
    return lambda data: data.replace(SHARD.encode(), name)


POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"
END = b"\xff" * 4 + bytes(4)
DAMAGE = {
    "missing": (SHARD, None, f"{SHARD} is missing"),
    "empty": (SHARD, lambda data: b"", f"{SHARD} is cut short"),
    "cut": (SHARD, lambda data: data[:-1000], f"{SHARD} is cut short"),
    "cut at a batch": (
        SHARD,
        lambda data: data[: _after_two_batches(data)],
        f"{SHARD} is cut short",
    ),
    "zeroed tail": (
        SHARD,
        lambda data: data[: _after_two_batches(data)].ljust(len(data), b"\0"),
        SHARD,
    ),
    "zeroed middle": (
        SHARD,
        lambda d: d[: _after_two_batches(d)].ljust(len(d) - 8, b"\0") + END,
        SHARD,
    ),
    "overwritten": (
        SHARD,
        lambda data: data[:9000] + b"\xf7" * 4000 + data[13000:],
        f"{SHARD} is .*damaged",
    ),
    "pointer": (SHARD, lambda data: POINTER, f"{SHARD} is a Git LFS pointer.*git lfs pull"),
    "pointer for state": ("state.json", lambda data: POINTER, "state.json is a Git LFS pointer"),
    "pointer for info": (
        "dataset_info.json",
        lambda data: POINTER,
        "info.json is a Git LFS pointer",
    ),
    "cut state": ("state.json", lambda data: data[:20], "state.json is not valid JSON"),
    "outside": ("state.json", _named(b"../test/" + SHARD.encode()), "outside its directory"),
    "absolute": ("state.json", _named(b"/etc/hostname"), "outside its directory"),
    "no state": ("state.json", None, "state.json is missing"),
}


@pytest.mark.parametrize("case", DAMAGE)
def test_bad_input_is_named_and_left_untouched(out, case):
    DatasetDict(test=numbered(0, 2), train=numbered(0, 5000, 20)).save_to_disk(out)
    name, damage, cause = DAMAGE[case]
    path = out / "train" / name
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    before = contents(out)
    with pytest.raises(hfx.HfxError, match=cause):
        hfx.migrate(out)
    assert contents(out) == before


def test_a_split_behind_a_link_is_not_emptied(out, tmp_path):
    splits(train=(0, 3)).save_to_disk(out)
    (out / "train").rename(tmp_path / "elsewhere")
    (out / "train").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(hfx.HfxError, match="link to a folder elsewhere"):
        hfx.migrate(out)
    assert hfx.migrate(out, tmp_path / "copy").rows == 3


@pytest.mark.parametrize("path", ["nowhere", "plain", "."])
def test_what_is_no_saved_directory(tmp_path, path):
    numbered(0, 1).save_to_disk(tmp_path / "inner")
    (tmp_path / "plain").mkdir()
    (tmp_path / "plain/a.jsonl").write_text("{}")
    cause = {"nowhere": "does not exist", "plain": "hfx convert", ".": "--recursive: inner"}[path]
    with pytest.raises(hfx.HfxError, match=cause):
        hfx.migrate(tmp_path / path)
    assert not (tmp_path / "nowhere").exists()


def test_a_shard_that_reads_back_otherwise_stops_the_migration(out, monkeypatch):
    Dataset.from_dict({"x": [1.0, 0.0, float("nan")]}).save_to_disk(out)
    before, encode = contents(out), Encoder.encode
    altered = pa.table({"x": [1.0, -0.0, float("nan")]})
    monkeypatch.setattr(Encoder, "encode", lambda self, table, *rest: encode(self, altered, *rest))
    with pytest.raises(hfx.HfxError, match="column 'x' differs in row 1"):
        hfx.migrate(out)
    assert contents(out) == before


def test_the_new_files_are_flushed_before_any_old_one_goes(out, monkeypatch):
    numbered(0, 3).save_to_disk(out)
    flushed, fsync = set(), os.fsync

    def watched(descriptor):
        if (out / "state.json").exists():
            flushed.add(os.fstat(descriptor).st_ino)
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", watched)
    hfx.migrate(out)
    assert {path.stat().st_ino for path in (out, *out.rglob("*"))} <= flushed


def test_a_full_disk(out, monkeypatch):
    numbered(0, 100).save_to_disk(out)
    before, fsync, calls = contents(out), os.fsync, iter(range(1000))

    def failing(descriptor):
        if next(calls) >= 6 and os.fstat(descriptor).st_size and not os.path.isdir(descriptor):
            raise OSError(errno.ENOSPC, "No space left on device")
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", failing)
    with pytest.raises(hfx.HfxError, match=r"disk is full.*Free some space"):
        hfx.migrate(out, num_shards=5)
    assert contents(out) == before


@pytest.mark.parametrize("locked", ["", "train"])
def test_a_read_only_folder(out, locked):
    splits(train=(0, 3)).save_to_disk(out)
    before = contents(out)
    (out / locked).chmod(0o555)
    # Root writes anywhere, unless it gives up that capability.
    as_user = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    command = [*as_user, sys.executable, "-m", "hfx", "migrate", out]
    result = subprocess.run(command, capture_output=True, text=True)
    (out / locked).chmod(0o755)
    assert (result.returncode, result.stdout) == (1, "")
    assert "read-only" in result.stderr
    assert contents(out) == before


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
@pytest.mark.slow
def test_a_real_signal_midway(local, how):
    numbered(0, 4000, 4000).save_to_disk(local.url)
    command = [
        sys.executable,
        "-m",
        "hfx",
        "migrate",
        local.url,
        "--num-shards=400",
        "--num-proc=1",
    ]
    # A test run in the background has inherited an ignored SIGINT.
    listen = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=listen) as process:
        until(lambda: len(list(local.root.glob("data/*"))) >= 20)
        process.send_signal(how)
        errors = process.communicate()[1]
    assert process.returncode == (130 if how == signal.SIGINT else -how)
    assert "Traceback" not in errors
    assert load_from_disk(local.url)["id"] == span(0, 4000)
    assert "Resumed" in str(hfx.migrate(local.url, num_shards=400))
    assert local.rows() == {"train": span(0, 4000)}
    assert_no_leftovers(local)


def test_migrating_onto_another_saved_directory_is_refused(tmp_path, out):
    numbered(0, 9).save_to_disk(out)
    numbered(9, 10).save_to_disk(tmp_path / "other")
    before = contents(out)
    with pytest.raises(hfx.HfxError, match=r"that save_to_disk wrote there.*overwrite"):
        hfx.migrate(tmp_path / "other", out)
    assert contents(out) == before


def test_a_damaged_export_is_not_already_migrated(out):
    numbered(0, 9).save_to_disk(out)
    with pytest.raises(hfx.HfxError, match="Run `hfx migrate`"):
        hfx.verify(out)
    assert "Compared every value" in str(hfx.migrate(out))
    assert "use `hfx compact`" in str(hfx.migrate(out, compression="gzip"))
    next(out.rglob("*.parquet")).unlink()
    with pytest.raises(hfx.HfxError, match="parquet is missing"):
        hfx.migrate(out)

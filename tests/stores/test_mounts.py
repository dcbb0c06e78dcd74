"""File systems that lack something, and files that are not for everyone."""

import errno
import os
import stat
import sys
from pathlib import Path

import pytest

import hfx
from hfx.stores import local as disk
from hfx.stores.local import LocalStore
from tests.support.checks import assert_no_leftovers, jsonl, numbered, shards, span, splits, stream
from tests.support.crashes import killed_after, stores_a_shard

fcntl = pytest.importorskip("fcntl")


def refusing(code):
    def call(*arguments, **options):
        raise OSError(code, os.strerror(code))

    return call


@pytest.mark.parametrize(
    ("module", "names", "code"),
    [
        (os, ["chmod", "fchmod"], errno.EPERM),
        (os, ["chmod", "fchmod"], errno.ENOTSUP),
        (os, ["fsync"], errno.EINVAL),
        (os, ["link"], errno.ENOSYS),
        *[(fcntl, ["flock"], code) for code in (errno.ENOLCK, errno.ENOTSUP, errno.ENOSYS)],
    ],
)
def test_a_mount_that_refuses_a_call(local, monkeypatch, module, names, code):
    hfx.save(numbered(0, 1), local.url)
    next(local.root.glob("data/*")).chmod(0o600)
    with monkeypatch.context() as mount:
        for name in names:
            mount.setattr(module, name, refusing(code))
        with killed_after(2, local, stores_a_shard):
            hfx.save(numbered(0, 9), local.url, num_shards=3, num_proc=1)
        assert "Resumed" in str(hfx.save(numbered(0, 9), local.url, num_shards=3))
        hfx.save(numbered(9, 12), local.url, append=True)
    assert local.rows() == {"train": span(0, 12)}
    assert_no_leftovers(local)


def test_a_mount_that_cannot_rename_is_named_as_the_cause(local, monkeypatch):
    monkeypatch.setattr(Path, "replace", refusing(errno.ENOSYS))
    with pytest.raises(hfx.HfxError, match="cannot rename files"):
        hfx.save(numbered(0, 1), local.url)
    assert not local.root.exists()


def test_a_lower_case_readme_where_letter_case_is_ignored(local, monkeypatch):
    def files(self, depth=None):
        return {
            name.replace("README", "readme"): info for name, info in listing(self, depth).items()
        }

    listing = LocalStore.files
    monkeypatch.setattr(LocalStore, "files", files)
    local.write({"README.md": b"Hello"})
    hfx.save(numbered(0, 2), local.url)
    hfx.save(numbered(2, 4), local.url, append=True)
    assert local.rows() == {"train": span(0, 4)}
    assert local.read("README.md").endswith(b"---\nHello")


def test_macos_empties_the_drives_cache_before_a_source_is_removed(local, monkeypatch):
    def full_sync(descriptor, command):
        seen.append(
            (command, "state.json" in local.names(), b"manifest" in local.read("README.md"))
        )

    seen = []
    numbered(0, 2).save_to_disk(local.url)
    local.write({"README.md": b""})
    monkeypatch.setattr(disk, "sys", type("sys", (), {"platform": "darwin"}))
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", full_sync)
    hfx.migrate(local.url)
    assert seen[-2:] == [(51, True, False), (51, True, True)]


@pytest.mark.skipif(sys.platform != "linux", reason="asks Linux what is mapped")
def test_no_file_is_mapped_or_open_when_it_is_removed_as_windows_demands(local, monkeypatch):
    def remove(self, removal):
        opened = [os.path.realpath(each) for each in Path("/proc/self/fd").iterdir()]
        in_use = Path("/proc/self/maps").read_text() + "\n".join(opened)
        removed[removal.path] = self.locate(removal.path) in in_use
        original(self, removal)

    removed, original = {}, LocalStore._remove
    splits(train=(0, 900), test=(0, 9)).save_to_disk(local.url, num_shards={"train": 3})
    monkeypatch.setattr(LocalStore, "_remove", remove)
    hfx.migrate(local.url, num_shards=2)
    hfx.compact(local.url, num_shards=3)
    assert {Path(path).suffix for path in removed} >= {".arrow", ".parquet"}
    assert [path for path, is_in_use in removed.items() if is_in_use] == []


def open_bits(folder):
    return {
        stat.S_IMODE(path.stat().st_mode) & 0o077 for path in folder.rglob("*") if path.is_file()
    }


@pytest.mark.parametrize("mode", [0o600, 0o640])
def test_private_files_give_private_files(tmp_path, mode):
    tmp_path.chmod(0o755)
    numbered(0, 3).save_to_disk(saved := tmp_path / "saved")
    (lines := tmp_path / "a.jsonl").write_bytes(jsonl([{"id": 0}]))
    for file in (*saved.iterdir(), lines):
        file.chmod(mode)
    hfx.convert(lines, tmp_path / "converted")
    hfx.migrate(saved, tmp_path / "copied")
    hfx.migrate(saved)
    hfx.save(numbered(3, 6), saved, append=True)
    hfx.compact(saved)
    assert [open_bits(tmp_path / name) for name in ("converted", "copied", "saved")] == [
        {mode & 0o077}
    ] * 3


def test_a_private_source_closes_only_the_new_files_of_a_shared_export(tmp_path, out):
    hfx.save(numbered(0, 1), out)
    before = open_bits(out)
    shared = [out / "README.md", *shards(out)]
    (lines := tmp_path / "a.jsonl").write_bytes(jsonl(numbered(1, 2)))
    lines.chmod(0o600)
    hfx.convert(lines, out, append=True)
    assert {path.stat().st_mode & 0o077 for path in shared} == before != {0}
    assert [path.stat().st_mode & 0o077 for path in shards(out) if path not in shared] == [0]


def test_a_failed_write_leaves_no_empty_folder(out):
    def rows():
        yield from numbered(0, 2500, 200)
        raise ZeroDivisionError

    hfx.save(numbered(0, 1), out)
    with pytest.raises(ZeroDivisionError):
        hfx.save(stream(rows), out, max_shard_size="50kB")
    assert [path.suffix for path in (out / ".hfx").iterdir()] == [".json"]


def test_a_download_needs_no_locks_in_the_cache(s3, out, cache, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    numbered(0, 3).save_to_disk(out)
    s3.upload(out)
    monkeypatch.setattr(fcntl, "flock", refuse)
    assert hfx.load_from_disk(s3.url)["id"] == [0, 1, 2]

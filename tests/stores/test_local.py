"""Local files reach the disk whole, or the call fails."""

import ctypes
import errno
import mmap
import os
import random
import subprocess
import sys

import pytest
from datasets import Dataset

import hfx
from tests.support.checks import assert_same, shards

MB = 1 << 20


def cached_bytes(path):
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) as mapped:
        pages = ctypes.create_string_buffer(-(-len(mapped) // mmap.PAGESIZE))
        start = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(mapped)))
        assert ctypes.CDLL(None).mincore(start, ctypes.c_size_t(len(mapped)), pages) == 0
    return mmap.PAGESIZE * sum(page & 1 for page in pages.raw)


@pytest.mark.skipif(sys.platform != "linux", reason="asks Linux what it has cached")
def test_shards_that_were_read_back_do_not_stay_in_the_page_cache(tmp_path, out):
    with (tmp_path / "probe").open("wb", buffering=0) as probe:
        probe.write(bytes(MB))
        os.fsync(probe)
        os.posix_fadvise(probe.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if cached_bytes(tmp_path / "probe"):
        pytest.skip("this file system keeps its files in memory")
    data = Dataset.from_dict({"blob": [random.Random(n).randbytes(MB) for n in range(80)]})
    data.save_to_disk(tmp_path / "saved")
    hfx.migrate(tmp_path / "saved", out, verify=True)
    assert sum(map(cached_bytes, shards(out))) < 8 * MB
    assert_same(out, data)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="sets a limit on file sizes")
@pytest.mark.parametrize("limit", [6 * MB, 6 * MB + 1, 11 * MB])
def test_a_write_that_stops_inside_a_shard_fails_the_save_and_keeps_the_old_rows(local, limit):
    script = f"""
import os, resource, datasets, hfx
hfx.save(datasets.Dataset.from_dict({{"id": [1]}}), {local.url!r})
large = datasets.Dataset.from_dict({{"id": [os.urandom({MB}) for _ in range(11)]}})
resource.setrlimit(resource.RLIMIT_FSIZE, ({limit}, {limit}))
hfx.save(large, {local.url!r})
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stderr.splitlines()[-1].startswith("hfx.HfxError")
    assert done.stderr.endswith("File too large\n")
    assert local.rows() == {"train": [1]}
    assert len(local.shards()) == 1
    assert not [name for name in local.names() if name.endswith(".partial")]


def test_a_flush_that_fails_only_once_inside_a_shard_fails_the_save(local, monkeypatch):
    """Linux reports a lost write to one fsync. The one at the end of the shard would succeed."""
    hfx.save(Dataset.from_dict({"id": [1]}), local.url)
    fsync, sizes = os.fsync, []

    def failing(descriptor):
        if not sizes and (size := os.fstat(descriptor).st_size) > MB:
            sizes.append(size)
            raise OSError(errno.EIO, "Input/output error")
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", failing)
    with pytest.raises(hfx.HfxError, match="Input/output error"):
        hfx.save(Dataset.from_dict({"id": [os.urandom(MB) for _ in range(40)]}), local.url)
    assert sizes[0] < 40 * MB
    assert local.rows() == {"train": [1]}
    assert not [name for name in local.names() if name.endswith(".partial")]

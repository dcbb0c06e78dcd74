"""Rows that lie apart are saved in two passes, with sizes here that a few rows exceed."""

import errno
import multiprocessing
import os
import shutil
import signal
import tempfile
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import nullcontext
from unittest import mock

import datasets
import numpy as np
import psutil
import pytest
from datasets import Dataset, concatenate_datasets, interleave_datasets
from hypothesis import given, settings
from hypothesis import strategies as st

import hfx
from hfx.parquet.encode import Encoder
from hfx.pipeline import shuffle
from hfx.reader.shard import Shard
from tests.support.checks import assert_no_leftovers, ids, numbered, png, values
from tests.support.crashes import killed_after, stores_a_shard
from tests.support.features import dataset_of, features_and_row
from tests.support.places import Local

pytestmark = pytest.mark.usefixtures("cache")
ROWS = numbered(0, 4000, 1000)
ORDER = {"train": list(ROWS.shuffle(0, keep_in_memory=True)["id"])}
SIZES = {"_WINDOW_BYTES": 200_000, "_SMALLEST_RUN": 200_000, "_SMALLEST_BLOCK": 10_000}


@pytest.fixture
def opened(tmp_path, monkeypatch):
    for name, size in SIZES.items():
        monkeypatch.setattr(shuffle, name, size)
    hfx.save(ROWS, tmp_path / "source", num_shards=3)
    return hfx.load_from_disk(tmp_path / "source")


def counted_reads():
    return mock.patch.object(Shard, "read", autospec=True, side_effect=Shard.read)


def times_read(reads, opened):
    asked = sum(stop - start for call in reads.call_args_list for start, stop in call.args[1])
    return asked / sum(file.info.size for file in opened.data.splits[0].files)


def with_number(rows):
    return rows.add_column("n", list(range(len(rows))))


ORDERS = {
    "shuffle": lambda d: d.shuffle(0),
    "split": lambda d: d.train_test_split(0.2, seed=0)["train"].select_columns(["text", "id"]),
    "sort": lambda d: d.sort("text"),
    "repeats": lambda d: d.select(np.random.default_rng(0).integers(0, 3000, 5000)),
    "slice": lambda d: d.skip(500).shuffle(0),
    "concatenate": lambda d: concatenate_datasets([d, numbered(9000, 9100), d]).shuffle(0),
    "interleave": lambda d: interleave_datasets([d.shuffle(0), d.shuffle(1)], [0.6, 0.4], seed=0),
    "add_column": lambda d: with_number(d.shuffle(0)),
    "mix of mixes": lambda d: with_number(d.shuffle(0)).repeat(2).shuffle(1),
}


@pytest.mark.parametrize("name", ORDERS)
def test_the_order_is_that_of_stock_and_pages_are_not_read_again_and_again(opened, out, name):
    changed = ORDERS[name](opened)
    with counted_reads() as reads:
        hfx.save(changed, out, num_shards=3, verify=True)
    assert times_read(reads, opened) < 3  # Some mixes hold it twice. One pass would take 20.
    assert values(hfx.load_from_disk(out)) == values(ORDERS[name](ROWS))
    assert_no_leftovers(Local(out))


@settings(max_examples=30)
@given(st.data())
def test_any_features_in_any_order(tmp_path_factory, data):
    features, row = data.draw(features_and_row())
    saved = dataset_of(features, data.draw(st.lists(row, min_size=2, max_size=6)))
    order = data.draw(st.lists(st.integers(0, len(saved) - 1), min_size=1, max_size=30))
    sizes = {name: data.draw(st.sampled_from([1, 50, 1000])) for name in SIZES}
    folder = tmp_path_factory.mktemp("order")
    hfx.save(saved, folder / "source")
    chosen = hfx.load_from_disk(folder / "source").select(order, keep_in_memory=True)
    with mock.patch.multiple(shuffle, _is_scattered=bool, _SMALLEST_CHUNK=0, **sizes):
        hfx.save(chosen, folder / "out", num_shards=min(len(order), 2))
    expected = {name: [own[n] for n in order] for name, own in values(saved).items()}
    assert values(hfx.load_from_disk(folder / "out")) == expected


def test_rows_that_are_cheap_to_read_take_one_pass(opened, out):
    halves = opened.take(2000), opened.skip(2000)
    cheap = opened.shard(2, 0, False), interleave_datasets(halves), opened.shuffle(0).take(30)
    with mock.patch.object(shuffle.Spill, "prepare", side_effect=AssertionError):
        for rows in cheap:
            hfx.save(rows, out, overwrite=True)


def test_large_rows_that_come_together_are_merged_a_few_at_a_time(opened, tmp_path, out):
    texts = ["x" * (20_000 if n % 20 == 0 else 10) for n in range(4000)]
    hfx.save(Dataset.from_dict({"text": texts}), tmp_path / "skewed")
    order = sorted(np.random.default_rng(0).permutation(4000), key=lambda n: len(texts[n]))
    with mock.patch.object(shuffle, "bounded", side_effect=shuffle.bounded) as windows:
        hfx.save(hfx.load_from_disk(tmp_path / "skewed").select(order), out)
    assert max(call.args[0].nbytes for call in windows.call_args_list) < 500_000
    assert hfx.load_from_disk(out)[:]["text"] == sorted(texts, key=len)


def test_media_that_is_given_by_path_is_embedded(opened, tmp_path, out):
    (path := tmp_path / "a.png").write_bytes(png(0))
    mixed = opened.add_column("image", [str(path)] * 4000)
    hfx.save(mixed.cast_column("image", datasets.Image(decode=False)).shuffle(0), out)
    assert {row["image"]["bytes"] for row in hfx.load_from_disk(out)} == {png(0)}


def test_it_saves_onto_its_source_and_knows_a_rerun(opened, tmp_path, out):
    first = hfx.save(opened.shuffle(0), out)
    before = Local(out).contents()
    with counted_reads() as reads:
        hfx.save(opened.shuffle(0), out)
    assert (Local(out).contents(), ids(first.path)) == (before, ORDER)
    assert times_read(reads, opened) < 2
    hfx.save(opened.shuffle(0), tmp_path / "source")
    assert ids(tmp_path / "source") == ORDER


@pytest.mark.slow
def test_from_and_to_any_store_with_or_without_an_executor(opened, place):
    hfx.save(opened, place.url)
    remote = hfx.load_from_disk(place.url)
    with ThreadPoolExecutor(2) as pool:
        for executor in None, pool:
            with counted_reads() as reads:
                hfx.save(remote.shuffle(0), (dest := place.fresh()).url, executor=executor)
            assert times_read(reads, remote) < 2
            assert dest.rows() == ORDER
            assert_no_leftovers(dest)


def test_no_rows_pass_through_the_driver_of_other_processes(opened, local):
    with (
        ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool,
        counted_reads() as reads,
        mock.patch.object(shuffle, "_cut", side_effect=AssertionError),
    ):
        hfx.save(opened.shuffle(0), local.url, num_shards=3, verify=True, executor=pool)
    assert times_read(reads, opened) < 0.5
    assert local.rows() == ORDER
    assert_no_leftovers(local)


@pytest.fixture(params=["threads", "executor"])
def executor(request):
    with ThreadPoolExecutor(2) if request.param == "executor" else nullcontext() as pool:
        yield pool


@pytest.mark.parametrize("step", [(shuffle, "row_sizes"), (Encoder, "encode")], ids=["1st", "2nd"])
def test_a_failure_in_either_pass_leaves_nothing(opened, local, executor, step):
    shuffled, real, calls = opened.shuffle(0), getattr(*step), iter(range(99))
    files = psutil.Process().num_fds() if os.name == "posix" else 0

    def failing(*arguments):
        if next(calls) >= 6:
            raise OSError(errno.EIO, "broken")
        return real(*arguments)

    with mock.patch.object(*step, failing), pytest.raises(Exception, match="broken") as kept:
        hfx.save(shuffled, local.url, num_shards=9, executor=executor)
    assert not any(name.endswith(".spill") for name in local.names()), kept
    assert not files or psutil.Process().num_fds() <= files


def save_until_killed(source, out):
    def kill(*_):
        os.kill(os.getpid(), signal.SIGKILL)

    with mock.patch.multiple(shuffle, _cut=kill, **SIZES):
        hfx.save(hfx.load_from_disk(source).shuffle(0, keep_in_memory=True), out)


@pytest.mark.skipif(os.name != "posix", reason="Windows has no SIGKILL.")
def test_a_kill_leaves_no_temporary_file(opened, tmp_path, local):
    arguments = tmp_path / "source", local.url
    process = multiprocessing.get_context("spawn").Process(target=save_until_killed, args=arguments)
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    assert sum(map(len, local.contents().values())) < 2000


def test_what_killed_workers_leave_goes_with_the_next_run(opened, local):
    with ThreadPoolExecutor(2) as pool:
        with killed_after(1, local, stores_a_shard):
            hfx.save(opened.shuffle(0), local.url, num_shards=3, executor=pool)
        assert any(name.endswith(".spill") for name in local.names())
        hfx.save(opened.shuffle(0), local.url, num_shards=3, executor=pool)
    assert local.rows() == ORDER
    assert_no_leftovers(local)


@pytest.mark.slow
def test_the_room_is_checked_first(opened, out, s3, executor, monkeypatch):
    def save_with(room, dest):
        free = room * sum(file.info.size for file in opened.data.splits[0].files)
        disk = shutil.disk_usage(tempfile.gettempdir())._replace(free=int(free))
        monkeypatch.setattr(shutil, "disk_usage", lambda folder: disk)
        hfx.save(opened.shuffle(0), dest, executor=executor)

    with pytest.raises(hfx.HfxError, match=r"needs about 4\.\d+ MB for the shards and temporary"):
        save_with(1.7, out)
    assert not out.exists()
    save_with(2.3, out)
    with nullcontext() if executor else pytest.raises(hfx.HfxError, match="TMPDIR"):
        save_with(0.8, s3.url)
    save_with(1.2, s3.url)


def test_a_temporary_file_that_changes_is_noticed(opened, out):
    real = shuffle._Nameless._read

    def flipped(*arguments):
        (data := bytearray(real(*arguments)))[-1] ^= 1
        return bytes(data)

    with (
        mock.patch.object(shuffle._Nameless, "_read", flipped),
        pytest.raises(hfx.HfxError, match="came back changed"),
    ):
        hfx.save(opened.shuffle(0), out)
    assert not out.exists()

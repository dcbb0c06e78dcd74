"""Executors, with a real Dask cluster of two worker processes among them."""

import gzip
import json
import multiprocessing
import os
import pickle
import signal
import threading
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from unittest import mock

import pytest
from datasets import load_dataset, load_from_disk
from distributed import Client, LocalCluster

import hfx
from hfx.parquet.encode import Encoder
from hfx.sources.rows import RowReader
from tests.support.checks import (
    FIXTURES,
    assert_no_leftovers,
    hfx_command,
    ids,
    jsonl,
    numbered,
    span,
    splits,
)
from tests.support.crashes import fused, killed_after, stores_a_shard
from tests.support.servers import until


@pytest.fixture(scope="module")
def client():
    cluster = LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
    )
    with cluster, Client(cluster, set_as_default=False) as client:
        yield client


@pytest.mark.slow
def test_map_on_a_cluster(client, s3, out):
    hfx.save(data := numbered(0, 300, 100), s3.url, num_shards=4)
    batches = {"batched": True, "batch_size": 40}

    def tagged(batch):
        return {
            "pid": [os.getpid()] * len(batch["id"]),
            "first": batch["id"][:1] * len(batch["id"]),
        }

    def is_kept(batch):
        return [n != 7 for n in batch["id"]]

    hfx.map(s3.url, tagged, s3.url, filter=is_kept, overwrite=True, executor=client, **batches)
    result, expected = (
        s3.load(split="train"),
        data.filter(is_kept, **batches).map(tagged, **batches),
    )
    assert result.remove_columns("pid").to_list() == expected.remove_columns("pid").to_list()
    assert set(result["pid"]) <= set(client.run(os.getpid).values())

    hfx.map(data, lambda row: {"n": 1 if row["id"] < 299 else 0.5}, out, executor=client)
    assert list(hfx.load_from_disk(out)["n"]) == [1] * 299 + [0.5]
    with pytest.raises(hfx.HfxError, match="row 200 of split 'train'"):
        hfx.map(data, lambda row: {"n": 1 / (row["id"] - 200)}, out, executor=client)


@pytest.mark.slow
def test_s3_to_s3_while_a_worker_is_killed(client, s3, out):
    rows = numbered(0, 6000, 500).to_list()
    rows[-300]["late"] = True
    s3.write(
        {
            f"part_{n}.json.gz": gzip.compress(jsonl(rows[200 * n : 200 * n + 200]))
            for n in range(30)
        }
    )
    dest, workers = s3.fresh(), client.run(os.getpid)

    def kill():
        until(lambda: len(dest.shards()) >= 5)
        os.kill(next(iter(workers.values())), signal.SIGKILL)

    killer = threading.Thread(target=kill)
    killer.start()
    no_rows_here = AssertionError("rows passed through the driver")
    with (
        mock.patch.object(RowReader, "__init__", side_effect=no_rows_here),
        mock.patch.object(Encoder, "encode", side_effect=no_rows_here),
    ):
        hfx.convert(s3.url, dest.url, one_to_one=True, verify=True, executor=client)
    killer.join()
    client.wait_for_workers(2)
    assert set(client.run(os.getpid).values()) != set(workers.values())
    hfx.convert(s3.url, out, one_to_one=True)
    assert dest.load(split="train").to_list() == load_dataset(str(out), split="train").to_list()
    assert dest.rows() == {"train": span(0, 6000)}
    assert_no_leftovers(dest)


@pytest.mark.slow
def test_save_migrate_and_arrays_on_every_target(client, place, tmp_path, out):
    splits(train=(0, 3000), test=(0, 5)).save_to_disk(tmp_path / "saved")
    place.upload(tmp_path / "saved")
    hfx.migrate(place.url, executor=client.get_executor(), num_shards=2)
    assert place.rows() == {"train": span(0, 3000), "test": span(0, 5)}
    for data in (
        load_from_disk(tmp_path / "saved")["train"].shuffle(seed=0),
        numbered(0, 50).select([7, 3]),
    ):
        hfx.save(data, place.url, split="train", executor=client, num_shards=2, verify=True)
        assert place.rows()["train"] == list(data["id"])
    hfx.convert(FIXTURES / "minari/nested-v0", place.url, config_name="episodes", executor=client)
    assert place.rows("episodes") == {"train": span(0, 12)}
    assert_no_leftovers(place)


@pytest.mark.slow
def test_the_command_line_joins_a_scheduler(client, tmp_path, out):
    (tmp_path / "a.jsonl").write_bytes(jsonl([{"id": 1}]))
    before = len(client.cluster.scheduler.transition_log)
    result = hfx_command(
        "convert", tmp_path / "a.jsonl", out, "--scheduler", client.scheduler.address, "--json"
    )
    assert json.loads(result.stdout)["rows"] == 1
    assert len(client.cluster.scheduler.transition_log) > before


def test_what_the_workers_cannot_see_is_an_error_before_any_work(client, out):
    with pytest.raises(hfx.HfxError, match="workers cannot see the destination"):
        hfx.save(numbered(0, 3), "memory://only/here", executor=client)
    hfx.save(numbered(0, 3), "memory://only/here")
    with pytest.raises(hfx.HfxError, match="workers cannot see the source"):
        hfx.convert("memory://only/here", out, executor=client)
    assert not out.exists()


def test_a_workers_error_arrives_as_it_is(client, out):
    with pytest.raises(hfx.HfxError, match=r"part-0\.jsonl, line 2"):
        hfx.convert(FIXTURES / "jsonl/broken-line", out, executor=client)
    assert not out.exists()


def test_a_process_pool(out):
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        hfx.save(numbered(0, 2000, 200), out, executor=pool, max_shard_size="10kB", verify=True)
    assert ids(out) == {"train": span(0, 2000)}


class Twice(Executor):
    """Runs each task two times at once, from its pickle, and keeps it to run again."""

    def __init__(self):
        self.pool, self.pickles, self.most_in_flight = ThreadPoolExecutor(8), [], 0
        self.futures = []

    def submit(self, function, *arguments):
        self.pickles.append(pickled := pickle.dumps((function, arguments)))

        def both():
            other = self.pool.submit(self.run, pickled)
            return [self.run(pickled), other.result()][0]

        self.futures.append(ThreadPoolExecutor(1).submit(both))
        self.most_in_flight = max(
            self.most_in_flight, sum(not each.done() for each in self.futures)
        )
        return self.futures[-1]

    def run(self, pickled):
        function, arguments = pickle.loads(pickled)
        return function(*arguments)


@pytest.mark.slow
def test_tasks_are_small_few_in_flight_and_safe_to_run_twice_or_late(place, tmp_path):
    numbered(0, 3000, 2000).save_to_disk(tmp_path / "saved")
    executor, data = Twice(), load_from_disk(tmp_path / "saved").shuffle(seed=0)
    hfx.save(data, place.url, executor=executor, num_shards=12, num_proc=2)
    assert place.rows() == {"train": list(data["id"])}
    assert max(map(len, executor.pickles)) < 20_000
    assert executor.most_in_flight <= 4
    hfx.save(numbered(0, 2), place.url)
    with pytest.raises(hfx.HfxError, match="has ended this export"):
        executor.run(executor.pickles[-1])
    assert_no_leftovers(place)


def test_resuming_on_an_executor(local):
    with killed_after(8, local, stores_a_shard), ThreadPoolExecutor(1) as pool:
        hfx.save(numbered(0, 100), local.url, executor=pool, num_shards=10)
    with fused(local, stores_a_shard) as fuse, ThreadPoolExecutor(2) as pool:
        hfx.save(numbered(0, 100), local.url, executor=pool, num_shards=10)
    assert 2 <= len(fuse.operations) <= 4
    assert local.rows() == {"train": span(0, 100)}

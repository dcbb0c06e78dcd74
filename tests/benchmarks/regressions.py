"""This tree beside the checkout that --baseline names, on every workload that both can run.

Each release is imported once, in a process of its own, and forks for each run. They take turns,
with their input in the page cache, and each reads an export that it has written itself. Without
--baseline the tree meets itself, which shows the noise of the machine.
"""

import multiprocessing
import os
import shutil
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial

import datasets
import numpy as np

from tests.benchmarks import episode_workloads, tables, workloads
from tests.benchmarks.contenders import CONTENDERS, import_all_of_hfx
from tests.benchmarks.measure import print_table, ratios, spread, touch_free_memory, warm

RELEASES = ("hfx", "baseline")
_BATCH, _BATCHES, _EPISODES, _WINDOW, _SMALL_FILES = 32, 100, 50, 16, 200


def write(name, data, out, contender="hfx"):
    return CONTENDERS[contender][0](name, data, out)


def append(name, data, out):
    import hfx

    (raw := out.with_name("raw")).mkdir()
    rows = datasets.load_from_disk(data / name).shard(10, 0, contiguous=True).to_list()
    for number in range(_SMALL_FILES):
        (raw / f"part-{number}.jsonl").write_bytes(
            workloads.lines([rows[0] | {"url": str(number)}])
        )
    hfx.convert(raw, out, one_to_one=True)
    (raw / f"part-{_SMALL_FILES}.jsonl").write_bytes(workloads.lines(rows))
    return lambda: hfx.convert(raw, out, append=True)


def read_random(name, data, out):
    import hfx

    def read():
        opened = hfx.load_from_disk(export).with_format("arrow")
        for rows in np.random.default_rng(0).integers(0, len(opened), (_BATCHES, _BATCH)).tolist():
            assert len(opened[rows]) == _BATCH

    export = _export(hfx.migrate, data / name, out)
    return read


def read_in_order(name, data, out):
    import hfx

    export = _export(hfx.migrate, data / name, out)
    return lambda: sum(map(len, hfx.load_from_disk(export).with_format("arrow").iter(1000)))


def read_episodes(name, data, out):
    import hfx

    opened = hfx.episodes.open(_export(hfx.convert, data / name, out))
    steps = (None, None) if name == "robot" else (_WINDOW, 2 * _WINDOW)
    return lambda: sum(len(opened.window(n % len(opened), *steps)) for n in range(_EPISODES))


# What prepares a job and returns the function to time, and its workloads.
JOBS = {
    "save": (write, ["text", "shuffled", "tokens", "images"]),
    "convert": (write, ["c4", "oscar", "text-csv", "numbers-csv", "robot", "aloha"]),
    "migrate": (partial(write, contender="hfx migrate"), ["text"]),
    "append": (append, ["text"]),
    "open, read at random": (read_random, ["text", "tokens"]),
    "open, read in order": (read_in_order, ["text", "tokens"]),
    "read episodes": (read_episodes, ["robot", "aloha"]),
}


def run(arguments):
    context, rows = multiprocessing.get_context("spawn"), []
    checkouts = None, os.environ.get("HFX_BASELINE")
    shutil.rmtree(scratch := arguments.data / "scratch", ignore_errors=True)
    with ExitStack() as stack:
        pools = {
            release: stack.enter_context(ProcessPoolExecutor(1, context, _import, [checkout]))
            for release, checkout in zip(RELEASES, checkouts, strict=True)
        }
        for job, (_, names) in JOBS.items():
            for name in (each for each in names if each in (arguments.workloads or names)):
                rows.append([job, name, *_compared(pools, job, name, arguments)])
    header = ["hfx, s", "Baseline, s", "Time / baseline's", "CPU time / baseline's"]
    print_table(["Job", "Workload", *header], rows)
    shutil.rmtree(scratch)


def _compared(pools, job, name, arguments):
    source, runs = _ensure(arguments.data, name, arguments.mb), {each: [] for each in RELEASES}
    for turn in range(arguments.repeat):
        for release in RELEASES[:: -1 if turn % 2 else 1]:  # Nobody always runs first.
            folder = arguments.data / "scratch" / release / "run"
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
            warm(source)
            touch_free_memory(source)
            place = name, arguments.data, folder / "out"
            runs[release].append(pools[release].submit(_forked, job, *place).result())
    (ours, our_cpu), (theirs, their_cpu) = (zip(*runs[each], strict=True) for each in RELEASES)
    return map(spread, (ours, theirs, ratios(ours, theirs), ratios(our_cpu, their_cpu)))


def _ensure(data, name, size):
    if name.endswith("-csv"):
        if not (file := data / name / "train.csv").exists():
            tables._write(file, name.removesuffix("-csv"), size)
    elif name in ("robot", "aloha"):
        episode_workloads.ensure(data / name, getattr(episode_workloads, name), size / 4)
    else:
        workloads.ensure(data, name := {"shuffled": "text"}.get(name, name), size)
    return data / name


def _export(convert, source, out):
    """Kept for the release's later turns."""
    if not (export := out.parents[1] / source.name).exists():
        convert(source, export)
    return export


def _import(checkout):
    import_all_of_hfx(checkout)


def _forked(*job):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(_timed, *job).result()


def _timed(job, name, data, out):
    datasets.config.HF_DATASETS_CACHE = out.with_name("cache")
    call = JOBS[job][0](name, data, out)
    os.sync()
    began, cpu = time.perf_counter(), time.process_time()
    call()
    return time.perf_counter() - began, time.process_time() - cpu

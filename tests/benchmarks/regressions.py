"""This tree beside the checkout that --baseline names, on every workload that both can run.

Each release is imported once, in a process of its own, and forks for each run. Its input is in the
page cache, and it reads an export that it has written itself. For the time, they take turns. For
the CPU time, they run at once on one core, so that both meet the same noise, and a few percent
show. Without --baseline the tree meets itself, which shows what noise is left.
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
_LONGEST_PREPARATION = 600  # Seconds. Then the other release has failed.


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
    checkouts, start = (None, os.environ.get("HFX_BASELINE")), context.Barrier(2)
    shutil.rmtree(scratch := arguments.data / "scratch", ignore_errors=True)
    with ExitStack() as stack:
        pools = {
            name: stack.enter_context(ProcessPoolExecutor(1, context, _set_up, [checkout, start]))
            for name, checkout in zip(RELEASES, checkouts, strict=True)
        }
        for job, (_, names) in JOBS.items():
            for name in (each for each in names if each in (arguments.workloads or names)):
                rows.append([job, name, *_compared(pools, job, name, arguments)])
    header = ["hfx, s", "Baseline, s", "Time / baseline's", "CPU time / baseline's"]
    print_table(["Job", "Workload", *header], rows)
    shutil.rmtree(scratch)


def _compared(pools, job, name, arguments):
    source = _ensure(arguments.data, name, arguments.mb)

    def measured(releases, timed):
        folders = {each: arguments.data / "scratch" / each / "run" for each in releases}
        for folder in folders.values():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
        warm(source)
        touch_free_memory(source)
        runs = {
            release: pools[release].submit(_forked, timed, job, name, arguments.data, folder)
            for release, folder in folders.items()
        }
        return {release: run.result() for release, run in runs.items()}

    times, cpu_times = [], []
    for turn in range(arguments.repeat):
        first, second = RELEASES[:: -1 if turn % 2 else 1]  # Nobody always runs first.
        times.append(measured([first], _time) | measured([second], _time))
        cpu_times.append(measured([first, second], _cpu_time))
    ours, theirs = ([turn[each] for turn in times] for each in RELEASES)
    our_cpu, their_cpu = ([turn[each] for turn in cpu_times] for each in RELEASES)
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


def _set_up(checkout, start):
    global _start
    _start = start
    import_all_of_hfx(checkout)


def _forked(timed, *job):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(timed, *job).result()


def _prepared(job, name, data, folder):
    datasets.config.HF_DATASETS_CACHE = folder / "cache"
    call = JOBS[job][0](name, data, folder / "out")
    os.sync()
    return call


def _time(*job):
    call = _prepared(*job)
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def _cpu_time(*job):
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    call = _prepared(*job)
    _start.wait(_LONGEST_PREPARATION)
    began = time.process_time()
    call()
    return time.process_time() - began

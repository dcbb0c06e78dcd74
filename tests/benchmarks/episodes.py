"""Episodes with cameras: converting them, their size, and reading them beside h5py.

A workload has a quarter of `--mb`. A figure is the median of the paired runs, with their range.
Converting runs in a fresh process. In a run of reading, each reader gets the same random episodes
or windows in turn, on one thread, from the page cache, with its files held open. "Decompressing
alone" is zstd on the export's own pages of the same frames, already in memory.
"""

import shutil
from contextlib import ExitStack
from functools import partial

import h5py
import numpy as np
import psutil
import pyarrow as pa

import hfx
from hfx.common.options import Access
from hfx.format.snapshot import Snapshot
from hfx.parquet.pages import checked_page
from hfx.reader.rows import Selection
from hfx.reader.stored import StoredSplit
from hfx.stores import open_store
from tests.benchmarks import episode_workloads as workloads
from tests.benchmarks.measure import measure, print_table, ratios, seconds, size_of, spread, warm

READS, WINDOW = 20, 16
GZIP, PLAIN, HFX, ZSTD = "h5py, gzip", "h5py, uncompressed", "hfx", "Decompressing alone"


def run(arguments):
    scratch = arguments.data / "scratch"
    converting, sizes, reading = [], [], []
    for name, write in (("robot", workloads.robot), ("aloha", workloads.aloha)):
        source = workloads.ensure(arguments.data / name, write, arguments.mb / 4)
        plain = workloads.ensure(arguments.data / f"{name}-plain", write, arguments.mb / 4, None)
        converting += _converting(name, arguments, scratch)
        folders = {GZIP: source, PLAIN: plain, HFX: scratch / "out"}
        size = {label: size_of(folder) for label, folder in folders.items()}
        shown = (f"{size[label] / 1e6:,.1f}" for label in (PLAIN, GZIP, HFX))
        sizes.append([name, *shown, f"{size[HFX] / size[GZIP]:.3f}"])
        reading += _reading(name, folders, arguments.repeat)
    print_table(["Read", "Reader", "ms", "Time over hfx's"], reading)
    print_table(["Size, MB", "HDF5, uncompressed", "HDF5, gzip", "hfx", "hfx over gzip"], sizes)
    print_table(["Convert", "Release", "Seconds", "Time over hfx's", "Peak MB"], converting)
    header = ["Zarr 3 array in one shard, MB", "Convert, s", "Bytes read over its size"]
    print_table(header, [_sharded(arguments, share, scratch) for share in (0.002, 0.02)])
    shutil.rmtree(scratch)


def _converting(workload, arguments, scratch):
    """hfx runs last, and leaves its export."""
    names = ["baseline", HFX] if arguments.baseline else [HFX]
    runs = {name: [] for name in names}
    for _ in range(arguments.repeat):
        for name in names:
            runs[name].append(measure(name, workload, arguments.data, scratch))
    times = {name: [each.seconds for each in own] for name, own in runs.items()}
    return [
        [
            workload,
            name,
            spread(times[name]),
            spread(ratios(times[name], times[HFX])),
            spread([each.peak_bytes / 1e6 for each in runs[name]], 0),
        ]
        for name in reversed(names)
    ]


def _reading(workload, folders, repeat):
    random, opened = np.random.default_rng(0), hfx.episodes.open(folders[HFX])
    is_robot = workload == "robot"
    camera = "obs/camera" if is_robot else "observations/images/top"
    with ExitStack() as stack:
        readers = {HFX: lambda i, steps: opened[i] if is_robot else opened.window(i, *steps)}
        for label in (GZIP, PLAIN):
            readers[label] = partial(_from_hdf5, _open_arrays(stack, folders[label], len(opened)))
        for folder in folders.values():
            warm(folder)
        times = {label: [] for label in (*readers, ZSTD)}
        for _ in range(repeat):
            picks = []
            for i in random.integers(len(opened), size=READS).tolist():
                start = 0 if is_robot else int(random.integers(opened.lengths[i] - WINDOW + 1))
                picks.append((i, (start, 200 if is_robot else start + WINDOW)))
            _require_equal(readers[HFX](*picks[0]), readers[GZIP](*picks[0]))
            for label, read in readers.items():
                times[label].append(sum(seconds(partial(read, *pick)) for pick in picks))
            rows = [[i] if is_robot else range(50 * i + a, 50 * i + b) for i, (a, b) in picks]
            pages = [page for each in rows for page in _pages(folders[HFX], camera, list(each))]
            times[ZSTD].append(sum(seconds(partial(_decompress, page)) for page in pages))
    what = f"{workload}: {'one episode' if is_robot else f'a window of {WINDOW} steps'}"
    return [
        [what, label, spread([1000 * t / READS for t in own], 1), spread(ratios(own, times[HFX]))]
        for label, own in times.items()
    ]


def _open_arrays(stack, folder, count):
    """For each episode, its group and the names of its arrays."""
    if (single := folder / "demos.hdf5").exists():
        file = stack.enter_context(h5py.File(single))
        groups = [file[f"data/demo_{i}"] for i in range(count)]
    else:
        groups = [
            stack.enter_context(h5py.File(folder / f"episode_{i}.hdf5")) for i in range(count)
        ]
    found = []
    for group in groups:
        group.visit((names := []).append)
        found.append((group, [n for n in names if isinstance(group[n], h5py.Dataset)]))
    return found


def _from_hdf5(arrays, i, steps):
    group, names = arrays[i]
    return {name: group[name][slice(*steps)] for name in names}


def _require_equal(ours, theirs):
    for name, array in theirs.items():
        node = ours
        for key in name.split("/"):
            node = node[key]
        assert np.array_equal(node, array), name


def _pages(export, column, rows):
    snapshot = Snapshot.read(open_store(export, Access()))
    for footer, wanted in StoredSplit.of(snapshot, snapshot.splits[0]).rows.locate(rows):
        (number,) = footer.columns[column].numbers
        pages = wanted.shard.pages(wanted.group, (number,))[number]
        for first, after in Selection(wanted, pages).runs:
            places = [(pages.offsets[n], pages.offsets[n + 1]) for n in range(first, after)]
            yield from map(checked_page, wanted.shard.read(places))


def _decompress(page):
    pa.decompress(page.body, page.raw_size, "zstd")


def _sharded(arguments, share, scratch):
    megabytes = arguments.mb * share
    source = workloads.ensure(arguments.data / f"sharded-{share}", workloads.sharded, megabytes)
    times, shares, process = [], [], psutil.Process()
    for _ in range(1 + arguments.repeat):  # The first imports what it needs.
        shutil.rmtree(scratch)
        before = process.io_counters().read_chars
        times.append(seconds(partial(hfx.convert, source, scratch)))
        shares.append((process.io_counters().read_chars - before) / size_of(source))
    return [f"{megabytes:g}", spread(times[1:]), spread(shares[1:], 1)]

"""Image episodes: converting them, then reading them beside h5py."""

import multiprocessing
import shutil
from functools import partial

import h5py
import numpy as np

from hfx import episodes
from tests.benchmarks.measure import measure, megabytes, print_table, seconds, warm
from tests.support.reads import bytes_read

STEPS, SIDE, PROCESSES, READ_BY_EACH = 200, 84, 4, 10


def run(arguments):
    folder, scratch = arguments.data / "episodes", arguments.data / "scratch"
    count = int(arguments.mb * 1e6 / ((STEPS + 1) * SIDE * SIDE * 3))
    source, export = folder / "episodes.hdf5", scratch / "out"
    if not folder.exists():
        folder.mkdir(parents=True)
        _write(source, count)
    converted = measure("hfx", "episodes", arguments.data, scratch)
    sizes = map(megabytes, (source.stat().st_size, converted.written_bytes, converted.peak_bytes))
    print_table(
        ["Episodes", "Convert, s", "HDF5, MB", "Export, MB", "Peak MB"],
        [[count, f"{converted.seconds:.1f}", *sizes]],
    )

    ids = np.random.default_rng(0).choice(count, PROCESSES * READ_BY_EACH).tolist()
    readers = {
        "h5py": partial(_from_hdf5, source),
        "hfx.episodes.read": partial(_from_export, export),
    }
    warm(folder), warm(export)
    rows = []
    with multiprocessing.get_context("spawn").Pool(PROCESSES) as pool:
        for name, read in readers.items():
            pool.map(read, ids[: 2 * PROCESSES], 1)  # The processes import their libraries.
            one = min(seconds(partial(read, ids[turn])) for turn in range(arguments.repeat))
            many = min(seconds(partial(pool.map, read, ids)) for _ in range(arguments.repeat))
            rows.append([name, f"{1000 * one:.1f}", f"{many:.2f}"])
    print_table(
        ["Reader", "One episode by id, ms", f"{len(ids)} episodes in {PROCESSES} processes, s"],
        rows,
    )
    with bytes_read() as counts:
        assert _from_export(export, ids[0]) == _from_hdf5(source, ids[0])
    print(f"Reading one episode touches {sum(counts) / converted.written_bytes:.1%} of the export.")
    shutil.rmtree(scratch)


def _write(path, count):
    """A smooth scene that drifts, with some sensor noise."""
    rng = np.random.default_rng(3)
    ramp = np.add.outer(np.arange(SIDE), np.arange(SIDE))[None, :, :, None]
    with h5py.File(path, "w") as file:
        for number in range(count):
            drift = np.arange(STEPS + 1)[:, None, None, None] + rng.integers(0, 256, 3)
            noise = rng.integers(0, 4, (STEPS + 1, SIDE, SIDE, 3), np.uint8)
            group = file.create_group(f"episode_{number}")
            group["observations"] = (ramp + drift).astype(np.uint8) + noise
            group["actions"] = rng.random((STEPS, 6), np.float32)
            group["rewards"] = rng.random(STEPS)
            group.attrs["id"] = number


def _from_hdf5(path, number):
    with h5py.File(path) as file:
        return _summary({name: array[()] for name, array in file[f"episode_{number}"].items()})


def _from_export(path, number):
    return _summary(episodes.read(path, number))


def _summary(episode):
    return int(episode["observations"][-1].sum()), float(episode["rewards"].sum())

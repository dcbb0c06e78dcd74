"""The seeded workloads of the suite `episodes`. `megabytes` is their uncompressed size.

    robot    robomimic's layout: 200 noisy frames of 84x84 an episode
    aloha    a file for each episode: 50 frames of 480x640 with a still background
    sharded  one Zarr 3 array in one shard, with chunks of 10 kB

Both kinds of HDF5 file compress each frame with gzip, unless `compression` is None.
"""

import h5py
import numpy as np
import zarr


def frames(rng, count, height, width):
    """A square that crosses a smooth background."""
    y, x = np.mgrid[:height, :width] / width
    waves = [
        sum(np.sin(rng.uniform(1, 9) * x + rng.uniform(1, 9) * y) for _ in range(3))
        for _ in range(3)
    ]
    video = np.repeat((np.stack(waves, -1) * 35 + 128).astype(np.uint8)[None], count, 0)
    side = height // 7
    for step in range(count):
        at = (height - side) * step // count
        video[step, at : at + side, at : at + side] = rng.integers(0, 256, 3)
    return video


def robot(path, megabytes, compression="gzip"):
    rng = np.random.default_rng(3)
    with h5py.File(path / "demos.hdf5", "w") as file:
        for index in range(max(1, int(megabytes / 4.24))):
            video = frames(rng, 200, 84, 84)
            video += rng.integers(0, 4, video.shape, np.uint8)
            demo = file.create_group(f"data/demo_{index}")
            _camera(demo, "obs/camera", video, compression)
            demo["obs/joints"], demo["actions"] = rng.random((2, 200, 7), np.float32)
            demo["rewards"] = rng.random(200)


def aloha(path, megabytes, compression="gzip"):
    rng = np.random.default_rng(4)
    for index in range(max(1, int(megabytes / 46.1))):
        with h5py.File(path / f"episode_{index}.hdf5", "w") as file:
            _camera(file, "observations/images/top", frames(rng, 50, 480, 640), compression)
            file["observations/qpos"], file["action"] = rng.random((2, 50, 14))


def sharded(path, megabytes):
    values = np.random.default_rng(5).random((10 * max(1, int(100 * megabytes)), 250), np.float32)
    root = zarr.open_group(path / "steps.zarr", mode="w")
    root.create_array("x", data=values, chunks=(10, 250), shards=values.shape)


def ensure(path, write, *arguments):
    if not path.exists():
        (partial := path.with_suffix(".partial")).mkdir(parents=True, exist_ok=True)
        write(partial, *arguments)
        partial.rename(path)
    return path


def _camera(group, name, video, compression):
    chunks = compression and (1, *video.shape[1:])
    group.create_dataset(name, data=video, chunks=chunks, compression=compression)

"""The fast ways to read a container give what its own library gives."""

from unittest import mock

import h5py
import numpy as np
import pytest
import safetensors.numpy
import zarr

import hfx
from hfx.stores.local import LocalStore
from tests.support.arrays import IS_ZARR3, assert_equal, zipped
from tests.support.reads import bytes_read

RNG = np.random.default_rng(0)


@pytest.mark.parametrize("filters", [{}, {"shuffle": True}, {"fletcher32": True}])
def test_gzipped_frames_written_or_not(tmp_path, out, filters):
    with h5py.File(source := tmp_path / "a.h5", "w") as file:
        for number, written in enumerate((5, 3)):
            camera = file.create_dataset(
                f"demo_{number}/camera",
                (5, 40, 40, 3),
                np.uint8,
                chunks=(1, 40, 40, 3),
                compression="gzip",
                fillvalue=9,
                **filters,
            )
            camera[:written] = RNG.integers(0, 256, (written, 40, 40, 3))
        expected = tuple(file[f"demo_{number}/camera"][()] for number in range(2))
    hfx.convert(source, out, rows="step", num_shards=3)
    assert_equal(tuple(each["camera"] for each in hfx.episodes.open(out)), expected)


def test_a_damaged_gzipped_frame_is_refused(tmp_path, out):
    with h5py.File(source := tmp_path / "episode_0.h5", "w") as file:
        frames = RNG.integers(0, 9, (2, 99, 99), np.uint8)
        camera = file.create_dataset("camera", data=frames, chunks=(1, 99, 99), compression="gzip")
        place = camera.id.get_chunk_info(1).byte_offset + 500
    data = bytearray(source.read_bytes())
    data[place] ^= 1
    source.write_bytes(data)
    with pytest.raises(hfx.HfxError, match="damaged"):
        hfx.convert(source, out)


@pytest.mark.skipif(not IS_ZARR3, reason="this release of zarr has no shards")
@pytest.mark.parametrize("is_zipped", [False, True])
def test_a_sharded_zarr_array_is_read_about_once(tmp_path, out, is_zipped):
    values = RNG.random((1500, 250), np.float32)
    values[1000:] = 0  # No file is written for such a shard.
    root = zarr.open_group(source := tmp_path / "in.zarr", mode="w")
    root.create_array("x", data=values, chunks=(20, 250), shards=(1000, 250))
    root.create_array("dones", data=np.arange(1500) == 1499)
    sizes = []

    def counted(method):
        def read(*arguments):
            sizes.append(len((data := method(*arguments)) or b""))
            return data

        return read

    reads = {name: counted(getattr(LocalStore, name)) for name in ("read", "read_range")}
    with mock.patch.multiple(LocalStore, **reads), bytes_read() as streamed:
        hfx.convert(zipped(source) if is_zipped else source, out)
    assert values[:1000].nbytes / 2 < sum(sizes + streamed) < 3 * values.nbytes
    assert_equal(hfx.episodes.open(out)[0]["x"], values)


@pytest.mark.skipif(not IS_ZARR3, reason="this release of zarr has no shards")
def test_a_cut_zarr_shard_is_refused(tmp_path, out):
    root = zarr.open_group(source := tmp_path / "in.zarr", mode="w")
    root.create_array("x", data=RNG.random(100), chunks=(10,), shards=(100,))
    shard = source / "x/c/0"
    shard.write_bytes(shard.read_bytes()[:-9])
    with pytest.raises(hfx.HfxError, match="cut short"):
        hfx.convert(source, out)


def test_a_tensor_whose_shape_is_damaged_is_refused(place, out):
    data = safetensors.numpy.save({"a": np.zeros((4, 3)), "b": np.ones((4, 5))})
    place.write({"x.safetensors": data.replace(b"[4,3]", b"[4,2]")})
    with pytest.raises(hfx.HfxError, match="damaged"):
        hfx.convert(f"{place.url}/x.safetensors", out)

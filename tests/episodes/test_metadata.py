"""What the user left out is written nowhere, and metadata follows only its own rows."""

import h5py
import numpy as np
import pyarrow.parquet as pq
import pytest

import hfx
from hfx import episodes
from tests.support.arrays import assert_equal, write_hdf5

SECRET = "TOPSECRET"


def holds(folder, word):
    def content(path):
        is_shard = path.suffix == ".parquet"
        return repr(pq.read_table(path).to_pylist()).encode() if is_shard else path.read_bytes()

    return any(word.encode() in content(path) for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize("option", ["arrays", "columns"])
@pytest.mark.parametrize("group", ["", "data/demo_0/"])
def test_what_is_left_out_is_written_nowhere(tmp_path, out, option, group):
    hidden = np.array([SECRET.encode()] * 4)
    arrays = {f"{group}x": np.arange(4), f"{group}patient/name": hidden, "metadata/by": hidden[0]}
    with h5py.File(source := write_hdf5(tmp_path / "a.h5", arrays), "a") as file:
        for path in ("patient", "patient/name"):
            file[group + path].attrs["note"] = SECRET
    hfx.convert(source, out, **{option: ["x"]})
    assert not holds(out, SECRET)
    hfx.convert(source, whole := tmp_path / "whole")
    assert holds(whole, SECRET)
    hfx.convert(whole, out := tmp_path / "again", columns=["x"])
    assert not holds(out, SECRET)


def test_chosen_arrays_that_are_no_rows_stay_as_metadata(tmp_path, out):
    arrays = {"demo_0/x": np.ones(3), "demo_0/y": np.ones(3), "mask/train": [0], "mask/test": [1]}
    with h5py.File(source := write_hdf5(tmp_path / "a.h5", arrays), "a") as file:
        file.attrs["robot"], file["demo_0/x"].attrs["unit"] = "arm", "m"
    hfx.convert(source, out, arrays=["x", "d*", "mask/train"])
    (kept,) = episodes.metadata(out)
    assert_equal(kept["arrays"], {"mask/train": np.array([0])})
    assert kept["attributes"] == {"": {"robot": "arm"}, "demo_0/x": {"unit": "m"}}
    flat = write_hdf5(tmp_path / "b.h5", {"x": [1, 2], "meta/label": [3, 4], "meta/mean": [5]})
    hfx.convert(flat, out := tmp_path / "flat", arrays=["x", "meta"])
    assert hfx.load_from_disk(out, split="train")[:] == {"meta/label": [3, 4], "x": [1, 2]}
    assert_equal(episodes.metadata(out)[0]["arrays"], {"meta/mean": np.array([5])})


@pytest.fixture
def recorded(tmp_path):
    """Four episodes of three steps by four operators, converted in two calls."""
    for number, operator in enumerate(["Ada", "Bertha", "Cecil", "Dorothy"]):
        arrays = {"action": np.ones((3, 2)), "badge": np.bytes_(operator)}
        with h5py.File(write_hdf5(tmp_path / f"episode_{number}.h5", arrays), "a") as file:
            file.attrs["operator"] = file["action"].attrs["by"] = operator
        if number % 2:
            hfx.convert(sorted(tmp_path.glob("*.h5")), tmp_path / "all", append=True, split="train")
    return hfx.load_from_disk(tmp_path / "all", split="train")


def operators(out):
    found = episodes.metadata(out)
    names = [each["attributes"][""]["operator"] for each in found]
    assert [each["arrays"]["badge"].item().decode() for each in found] == names
    return names


def test_metadata_follows_only_the_sources_that_still_have_rows(tmp_path, recorded, out):
    hfx.save(recorded.filter(lambda id: id in (0, 3), input_columns="id"), out)
    assert operators(out) == ["Ada", "Dorothy"]
    assert not holds(out, "Bertha")
    assert not holds(out, "Cecil")
    hfx.save(hfx.load_from_disk(out).select([3, 4]), last := tmp_path / "last")
    assert operators(last) == ["Dorothy"]
    assert (episodes.metadata(last)[0]["row_count"], holds(last, "Ada")) == (2, False)


@pytest.mark.filterwarnings("ignore:.*without the metadata")
def test_metadata_stays_behind_where_its_rows_cannot_be_told(tmp_path, recorded, out):
    hfx.save(recorded.select(range(11, -1, -1)), out)
    assert operators(out) == ["Ada", "Bertha", "Cecil", "Dorothy"]
    hfx.save(hfx.load_from_disk(out).select(range(3)), last := tmp_path / "last")
    assert not holds(last, "Ada")
    for number, rows in enumerate([range(3), [0, 1, 2] * 4]):
        hfx.save(recorded.select(rows).map(lambda _: {"n": 1}), mapped := tmp_path / str(number))
        assert not holds(mapped, "Bertha")


def test_the_attributes_of_a_removed_column_stay_behind(recorded, out):
    hfx.save(recorded.remove_columns("action"), out)
    assert [list(each["attributes"]) for each in episodes.metadata(out)] == [[""]] * 4


def test_flat_steps_keep_the_ends_of_their_files_or_are_refused(tmp_path, out):
    arrays = {"x": np.arange(4), "dones": [0, 1, 0, 0]}
    sources = [write_hdf5(tmp_path / name, arrays) for name in ("a.h5", "b.h5")]
    hfx.convert(sources, tmp_path / "all", split="train")
    steps = hfx.load_from_disk(tmp_path / "all", split="train")
    hfx.save(steps.select(range(2, 8)), out)
    assert episodes.open(out).lengths.tolist() == [2, 2, 2]
    hfx.save(hfx.load_from_disk(out).map(lambda row: {"y": 1}), out)
    assert episodes.open(out).lengths.tolist() == [2, 2, 2]
    hfx.save(steps.shuffle(seed=0), out)
    with pytest.raises(hfx.HfxError, match="rows were moved"):
        episodes.open(out)

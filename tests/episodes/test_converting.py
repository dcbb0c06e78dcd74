"""Arrays and episodes, compared with what their own libraries read."""

import json
import shutil
import sys
from pathlib import Path
from unittest import mock

import gymnasium as gym
import h5py
import minari
import numpy as np
import pyarrow as pa
import pytest
import safetensors.numpy
import zarr
from datasets import Array2D, Array4D, Image, Value, load_dataset
from minari.data_collector import EpisodeBuffer

import hfx
from hfx import episodes
from tests.support.arrays import IS_ZARR3, assert_equal, write_hdf5, zipped
from tests.support.checks import FIXTURES
from tests.support.reads import bytes_read

RNG = np.random.default_rng(0)


def leaves(group):
    found = {}
    group.visititems(
        lambda name, node: found.update({name: node[()]} if isinstance(node, h5py.Dataset) else {})
    )
    return found


def column(dataset, row, name):
    """One value as numpy, through `nest`, but without the nesting."""
    one = dataset.select_columns([name]).rename_column(name, "only/value")
    return episodes.nest(one.with_format("arrow")[row], one.features)["only"]["value"]


def converted(source, out, **options):
    hfx.convert(source, out, verify=True, **options)
    return load_dataset(str(out), split="train")


@pytest.mark.parametrize("name", ["cartpole-v0", "nested-v0", "pixels-v0"])
def test_minari_hdf5_equals_what_h5py_reads(out, name):
    data = FIXTURES / "minari" / name / "data"
    dataset = converted(data.parent, out, num_shards=3)
    assert dataset["id"] == list(range(12))
    with h5py.File(data / "main_data.hdf5") as file:
        for row in range(12):
            group = file[f"episode_{row}"]
            assert {*leaves(group), *group.attrs} <= set(dataset.column_names)
            for key, array in leaves(group).items():
                if (name, key) == ("pixels-v0", "observations"):
                    frames = dataset.data[key][row].as_py()
                    assert [frame["bytes"] for frame in frames] == [
                        each.tobytes() for each in array
                    ]
                else:
                    assert_equal(column(dataset, row, key), array)
            for key, attribute in group.attrs.items():
                assert dataset.data[key][row].as_py() == attribute.item()
    assert episodes.metadata(out)[0]["minari"] == json.loads((data / "metadata.json").read_bytes())
    if name == "pixels-v0":
        assert dataset.features["observations"].feature == Image()


def assert_equals_minari(folder, out):
    dataset, theirs = converted(folder, out), minari.MinariDataset(folder / "data")
    assert len(dataset) == theirs.total_episodes
    for episode, attributes in zip(
        theirs.iterate_episodes(),
        theirs.storage.get_episode_metadata(range(len(dataset))),
        strict=True,
    ):
        arrow = dataset.with_format("arrow")[int(episode.id)]
        for ours in (
            episodes.nest(dataset[int(episode.id)], dataset.features),
            episodes.nest(arrow, dataset.features),
            episodes.read(out, episode.id),
        ):
            for field in ("observations", "actions", "rewards", "terminations", "truncations"):
                assert_equal(ours[field], getattr(episode, field))
            assert {name: ours[name] for name in attributes} == attributes
    return dataset


def test_minari_arrow_storage(tmp_path, out):
    folder = shutil.copytree(FIXTURES / "minari/rich_arrow-v0", tmp_path / "rich")
    described = folder / "data/metadata.json"  # Minari refuses what a later release has written.
    described.write_text(described.read_text().replace("0.5.4", minari.__version__))
    dataset = assert_equals_minari(folder, out)
    infos = pa.ipc.open_file(folder / "data/10/part-0.arrow").read_all()["infos"].to_pylist()
    assert dataset[10]["infos/sim/qpos"] == [info["sim"]["qpos"] for info in infos]


OBSERVATIONS = gym.spaces.Dict(
    camera=gym.spaces.Box(0, 255, (32, 32, 3), np.uint8),
    word=gym.spaces.Text(5),
    pair=gym.spaces.Tuple(
        [gym.spaces.Box(-1, 1, (2, 3), np.float32), gym.spaces.MultiDiscrete([3, 4])]
    ),
    seed=0,
)
ACTIONS = gym.spaces.Tuple([gym.spaces.Discrete(3), gym.spaces.Box(0, 1, (2,), np.float64)], seed=0)


def sampled(space, count):
    if isinstance(space, gym.spaces.Dict):
        return {name: sampled(inner, count) for name, inner in space.items()}
    if isinstance(space, gym.spaces.Tuple):
        return tuple(sampled(inner, count) for inner in space)
    values = [space.sample() for _ in range(count)]
    return values if isinstance(space, gym.spaces.Text) else np.array(values)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("storage", ["hdf5", "arrow", "parquet"])
def test_a_fresh_minari_dataset_equals_its_own_episodes(tmp_path, out, monkeypatch, storage):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    buffers = [
        EpisodeBuffer(
            seed=2**63 * (steps % 2) + steps,
            observations=sampled(OBSERVATIONS, steps + 1),
            actions=sampled(ACTIONS, steps),
            rewards=[0.5] * steps,
            terminations=[False] * (steps - 1) + [True],
            truncations=[False] * steps,
            infos={"height": RNG.random((steps + 1, 2), np.float32)},
        )
        for steps in range(1, 12)
    ]
    spaces = {"observation_space": OBSERVATIONS, "action_space": ACTIONS}
    minari.create_dataset_from_buffers("toy-v0", buffers, data_format=storage, **spaces)
    dataset = assert_equals_minari(tmp_path / "toy-v0", out)
    assert_equal(episodes.read(out, 10)["infos"], buffers[10].infos)
    assert dataset.features["observations/camera"].feature == Image()


def test_steps_of_episodes_keep_the_last_observation(out):
    file = FIXTURES / "minari/cartpole-v0/data/main_data.hdf5"
    dataset = converted(file, out, rows="step", num_shards=5)
    assert len(dataset) == 311
    steps = dataset.filter(lambda row: row["id"] == 10).to_dict()
    with h5py.File(file) as theirs:
        observations = theirs["episode_10/observations"][()].tolist()
        assert steps["actions"] == theirs["episode_10/actions"][()].tolist()
    assert (steps["observations"], steps["next_observations"]) == (
        observations[:-1],
        observations[1:],
    )
    assert steps["step"] == list(range(len(observations) - 1))


def test_robomimic_keeps_masks_and_attributes(tmp_path, out):
    with h5py.File(path := tmp_path / "demo.hdf5", "w") as file:
        for number in (0, 2, 10):
            demo = file.create_group(f"data/demo_{number}")
            demo["obs/camera"] = RNG.integers(0, 255, (number + 1, 4, 4, 3), np.uint8)
            demo["actions"] = RNG.random((number + 1, 7)).astype(">f4")
            demo.attrs.update(
                num_samples=np.int32(number + 1), model_file="<xml/>", goal=np.float32([1, number])
            )
        file["data/demo_2/extra"] = np.ones((3, 2))
        file["data/demo_2/actions"].attrs["unit"] = "m/s"
        file["data"].attrs.update(total=np.int64(15), env_args='{"a": 1}', scale=np.float32([0.1]))
        file["mask/train"] = np.array([b"demo_0", b"demo_10"])
    dataset = converted(path, out)
    assert (dataset["id"], dataset.features["num_samples"]) == ([0, 2, 10], Value("int32"))
    assert dataset.features["obs/camera"] == Array4D((None, 4, 4, 3), "uint8")
    (kept,) = episodes.metadata(out)
    with h5py.File(path) as file:
        ours, demo = episodes.read(out, 10), file["data/demo_10"]
        assert_equal(ours["obs"], {"camera": demo["obs/camera"][()]})
        assert_equal(ours["actions"], demo["actions"][()].astype("float32"))
        assert_equal({name: ours[name] for name in demo.attrs}, dict(demo.attrs))
        assert_equal(
            kept["attributes"],
            {"data": dict(file["data"].attrs), "data/demo_2/actions": {"unit": "m/s"}},
        )
        assert_equal(kept["arrays"], {"mask/train": file["mask/train"][()]})
    assert [row["extra"] for row in dataset] == [None, [[1.0, 1.0]] * 3, None]


def d4rl():
    arrays = {
        "observations": RNG.random((10, 3), np.float32),
        "rewards": RNG.random(10).astype("float16"),
    }
    arrays |= {"terminals": np.arange(10) == 2, "timeouts": np.arange(10) == 6}
    return arrays | {"infos/qpos": RNG.integers(0, 2**63, (10, 2, 2), np.uint64)}


def write_zarr(path, arrays, version=2):
    root = zarr.open_group(str(path), mode="w", **({"zarr_format": version} if IS_ZARR3 else {}))
    for name, array in arrays.items():
        create = root.create_array if IS_ZARR3 else root.create_dataset
        create(
            name, shape=array.shape, dtype=array.dtype, chunks=tuple(min(3, n) for n in array.shape)
        )[...] = array
    root.attrs["about"] = {"fps": 10}
    return path


WRITERS = {
    "a.h5": write_hdf5,
    "a.zarr": write_zarr,
    "v3.zarr": lambda path, arrays: write_zarr(path, arrays, 3),
    "zipped.zarr": lambda path, arrays: zipped(write_zarr(path, arrays, 3 if IS_ZARR3 else 2)),
    "a.safetensors": lambda path, arrays: (
        safetensors.numpy.save_file(arrays, path, {"by": "me"}) or path
    ),
    "a.npz": lambda path, arrays: np.savez(path, **arrays) or path,
    "columns.npz": lambda path, arrays: (
        np.savez_compressed(path, **{name: array.copy("F") for name, array in arrays.items()})
        or path
    ),
}


@pytest.fixture(params=WRITERS)
def write(request, tmp_path):
    if request.param == "v3.zarr" and not IS_ZARR3:
        pytest.skip("this release of zarr has no version 3")
    (tmp_path / "in").mkdir()
    return lambda arrays: WRITERS[request.param](tmp_path / "in" / request.param, arrays)


def test_flat_arrays_give_steps_or_episodes(write, out):
    arrays, weights = (
        d4rl(),
        {"metadata/policy/weight": RNG.random((4, 3)), "metadata/iteration": np.array(7)},
    )
    source = write(arrays | weights)
    dataset = converted(source, out, num_shards=3)
    assert set(dataset.column_names) == set(arrays)
    assert dataset.features["infos/qpos"] == Array2D((2, 2), "uint64")
    for name, array in arrays.items():
        assert_equal(np.stack([column(dataset, row, name) for row in range(10)]), array)
    assert_equal(episodes.metadata(out)[0]["arrays"], weights)
    dataset = converted(source, out, rows="episode")
    assert [len(row) for row in dataset["rewards"]] == [3, 4, 3]
    assert_equal(episodes.read(out, 1)["observations"], arrays["observations"][3:7])


@pytest.mark.slow
def test_a_replay_buffer_from_a_remote(write, out, s3):
    arrays = {
        "data/action": RNG.random((9, 2), np.float32),
        "data/img": RNG.integers(0, 255, (9, 4, 4, 3), np.uint8),
    }
    source = write(arrays | {"meta/episode_ends": np.array([4, 5, 9])})
    name = str(source).rpartition("/")[2]
    s3.upload(str(source).rpartition("/")[0])
    dataset = converted(f"{s3.url}/{name}", out)
    assert set(dataset.column_names) == {"id", "action", "img"}
    for number, steps in enumerate([slice(0, 4), slice(4, 5), slice(5, 9)]):
        expected = {
            "id": number,
            "action": arrays["data/action"][steps],
            "img": arrays["data/img"][steps],
        }
        assert_equal(episodes.read(out, number), expected)
    (kept,) = episodes.metadata(out)
    assert kept["attributes"] == {
        "zarr": {"": {"about": {"fps": 10}}},
        "safe": {"": {"by": "me"}},
    }.get(name.partition(".")[2][:4], {})
    # The remote file was not hashed, so nothing shows that the local one is the same.
    assert converted(source, out, rows="step", overwrite=True)["id"] == [0, 0, 0, 0, 1, 2, 2, 2, 2]


def test_an_ambiguous_layout_lists_its_arrays_and_names_the_option(write, out):
    source = write({"x": np.zeros((5, 2)), "y": np.zeros(5), "mean": np.ones(2)})
    with pytest.raises(hfx.HfxError, match=r"--arrays.*x \(5, 2\) float64"):
        hfx.convert(source, out)
    assert len(converted(source, out, arrays=["x", "y"])) == 5
    assert_equal(episodes.metadata(out)[0]["arrays"], {})
    with pytest.raises(hfx.HfxError, match="does not say where its episodes end"):
        hfx.convert(source, out, arrays="[xy]", rows="episode")


def test_text_ragged_and_unusual_arrays(tmp_path, out):
    with h5py.File(path := tmp_path / "a.hdf5", "w") as file:
        file["text"], file["bytes"] = ["é", ""], np.array([b"a\0b", b""])
        file.create_dataset("ragged", (2,), h5py.vlen_dtype("int16"))[:] = [
            np.int16([1, 2]),
            np.int16([3]),
        ]
        file["deep"], file["hollow"] = np.ones((2, 1, 1, 1, 1, 1, 1), "int8"), np.zeros((2, 0))
        file["metadata/algorithm"] = "SAC"
    assert converted(path, out)[0] == {
        "text": "é",
        "bytes": b"a\0b",
        "ragged": [1, 2],
        "deep": [[[[[[1]]]]]],
        "hollow": [],
    }
    assert episodes.metadata(out)[0]["arrays"]["metadata/algorithm"] == "SAC"


def test_dtypes_that_differ_between_episodes(tmp_path, out):
    source = write_hdf5(tmp_path / "a.h5", {"episode_0/r": [1], "episode_1/r": [0.5]})
    with pytest.warns(UserWarning, match="'r' has several dtypes"):
        assert converted(source, out)["r"] == [[1.0], [0.5]]
    write_hdf5(source, {"episode_0/r": [2**53 + 1], "episode_1/r": [0.5]})
    with pytest.raises(hfx.HfxError, match="float64 cannot hold"):
        hfx.convert(source, out)


class Bomb:
    def __reduce__(self):
        return pytest.fail, ("an array was unpickled",)


def _bfloat16(path):
    header = json.dumps({"x": {"dtype": "BF16", "shape": [1], "data_offsets": [0, 2]}}).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header + b"\0\0")


@pytest.mark.parametrize(
    ("name", "make", "cause"),
    [
        (
            "a.h5",
            lambda path: write_hdf5(path, {"x": np.zeros(2, "complex64")}),
            "'x' has the dtype complex64",
        ),
        ("a.h5", lambda path: write_hdf5(path, {"x": np.zeros(2, "i4,f4")}), "'x' has the dtype"),
        ("a.npz", lambda path: np.savez(path, x=np.array([Bomb()])), "'x' has the dtype pickled"),
        ("a.safetensors", _bfloat16, "'x' has the dtype bfloat16"),
        (
            "a.h5",
            lambda path: path.write_bytes(b"version https://git-lfs.github.com/"),
            "LFS pointer",
        ),
        (
            "a.h5",
            lambda path: write_hdf5(path, {"data/x": [1], "meta/episode_ends": [2]}),
            "episode_ends",
        ),
        ("a.h5", lambda path: write_hdf5(path, {"x": h5py.SoftLink("/gone")}), "cannot be read"),
    ],
)
def test_what_cannot_be_held_is_refused_by_name(tmp_path, out, name, make, cause):
    make(tmp_path / name)
    with pytest.raises(hfx.HfxError, match=cause):
        hfx.convert(tmp_path / name, out)
    assert not out.exists()


def test_a_cut_file_is_refused(write, out):

    source = Path(write(d4rl()))
    file = (
        source
        if source.is_file()
        else max((source / "observations").rglob("[0-9]*"), key=lambda p: p.is_file())
    )
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(hfx.HfxError, match="cut short"):
        hfx.convert(source, out)
    assert not out.exists()


@pytest.mark.parametrize(
    ("name", "module"), [("a.h5", "h5py"), ("a.zarr", "zarr"), ("a.safetensors", "safetensors")]
)
def test_a_missing_extra_gives_the_install_command(tmp_path, out, name, module):
    source = WRITERS[name](tmp_path / name, d4rl())
    with (
        mock.patch.dict(sys.modules, {module: None}),
        pytest.raises(hfx.HfxError, match=f"pip install {module}"),
    ):
        hfx.convert(source, out)


def test_one_episode_is_read_from_a_small_part_of_the_export(tmp_path, out):
    frames = {
        f"episode_{n}/frames": RNG.integers(0, 255, (40, 32, 256), np.uint8) for n in range(150)
    }
    export = hfx.convert(write_hdf5(tmp_path / "a.h5", frames), out)
    with bytes_read() as counts:
        assert_equal(episodes.read(out, 77)["frames"], frames["episode_77/frames"])
    assert 0 < sum(counts) < 0.05 * export.bytes
    stock = load_dataset(str(out), split="train", streaming=True, filters=[("id", "==", 77)])
    assert [row["id"] for row in stock.select_columns("id")] == [77]


def test_a_file_for_each_episode_keeps_the_episodes_apart(tmp_path, out):
    (source := tmp_path / "in").mkdir()
    arrays = {number: RNG.random((steps, 14)) for number, steps in ((2, 2), (10, 3))}
    for number, action in arrays.items():
        write_hdf5(source / f"episode_{number}.hdf5", {"action": action})
    steps = converted(source, out)
    assert (list(steps["id"]), list(steps["step"])) == ([2, 2, 10, 10, 10], [0, 1, 0, 1, 2])
    assert [each["row_count"] for each in episodes.metadata(out)] == [2, 3]
    assert len(converted(source, out, rows="episode")) == 2
    assert_equal(episodes.read(out, 10)["action"], arrays[10])

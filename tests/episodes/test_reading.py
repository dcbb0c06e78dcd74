"""`hfx.episodes.open`: every episode and random windows equal the source, in both kinds of row."""

import io
import json
import multiprocessing
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import h5py
import minari
import numpy as np
import PIL.Image
import pytest
from datasets import Dataset, interleave_datasets, load_dataset

import hfx
from hfx import episodes
from hfx.format.manifest import checksum
from hfx.reader.shard import Shard
from tests.support.arrays import assert_equal, write_hdf5
from tests.support.checks import FIXTURES, shards

RNG = np.random.default_rng(0)
both_kinds = pytest.mark.parametrize("rows", ["episode", "step"])


def sliced(node, steps, length, whole=(), path=""):
    """What a window should be, by Python's own slicing."""
    if isinstance(node, dict):
        return {k: sliced(v, steps, length, whole, f"{path}{k}/") for k, v in node.items()}
    if isinstance(node, tuple):
        return tuple(sliced(each, steps, length) for each in node)
    if path[:-1] in whole or not (isinstance(node, list) or np.ndim(node)):
        return node
    own = range(length)[steps]
    return node[own.start : own.start + len(own) + len(node) - length]


def assert_episodes(out, expected, lengths, whole=(), **options):
    opened = episodes.open(out, **options)
    assert (len(opened), opened.lengths.tolist()) == (len(expected), lengths)
    random = np.random.default_rng(1)
    for i, (episode, length) in enumerate(zip(expected, lengths, strict=True)):
        assert_equal(opened[i], episode)
        bounds = random.integers(-length - 1, length + 2, (2, 2)).tolist()
        for start, stop in [*bounds, (length, None) if i % 2 else (None, 2)]:
            window = sliced(episode, slice(start, stop), length, whole)
            assert_equal(opened.window(i, start, stop), window)
    return opened


def pixels(*shape):
    return RNG.integers(0, 256, shape, np.uint8)


def jpeg(frame):
    PIL.Image.fromarray(frame).save(buffer := io.BytesIO(), "JPEG")
    return buffer.getvalue()


def decoded(frames):
    return np.stack([np.asarray(PIL.Image.open(io.BytesIO(frame))) for frame in frames])


def flat(node, path=""):
    if not isinstance(node, dict):
        return {path[:-1]: node}
    return {k: v for name, each in node.items() for k, v in flat(each, f"{path}{name}/").items()}


def without_records(out):
    """As the oldest exports are: without the lengths, and the roles of the columns."""
    (manifest,), (described,) = out.glob(".hfx/*.json"), out.rglob("metadata.json")
    described.write_text(json.dumps({"sources": json.loads(described.read_text())["sources"]}))
    content = json.loads(manifest.read_text()) | {"format": 1}
    del content["digest"], content["splits"][0]["details"]
    for shard in content["splits"][0]["shards"]:
        shard["sources"] = []
    data = described.read_bytes()
    content["splits"][0]["attachments"][0] |= {
        "bytes": len(data),
        "xxh3": checksum(io.BytesIO(data)),
    }
    manifest.write_text(json.dumps(content))


def from_minari(folder):
    theirs = minari.MinariDataset(folder / "data")
    fields = ("observations", "actions", "rewards", "terminations", "truncations")
    return [{name: getattr(each, name) for name in fields} for each in theirs.iterate_episodes()]


@both_kinds
@pytest.mark.parametrize("name", ["cartpole-v0", "nested-v0", "pixels-v0", "rich_arrow-v0"])
def test_the_minari_fixtures(tmp_path, out, name, rows):
    folder = shutil.copytree(FIXTURES / "minari" / name, tmp_path / name)
    described = folder / "data/metadata.json"  # Minari refuses what a later release has written.
    described.write_text(described.read_text().replace("0.5.4", minari.__version__))
    hfx.convert(folder, out, rows=rows, num_shards=3)
    expected = from_minari(folder)
    lengths = [len(each["rewards"]) for each in expected]
    assert_episodes(out, expected, lengths, columns=list(expected[0]))
    if rows == "step":  # With the attributes and infos too.
        hfx.convert(folder, tmp_path / "other")
        assert_equal(episodes.read(out, 7), episodes.read(tmp_path / "other", 7))


def robomimic(path, lengths=(3, 1, 9, 2)):
    """With `states` empty, as in demos of real robots. Gives what each episode should be."""
    expected = []
    with h5py.File(path, "w") as file:
        file["mask/train"] = np.array([b"demo_0"])
        for number, steps in enumerate(lengths):
            arrays = {
                "actions": RNG.random((steps, 7), np.float32),
                "next_obs": {"joints": RNG.random((steps, 2))},
                "obs": {"camera": pixels(steps, 40, 40, 3), "joints": RNG.random((steps, 2))},
                "rewards": RNG.random(steps),
                "states": np.zeros(0),
            }
            attributes = {"goal": np.float32([number, 1]), "model_file": "<xml/>"}
            for name, array in flat(arrays).items():
                file[f"data/demo_{number}/{name}"] = array
            file[f"data/demo_{number}"].attrs.update(attributes)
            expected.append({"id": np.int64(number), **attributes, **arrays})
    return expected


@both_kinds
@pytest.mark.parametrize("codec", ["zstd", "snappy"])
def test_robomimic_with_empty_states(tmp_path, out, rows, codec):
    expected = robomimic(tmp_path / "a.hdf5")
    hfx.convert(tmp_path / "a.hdf5", out, rows=rows, compression=codec, num_shards=2, verify=True)
    opened = assert_episodes(out, expected, [3, 1, 9, 2], whole=["goal", "states"])
    assert all(each.flags.writeable for each in flat(opened[-1]).values() if np.ndim(each))
    assert [each["id"] for each in opened] == [0, 1, 2, 3]
    with pytest.raises(IndexError):
        opened[4]
    assert len(load_dataset(str(out), split="train")[1]["states"]) == 0


@both_kinds
def test_an_array_that_is_empty_in_some_episodes_is_absent_there(tmp_path, out, rows):
    arrays = {"demo_0/actions": np.ones(2), "demo_0/states": np.zeros(0)}
    arrays |= {"demo_1/actions": np.ones(3), "demo_1/states": np.ones((3, 2))}
    hfx.convert(write_hdf5(tmp_path / "a.h5", arrays), out, rows=rows)
    expected = [{"actions": np.ones(2)}, {"actions": np.ones(3), "states": np.ones((3, 2))}]
    assert_episodes(out, expected, [2, 3], columns=["actions", "states"])


def test_arrays_whose_first_axis_is_not_time_stay_whole(tmp_path, out):
    expected = [{"intrinsics": np.eye(3), "obs": RNG.random((steps, 2))} for steps in (2, 3, 4, 8)]
    for episode in expected:
        episode["rewards"] = np.zeros(len(episode["obs"]))
    source = write_hdf5(tmp_path / "a.h5", flat({f"demo_{n}": e for n, e in enumerate(expected)}))
    hfx.convert(source, out)
    assert_episodes(out, expected, [2, 3, 4, 8], ["intrinsics"], columns=list(expected[0]))
    with pytest.raises(hfx.HfxError, match="intrinsics has 3 rows in an episode of"):
        hfx.convert(source, out, rows="step")


def cut_at(arrays, ends, first_id=0):
    spans = map(slice, [0, *ends], ends)
    return [
        {"id": np.int64(number), **{name: array[span] for name, array in arrays.items()}}
        for number, span in enumerate(spans, first_id)
    ]


def d4rl():
    flags = {"terminals": np.arange(10) == 2, "timeouts": np.float32(np.arange(10) == 6)}
    return {"observations": pixels(10, 40, 40), "next_observations": pixels(10, 40, 40), **flags}


@both_kinds
def test_flat_arrays_end_at_their_flags_and_with_their_file(tmp_path, out, rows):
    files = {tmp_path / name: d4rl() for name in ("a.hdf5", "b.hdf5")}
    hfx.convert([write_hdf5(*each) for each in files.items()], out, rows=rows, split="train")
    first, second = files.values()
    expected = cut_at(first, [3, 7, 10]) + cut_at(second, [3, 7, 10], first_id=3)
    assert_episodes(out, expected, [3, 4, 3] * 2)
    assert_equal(episodes.read(out, 4), expected[4])


@both_kinds
def test_a_replay_buffer(tmp_path, out, rows):
    arrays = {"action": RNG.random((9, 2)), "img": pixels(9, 48, 48, 3)}
    source = write_hdf5(tmp_path / "a.h5", flat({"data": arrays, "meta/episode_ends": [4, 5, 9]}))
    hfx.convert(source, out, rows=rows)
    assert_episodes(out, cut_at(arrays, [4, 5, 9]), [4, 1, 4])


@pytest.mark.parametrize("terminals", [[0, 0, 0, 0, 0], [0, 0, 0, 0, 1], [1, 0, 1, 0, 0]])
def test_flat_arrays_without_timeouts_are_not_joined(tmp_path, out, terminals):
    source = write_hdf5(tmp_path / "a.h5", {"x": np.arange(5), "terminals": terminals})
    with pytest.raises(hfx.HfxError, match="terminals but no timeouts"):
        hfx.convert(source, out, rows="episode")
    assert not out.exists()
    assert hfx.convert(source, out).rows == 5
    with pytest.raises(hfx.HfxError, match="terminals but no timeouts"):
        episodes.open(out)


@both_kinds
def test_episodes_that_all_end_by_themselves_need_no_timeouts(tmp_path, out, rows):
    source = write_hdf5(tmp_path / "a.h5", {"x": np.arange(5), "terminals": [0, 1, 0, 0, 1]})
    hfx.convert(source, out, rows=rows)
    assert episodes.open(out).lengths.tolist() == [2, 3]


@pytest.mark.parametrize("option", ["arrays", "columns"])
@pytest.mark.parametrize("kept", [["observations"], ["observations", "timeouts"]])
def test_steps_without_a_flag_of_their_source_are_not_joined(tmp_path, out, option, kept):
    hfx.convert(write_hdf5(tmp_path / "a.h5", d4rl()), out, **{option: kept})
    with pytest.raises(hfx.HfxError, match=r"does not say where its episodes end.*terminals"):
        episodes.open(out)


@pytest.mark.parametrize("prefix", ["processed_", "pick-cube-", "2024_05_"])
def test_episode_files_with_a_prefix(tmp_path, out, prefix):
    for number in (2, 10):
        arrays = {"action": np.ones((number, 2)), "dones": np.arange(number) > 0}
        write_hdf5(tmp_path / f"{prefix}episode_{number}.hdf5", arrays)
    hfx.convert(tmp_path / f"{prefix}*.hdf5", out)
    assert [(each["id"], len(each["action"])) for each in episodes.open(out)] == [(2, 2), (10, 10)]


def test_a_buffer_that_is_named_after_an_episode_keeps_its_own_ends(tmp_path, out):
    hfx.convert(write_hdf5(tmp_path / "hopper_episode_1000.hdf5", d4rl()), out)
    assert episodes.open(out).lengths.tolist() == [3, 4, 3]


def test_the_default_config_is_chosen(tmp_path, out):
    for config, lengths in (("de", [4]), ("default", [2, 3])):
        robomimic(tmp_path / f"{config}.h5", lengths)
        hfx.convert(tmp_path / f"{config}.h5", out, config_name=config)
    assert episodes.open(out).lengths.tolist() == [2, 3]
    assert episodes.open(out, "de").lengths.tolist() == [4]


@both_kinds
def test_aloha_across_pages_and_row_groups(tmp_path, out, rows):
    (source := tmp_path / "in").mkdir()
    expected = []
    for number, steps in ((2, 40), (10, 21)):
        video = np.repeat(pixels(1, 160, 160, 3), steps, axis=0)
        video[np.arange(steps), np.arange(steps)] = 7
        arrays = {"action": RNG.random((steps, 14)), "observations": {"images": {"top": video}}}
        write_hdf5(source / f"episode_{number}.hdf5", flat(arrays))
        expected.append({"id": np.int64(number), **arrays})
    with mock.patch("hfx.episodes.formats.ROW_GROUP_BYTES", 4 << 20):
        export = hfx.convert(source, out, rows=rows)
    assert export.bytes < 61 * video[0].nbytes / 6
    assert_episodes(out, expected, [40, 21])
    assert_equal(episodes.read(out, 10), expected[1])


@both_kinds
def test_compressed_aloha_keeps_the_bytes_of_its_frames(tmp_path, out, rows):
    """The rows of `compress_len` are not in the order of the cameras' names."""
    (source := tmp_path / "in").mkdir()
    expected, frames = [], []
    for number, steps in enumerate((2, 5)):
        cameras = {name: list(map(jpeg, pixels(steps, 16, 16, 3))) for name in ("wrist", "high")}
        sizes = np.float32([list(map(len, each)) for each in cameras.values()])
        arrays = {"action": RNG.random((steps, 14)), "compress_len": sizes}
        for name, each in cameras.items():
            padded = [list(frame.ljust(int(sizes.max()), b"\0")) for frame in each]
            arrays[f"images/{name}"] = np.uint8(padded)
        write_hdf5(source / f"episode_{number}.hdf5", arrays)
        images = {name: decoded(each) for name, each in cameras.items()}
        expected.append({"id": np.int64(number), "action": arrays["action"], "images": images})
        frames += cameras["high"]
    hfx.convert(source, out, rows=rows, verify=True)
    assert_episodes(out, expected, [2, 5])
    stock = load_dataset(str(out), split="train")
    cells = stock.data["images/high"].to_pylist()
    if rows == "episode":
        cells = [frame for cell in cells for frame in cell]
    else:
        assert isinstance(stock[0]["images/high"], PIL.Image.Image)
    assert [cell["bytes"] for cell in cells] == frames
    assert_equal(episodes.metadata(out)[1]["arrays"], {"compress_len": sizes})


@both_kinds
def test_a_folder_for_each_episode(tmp_path, out, rows):
    expected = []
    for number, (folder, steps) in enumerate({"1008_183720": 4, "1008_190001": 3}.items()):
        (data := tmp_path / "in" / folder / "data").mkdir(parents=True)
        frames = list(map(jpeg, pixels(steps, 16, 16, 3)))
        arrays = {"language_raw": ["pick"], "puppet": {"joints": RNG.random((steps, 7))}}
        with h5py.File(write_hdf5(data / "trajectory.hdf5", flat(arrays)), "a") as file:
            top = file.create_dataset("top", (steps,), h5py.vlen_dtype(np.uint8))
            for step, frame in enumerate(frames):
                top[step] = np.frombuffer(frame, np.uint8)
        expected.append(
            {"id": np.int64(number), "folder": folder, **arrays, "top": decoded(frames)}
        )
    hfx.convert(tmp_path / "in", out, rows=rows)
    assert_episodes(out, expected, [4, 3], whole=["language_raw"])


@both_kinds
def test_episodes_with_one_id_warn_and_stay_apart(tmp_path, out, rows):
    sources = [tmp_path / "a.hdf5", tmp_path / "b.hdf5"]
    expected = robomimic(sources[0], [3]) + robomimic(sources[1], [4, 5])
    with pytest.warns(UserWarning, match="have the same id: 0. "):
        hfx.convert(sources, out, rows=rows)
    assert_episodes(out, expected, [3, 4, 5], whole=["goal", "states"])
    with pytest.raises(hfx.HfxError, match="2 episodes with the id 0"):
        episodes.read(out, 0)
    assert_equal(episodes.read(out, 1), expected[2])
    without_records(out)
    assert episodes.open(out).lengths.tolist() == [3, 4, 5]


def test_an_export_of_the_first_release():
    out = FIXTURES / "format-1/episodes"
    stock = load_dataset(str(out), split="train")
    expected = [episodes.nest(row, stock.features) for row in stock]
    assert_episodes(out, expected, [len(each["actions"]) for each in expected])


@both_kinds
def test_what_the_first_release_did_not_record_is_worked_out(tmp_path, out, rows):
    expected = robomimic(tmp_path / "a.hdf5")
    hfx.convert(tmp_path / "a.hdf5", out, rows=rows)
    without_records(out)
    columns = [name for name in expected[0] if name != "states"]  # It refused those as steps.
    expected = [{name: each[name] for name in columns} for each in expected]
    assert_episodes(out, expected, [3, 1, 9, 2], whole=["goal"], columns=columns)
    hfx.convert(FIXTURES / "minari/cartpole-v0", out := tmp_path / "minari", rows=rows)
    expected = list(episodes.open(out))
    without_records(out)
    assert_episodes(out, expected, [len(each["actions"]) for each in expected])


@both_kinds
def test_rows_that_went_through_stock(tmp_path, out, rows):
    hfx.convert(FIXTURES / "minari/cartpole-v0", out, rows=rows)
    stock = load_dataset(str(out), split="train")
    hfx.save(stock.filter(lambda id: id % 5 == 0, input_columns="id"), kept := tmp_path / "kept")
    expected = list(episodes.open(out))[::5]
    assert_episodes(kept, expected, [len(each["actions"]) for each in expected])
    if rows == "step":
        hfx.save(stock.shuffle(0), kept)
        with pytest.raises(hfx.HfxError, match="shuffled or left out"):
            episodes.open(kept)


def test_flat_arrays_with_ids_of_their_own_can_be_appended(tmp_path, out):
    for number in (1, 2):
        hfx.convert(write_hdf5(tmp_path / f"{number}.h5", {"id": [number]}), out, append=True)
    assert episodes.read(out, 2) == {"id": 2}


def test_any_table_with_ids_is_still_read_by_id(out):
    hfx.save(Dataset.from_dict({"id": [5, 9], "step": [100, 200], "x": [[1], [2, 3]]}), out)
    assert_equal(episodes.read(out, 9), {"id": 9, "step": 200, "x": np.array([2, 3])})


@both_kinds
def test_columns_and_lengths_read_no_frames(tmp_path, out, rows):
    expected = robomimic(tmp_path / "a.hdf5", [100, 100])
    export = hfx.convert(tmp_path / "a.hdf5", out, rows=rows)
    without_records(out)
    with mock.patch.object(Shard, "read", autospec=True, side_effect=Shard.read) as read:
        opened = episodes.open(out, columns=["next_obs", "obs/joints"])
        assert opened.lengths.tolist() == [100, 100]
        wanted = {
            "next_obs": expected[1]["next_obs"],
            "obs": {"joints": expected[1]["obs"]["joints"]},
        }
        assert_equal(opened[1], wanted)
    assert sum(b - a for call in read.call_args_list for a, b in call.args[1]) < export.bytes / 15
    with pytest.raises(hfx.HfxError, match=r"no array or group 'ob'.*obs/camera"):
        episodes.open(out, columns="ob")


def fork_reader(opened, results):
    results.put(opened.window(2, 4, 6))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_every_store_from_threads_a_fork_and_a_pickle(tmp_path, place):
    expected = robomimic(tmp_path / "a.hdf5")
    hfx.convert(tmp_path / "a.hdf5", place.url, rows="step", num_shards=2)
    opened = episodes.open(place.url)
    with ThreadPoolExecutor(4) as pool:
        assert_equal(tuple(pool.map(opened.__getitem__, range(4))), tuple(expected))
    sent = pickle.dumps(opened)
    assert len(sent) < 4000
    assert_equal(pickle.loads(sent)[2], expected[2])
    if "fork" in multiprocessing.get_all_start_methods():
        context = multiprocessing.get_context("fork")
        worker = context.Process(target=fork_reader, args=(opened, results := context.Queue()))
        worker.start()
        assert_equal(results.get(timeout=60), opened.window(2, 4, 6))
        worker.join()


def test_many_episodes_pickle_small(tmp_path, out):
    hfx.convert(write_hdf5(tmp_path / "a.h5", {"x": np.zeros(8000), "dones": [0, 1] * 4000}), out)
    opened = episodes.open(out)
    assert (len(opened), opened[-1]["id"]) == (4000, 3999)
    assert len(pickle.dumps(opened)) < 2000


def test_a_replaced_or_damaged_export_gives_no_other_rows(tmp_path, out):
    robomimic(source := tmp_path / "a.hdf5")
    hfx.convert(source, out)
    opened = episodes.open(out)
    data = bytearray((shard := shards(out)[0]).read_bytes())
    data[len(data) // 2] ^= 1
    shard.write_bytes(data)
    with pytest.raises(hfx.HfxError, match="damaged"):
        opened[2]
    robomimic(source)
    hfx.convert(source, out)
    with pytest.raises(hfx.HfxError, match="replaced"):
        opened[0]


@pytest.mark.parametrize("form", [None, "arrow", "numpy", "pandas", "polars"])
def test_nest_takes_one_row_in_any_format(tmp_path, out, form):
    arrays = {f"demo_{n}/rewards": np.float32([n, 5]) for n in range(2)}
    hfx.convert(write_hdf5(tmp_path / "a.h5", arrays), out)
    stock = load_dataset(str(out), split="train").with_format(form)
    assert_equal(episodes.nest(stock[1], stock.features), {"id": 1, "rewards": np.float32([1, 5])})
    for batch in (stock[:2], stock.remove_columns("id")[:2]):
        with pytest.raises(hfx.HfxError, match="one row, not a batch"):
            episodes.nest(batch, stock.features)


@both_kinds
def test_attributes_named_like_groups_step_aside(tmp_path, out, rows):
    arrays = {"obs/x": np.ones(2), "step/y": np.ones(2), "z": np.ones(2)}
    with h5py.File(write_hdf5(tmp_path / "a.h5", flat({"demo_0": arrays})), "a") as file:
        file["demo_0"].attrs.update({"obs": "low_dim", "z/unit": "m"})
    hfx.convert(tmp_path / "a.h5", out, rows=rows)
    assert_equal(
        flat(episodes.read(out, 0)),
        {"id": 0, "attrs/obs": "low_dim", "attrs/z/unit": "m", **arrays},
    )
    earlier = Dataset.from_dict({"obs": ["low_dim"], "obs/x": [[1]]})  # As the first release wrote.
    expected = {"attrs": {"obs": "low_dim"}, "obs": {"x": np.array([1])}}
    assert_equal(episodes.nest(earlier[0], earlier.features), expected)


def test_a_row_past_the_limit_is_refused_before_it_is_read(tmp_path, out):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("demo_0/x", (2001, 1000, 1000), np.uint8, chunks=(1, 1000, 1000))
    with pytest.raises(hfx.HfxError, match=r"demo_0 takes 2\.0 GB.*Use --rows step"):
        hfx.convert(tmp_path / "a.h5", out)
    assert not out.exists()


@both_kinds
def test_metadata_follows_the_rows_through_a_filter(tmp_path, out, rows):
    expected = robomimic(tmp_path / "a.hdf5")
    hfx.convert(tmp_path / "a.hdf5", out, rows=rows)
    data = hfx.load_from_disk(out, split="train")
    hfx.save(data.filter(lambda id: id % 2 == 0, input_columns="id"), kept := tmp_path / "kept")
    (whole,) = episodes.metadata(out)
    assert_equal(episodes.metadata(kept)[0], whole | {"row_count": 2 if rows == "episode" else 12})
    assert_episodes(kept, expected[::2], [3, 9], whole=["goal", "states"])
    if rows == "episode":  # As many rows as before, so that the old lengths would seem to fit.
        hfx.save(data.select([3, 2, 1, 0]), kept)
        assert_episodes(kept, expected[::-1], [2, 9, 1, 3], whole=["goal", "states"])


def test_interleaved_steps_are_not_taken_for_episodes(tmp_path, out):
    hfx.convert(write_hdf5(tmp_path / "a.h5", d4rl()), out, rows="step")
    data = hfx.load_from_disk(out, split="train")
    hfx.save(interleave_datasets([data.take(5), data.skip(5)]), mixed := tmp_path / "mixed")
    with pytest.raises(hfx.HfxError, match="rows were moved"):
        episodes.open(mixed)


def test_frames_on_the_hub_share_pages_too(tmp_path, hub):
    video = np.repeat(pixels(1, 300, 640, 3), 8, axis=0)
    export = hfx.convert(write_hdf5(tmp_path / "episode_0.h5", {"top": video}), hub.url)
    assert export.bytes < 1.2 * video[0].nbytes
    assert_equal(episodes.open(hub.url).window(0, 2, 4)["top"], video[2:4])


@both_kinds
def test_appended_episodes_are_numbered_on_and_outlive_compacting(tmp_path, out, rows):
    expected = []
    for number in range(3):
        arrays = {"action": RNG.random((5, 2)), "img": pixels(5, 48, 48, 3)}
        source = flat({"data": arrays, "meta": {"episode_ends": [2, 5], "call": number}})
        path = write_hdf5(tmp_path / f"{number}.h5", source)
        hfx.convert(path, out, append=True, rows=None if number else rows)
        expected += cut_at(arrays, [2, 5], first_id=2 * number)
        if not number:
            without_records(out)
    other, source["meta/call"] = {"step": "episode", "episode": "step"}[rows], 3
    with pytest.raises(hfx.HfxError, match=f"Append with --rows {rows}"):
        hfx.convert(write_hdf5(tmp_path / "more.h5", source), out, append=True, rows=other)
    for _ in range(2):
        assert_episodes(out, expected, [2, 3] * 3)
        assert [each["arrays"]["meta/call"] for each in episodes.metadata(out)] == [0, 1, 2]
        hfx.compact(out)


@both_kinds
def test_an_append_that_repeats_an_id_warns(tmp_path, out, rows):
    expected = robomimic(tmp_path / "a.hdf5", [3]) + robomimic(tmp_path / "b.hdf5", [4])
    hfx.convert(tmp_path / "a.hdf5", out, rows=rows)
    with pytest.warns(UserWarning, match="have the same id: 0"):
        hfx.convert(tmp_path / "b.hdf5", out, append=True)
    assert_episodes(out, expected, [3, 4], whole=["goal", "states"])


@both_kinds
def test_text_scalars_and_shapes_that_differ_between_episodes(tmp_path, out, rows):
    expected = []
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for number, steps in enumerate((4, 3)):
            arrays = {
                "actions": np.arange(steps, dtype=np.uint64),
                "depth": pixels(steps + 1, 40 + number, 50).astype(np.uint16),
                "hollow": np.zeros((steps, 0), np.float16),
                "points": RNG.random((steps, 2 + number, 3)),
                "seed": np.int8(number),
                "text": [f"é{step}" for step in range(steps + 1)],
            }
            file.create_group(f"demo_{number}").update(arrays)
            expected.append({"id": number, **arrays})
    hfx.convert(tmp_path / "a.h5", out, rows=rows)
    assert_episodes(out, expected, [4, 3])

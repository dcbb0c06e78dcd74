"""What a call replaces, keeps and refuses."""

import shutil
from pathlib import Path

import pyarrow as pa
import pytest
from datasets import (
    Dataset,
    DatasetDict,
    IterableDatasetDict,
    Value,
    concatenate_datasets,
    load_dataset,
    load_dataset_builder,
    load_from_disk,
)

import hfx
from hfx.data.compat import HAS_JSON_FEATURE
from tests.support.checks import (
    PUSHED_CARD,
    assert_no_leftovers,
    assert_same,
    card,
    contents,
    ids,
    numbered,
    parquet_bytes,
    shards,
    span,
    splits,
    stream,
)
from tests.support.crashes import fused, killed_after, stores_a_shard

VIEWS = {
    "shuffle": lambda data: data.shuffle(seed=0),
    "select": lambda data: data.select([2999, 5, 5, 1200]),
    "slice": lambda data: data.select(range(990, 2010)),
    "filter": lambda data: data.filter(lambda row: row["id"] % 7 == 0),
    "concatenate": lambda data: concatenate_datasets([data.shuffle(seed=1), numbered(0, 5, 10)]),
    "rename": lambda data: data.rename_column("text", "body"),
    "iterable": lambda data: data.to_iterable_dataset(num_shards=3).shuffle(seed=0),
    "cast iterable": lambda data: data.to_iterable_dataset().cast_column("id", Value("int16")),
    "formatted iterable": lambda data: data.to_iterable_dataset().with_format("python").take(1500),
    "mapped iterable": lambda data: data.to_iterable_dataset().map(
        lambda row: {"next": row["id"] + 1}
    ),
}


@pytest.mark.parametrize("view", VIEWS)
def test_views_of_a_dataset(out, tmp_path, view):
    numbered(0, 3000, 10).save_to_disk(tmp_path / "saved", num_shards=2)
    data = VIEWS[view](load_from_disk(tmp_path / "saved"))
    rows, features = list(data), data.features
    hfx.save(data, out, num_shards=3, verify=True)
    assert load_dataset(str(out), split="train").to_list() == rows
    assert (list(data), data.features) == (rows, features)
    assert len(shards(out)) == 3


def test_a_format_hides_no_column(out):
    hfx.save(numbered(0, 3, 4).with_format("numpy", columns=["id"]), out)
    assert load_dataset(str(out), split="train").to_list() == numbered(0, 3, 4).to_list()


def test_streams_of_one_dict_share_their_widest_features(out):
    train, test = (
        stream(lambda: [{"id": 0, "x": None}]),
        stream(lambda: [{"id": 1, "x": "a", "y": 1}]),
    )
    hfx.save(IterableDatasetDict(train=train, test=test), out)
    assert load_dataset(str(out))["train"].to_list() == [{"id": 0, "x": None, "y": None}]


def test_a_dict_replaces_its_config_and_the_summary_says_what_went(out):
    hfx.save(splits(train=(0, 5), test=(5, 7)), out)
    hfx.save(numbered(9, 10), out, config_name="other")
    export = hfx.save(splits(train=(0, 2)), out, overwrite=True)
    assert (ids(out), ids(out, "other")) == ({"train": [0, 1]}, {"train": [9]})
    assert (export.splits["train"].previous_rows, export.splits["train"].rows) == (5, 2)
    assert "5 -> 2" in str(export)
    assert "'test' (2 rows)" in str(export)
    assert export.bytes == sum(file.stat().st_size for file in shards(out / "data"))


def test_a_dataset_replaces_one_split(out, tmp_path):
    hfx.save(splits(train=(0, 5), test=(5, 7), dev=(7, 8)), out)
    hfx.save(numbered(1, 2), out, split="test")
    assert list(ids(out).items()) == [("train", span(0, 5)), ("test", [1]), ("dev", [7])]
    hfx.save(load_dataset(str(out), split="dev"), tmp_path / "own")
    hfx.save(load_dataset(str(out), split="train[2:4]"), tmp_path / "sliced")
    assert (ids(tmp_path / "own"), ids(tmp_path / "sliced")) == ({"dev": [7]}, {"train": [2, 3]})


def test_a_half_that_calls_itself_train_replaces_nothing(out):
    hfx.save(splits(train=(0, 10), test=(10, 12)), out)
    before = contents(out)
    halves = load_dataset(str(out), split="train").train_test_split(0.2, seed=0)
    with pytest.raises(hfx.HfxError, match="split='train'"):
        hfx.save(halves["test"], out)
    assert contents(out) == before


def test_append_keeps_the_old_shards_and_their_order(out):
    hfx.save(numbered(0, 4), out, num_shards=2)
    old = {file: file.stat().st_mtime_ns for file in shards(out)}
    for start in (4, 6, 6):
        export = hfx.save(
            numbered(start, start + 2).select_columns(["text", "id"]), out, append=True
        )
    assert ids(out) == {"train": [*span(0, 8), 6, 7]}
    assert all(file.stat().st_mtime_ns == time for file, time in old.items())
    assert (export.splits["train"].previous_rows, export.rows) == (8, 10)


@pytest.mark.parametrize(
    ("change", "arguments", "cause"),
    [
        (lambda data: data.cast_column("id", Value("string")), each, "'id' is string, not int64")
        for each in ({"append": True}, {"split": "test"})
    ]
    + [
        (lambda data: data.remove_columns("text"), {"split": "test"}, "'text' is missing"),
        (lambda _: stream(lambda: [{"id": 1, "text": "", "x": 1}]), {"split": "x"}, "'x' is new"),
        (lambda _: Dataset.from_dict({"other": [1]}), {"append": True}, "'other' is new"),
    ],
)
def test_features_that_do_not_fit_what_stays_are_refused(out, arguments, change, cause):
    hfx.save(numbered(0, 3), out)
    before = contents(out)
    with pytest.raises(hfx.HfxError, match=cause):
        hfx.save(change(numbered(3, 6)), out, **arguments)
    assert contents(out) == before


def test_a_column_of_nulls_fits_any_type(out):
    hfx.save(numbered(0, 1), out)
    hfx.save(stream(lambda: [{"id": 1, "text": None}]), out, append=True)
    assert load_dataset(str(out), split="train")["text"] == ["", None]


@pytest.mark.parametrize("streaming", [False, True])
def test_saving_over_the_export_it_came_from(local, streaming):
    hfx.save(numbered(0, 2000), local.url, num_shards=4)
    loaded = local.load(streaming=streaming).filter(lambda row: row["id"] % 2)
    hfx.save(loaded, local.url, overwrite=True)
    assert local.rows() == {"train": list(range(1, 2000, 2))}
    assert_no_leftovers(local)


def test_two_folders_of_one_name_are_not_confused(tmp_path):
    for start in (0, 5):
        hfx.save(numbered(start, start + 2), tmp_path / str(start) / "data")
        assert ids(tmp_path / str(start) / "data") == {"train": [start, start + 1]}


# A destination that holds a save_to_disk directory.


def test_saving_over_the_saved_directory_it_came_from(local):
    splits(train=(0, 6), test=(6, 9)).save_to_disk(local.url)
    chosen = load_from_disk(local.url)["train"].select([4, 1])
    with pytest.raises(hfx.HfxError, match=r"'train' \(6 rows\) that save_to_disk wrote"):
        hfx.save(chosen, local.url, split="train")
    export = hfx.save(chosen, local.url, split="train", overwrite=True)
    assert local.rows() == {"train": [4, 1], "test": span(6, 9)}
    assert export.splits["train"].previous_rows == 6
    assert_no_leftovers(local)


def test_saved_splits_are_migrated_not_lost(local):
    splits(train=(0, 3), extra=(3, 5)).save_to_disk(local.url)
    with pytest.raises(hfx.HfxError, match="split='train'"):
        hfx.save(numbered(7, 8), local.url)
    hfx.save(splits(train=(7, 8)), local.url, overwrite=True)
    assert local.rows() == {"train": [7], "extra": [3, 4]}


@pytest.mark.slow
def test_appending_to_a_saved_directory_once_whenever_it_is_killed(local):
    for budget in range(100):
        place = local.fresh()
        numbered(0, 3).save_to_disk(place.url)
        with fused(place, budget=budget) as fuse:
            hfx.save(numbered(3, 5), place.url, append=True, num_proc=1)
        if fuse.blown:
            hfx.save(numbered(3, 5), place.url, append=True)
        assert place.rows(streaming=True) == {"train": span(0, 5)}
        assert_no_leftovers(place)
        if not fuse.blown:
            break


# What stock cannot express.


def awkward():
    other = Dataset.from_dict({"id": ["07"], "text": ["x"]})
    named = {"train": numbered(0, 3), "test-2": numbered(3, 5), "test_2": numbered(5, 6)}
    return DatasetDict({**named, "all": numbered(6, 7), "none": numbered(0, 0), "other": other})


@pytest.mark.parametrize("config", ["default", "named"])
def test_awkward_splits_warn_and_stock_still_loads(out, config):
    with pytest.warns(UserWarning, match="hfx.load") as caught:
        hfx.save(awkward(), out, config_name=config)
    assert [str(warning.message).split("'")[1] for warning in caught] == [
        "test-2",
        "all",
        "none",
        "other",
    ]
    assert ids(out) == {"train": [0, 1, 2], "test_2_2": [3, 4], "test_2": [5], "all_": [6]}
    assert ids(out, f"{config}-other") == {"other": ["07"]}


@pytest.mark.filterwarnings("ignore:Split")
@pytest.mark.parametrize("streaming", [False, True])
def test_load_restores_awkward_splits(place, streaming):
    hfx.save(data := awkward(), place.url)
    hfx.save(numbered(0, 3), place.url, split="train")
    loaded = hfx.load(place.url, streaming=streaming)
    assert list(loaded) == list(data)
    for name, split in data.items():
        assert (list(loaded[name]), loaded[name].features) == (list(split), split.features)


@pytest.mark.filterwarnings("ignore:Split")
def test_load_takes_slices_and_sums_of_saved_names(out):
    hfx.save(awkward(), out)
    assert hfx.load(out, split="test-2[1:]+all")["id"] == [4, 6]
    assert [len(each) for each in hfx.load(out, split=["none", "other"])] == [0, 1]
    with pytest.raises(hfx.HfxError, match="no split 'dev'"):
        hfx.load(out, split="dev")


def test_nothing_but_empty_splits(out):
    hfx.save(numbered(0, 3), out)
    with pytest.warns(UserWarning, match="is empty"), pytest.warns(match="load_dataset fails"):
        hfx.save(numbered(0, 0), out, overwrite=True)
    assert hfx.load(out, split="train").features == numbered(0, 0).features
    with pytest.raises(FileNotFoundError):
        load_dataset(str(out))
    hfx.save(numbered(0, 2), out, append=True)
    assert ids(out) == {"train": [0, 1]}


@pytest.mark.skipif(not HAS_JSON_FEATURE, reason="needs Json")
def test_an_empty_split_may_have_json_inside_a_list(out):
    hfx.save([{"any": [1, "a"]}], out)
    with pytest.warns(UserWarning, match="is empty"):
        hfx.save(hfx.load_from_disk(out).select([]), out, split="test")
    assert hfx.load(out).num_rows == {"train": 1, "test": 0}


def test_names_that_differ_only_in_case_get_files_that_do_not(out):
    for start, name in enumerate(["en", "EN", "data", "README.md", "a b[1]", "con"]):
        hfx.save(splits(train=(start, start + 1), Train=(9, 10)), out, config_name=name)
        assert ids(out, name, streaming=True) == {"train": [start], "Train": [9]}
    paths = [
        name.casefold().rsplit("-", 1)[0] for name in contents(out) if name.endswith("parquet")
    ]
    assert len(set(paths)) == 12


@pytest.mark.parametrize("name", ["a[1]", "a?", "a*", "a::b", "a.py"])
def test_a_path_that_stock_misreads(tmp_path, name):
    hfx.save(numbered(5, 6), tmp_path / "a1")
    with pytest.warns(UserWarning, match="misreads the path"):
        export = hfx.save(numbered(0, 2), tmp_path / name)
    assert eval(export.load_call, {"load_dataset": load_dataset, "hfx": hfx})["train"]["id"] == [
        0,
        1,
    ]
    assert hfx.load(tmp_path / name, split="train")["id"] == [0, 1]


def test_relative_and_home_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    with pytest.warns(UserWarning, match="a builder"):
        export = hfx.save(numbered(0, 2), "json")
    assert eval(export.load_call)["train"]["id"] == hfx.load("~/json")["train"]["id"] == [0, 1]


# The card, and other people's files.


def test_the_description_reaches_the_card_as_text(out):
    about = {"description": "Café\n---\n<script>x</script>", "license": "MIT"}
    about |= {"citation": "@x{```}", "homepage": "https://example.org"}
    data = numbered(0, 1)
    vars(data.info).update(about, download_checksums={"/private/path.csv": {}})
    hfx.save(data, out)
    info = load_dataset_builder(str(out)).info
    assert {key: getattr(info, key) for key in about} == about
    assert card(out)["license"] == "mit"
    assert "&lt;script&gt;" in (out / "README.md").read_text("utf-8")
    assert b"/private" not in b"".join(contents(out).values())


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_readme_keeps_its_prose_keys_and_comments(out, newline):
    head = "---\n# Keep me\npretty_name: 'Café'  # and me\ntags: [a, b]\n".replace("\n", newline)
    prose = "---\n\n# Title\n\n---\nText\n".replace("\n", newline)
    out.mkdir()
    (out / "README.md").write_bytes(f"\ufeff{head}{prose}".encode())
    for start in (0, 2):
        hfx.save(numbered(start, start + 2), out)
    text = (out / "README.md").read_bytes().decode()
    assert (text.startswith(head), text.endswith(prose)) == (True, True)
    assert ids(out) == {"train": [2, 3]}


def test_a_card_in_flow_style(local):
    local.write({"README.md": b"---\n{license: mit, tags: [a]}\n---\nText"})
    hfx.save(numbered(0, 2), local.url)
    assert (card(local.url)["tags"], local.rows()) == (["a"], {"train": [0, 1]})


def test_another_configs_glob_does_not_pick_up_new_shards(local):
    theirs = b"---\nconfigs:\n- config_name: theirs\n  data_files: '**/*.parquet'\n---\n"
    local.write({"README.md": theirs, "x/a[1].parquet": parquet_bytes(numbered(5, 7))})
    hfx.save(numbered(0, 2), local.url)
    assert (local.rows("theirs"), local.rows()) == ({"train": [5, 6]}, {"train": [0, 1]})


def test_parquet_without_a_card_stays_loadable_and_only_a_splits_own_files_go(local):
    shard = parquet_bytes(numbered(5, 7))
    local.write({f"data/{name}-00000-of-00001.parquet": shard for name in ("train", "test")})
    export = hfx.save(numbered(0, 2), local.url, split="train", overwrite=True)
    assert "Removed data/train-00000-of-00001.parquet" in str(export)
    assert local.rows() == {"train": [0, 1], "test": [5, 6]}
    assert_no_leftovers(local, ["data/test-00000-of-00001.parquet"])

    other = local.fresh()
    other.write({"results/scores.parquet": shard})
    hfx.save(numbered(0, 2), other.url, overwrite=True)
    assert_no_leftovers(other, ["results/scores.parquet"])


def test_committed_shards_that_lost_their_card_are_never_deleted(local):
    with killed_after(0, local, lambda operation: operation.startswith("os.remove")):
        hfx.save(numbered(0, 4), local.url, num_shards=2)
    orphans = local.shards()
    Path(local.url, "README.md").unlink()
    hfx.save(numbered(7, 9), local.url, overwrite=True)
    assert local.rows() == {"train": [7, 8]}
    assert set(orphans) < local.names()


def test_a_shard_that_was_damaged_between_two_runs_is_not_reused(local):
    with killed_after(3, local, stores_a_shard):
        hfx.save(numbered(0, 50), local.url, num_shards=5, num_proc=1)
    local.write({name: bytes(len(local.read(name))) for name in local.shards()})
    hfx.save(numbered(0, 50), local.url, num_shards=5)
    assert local.rows() == {"train": span(0, 50)}


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (
            {
                "README.md": b"---\nconfigs:\n- config_name: a\n  data_files: a.csv\n---\n",
                "a.csv": b"x",
            },
            "not Parquet",
        ),
        ({".huggingface.yaml": PUSHED_CARD.strip(b"-\n")}, "overrides the card"),
        ({"README.md": b"---\na: [\n---\n"}, "YAML"),
        ({"README.md": "Café".encode("cp1252")}, "not UTF-8"),
        ({"README.md": b"---\nhfx: {format: 3}\n---\n"}, "Upgrade hfx"),
        ({"state.json": b'{"step": 3}'}, "not written by save_to_disk"),
    ],
)
def test_destinations_that_are_refused(local, files, cause):
    local.write(files)
    with pytest.raises(hfx.HfxError, match=cause):
        hfx.save(numbered(0, 2), local.url)
    assert local.contents() == files


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"config_name": "a/b"}, "config named"),
        ({"max_shard_size": "big"}, "not a size"),
        ({"max_shard_size": "100B"}, "too small"),
        ({"max_shard_size": "1GB", "num_shards": 2}, "exclude each other"),
        ({"num_shards": 0}, "above zero"),
        ({"num_shards": {"dev": 2}}, "dev"),
        ({"compression": "zip"}, "not one of"),
        ({"compression": "snappy", "compression_level": 3}, "no level"),
        ({"private": True}, "hf://datasets"),
        ({"executor": "dask"}, "Executor"),
    ],
)
def test_arguments_that_are_refused(out, arguments, cause):
    with pytest.raises(hfx.HfxError, match=cause):
        hfx.save(numbered(0, 2), out, **arguments)
    assert not out.exists()


def test_a_file_or_a_number_is_refused(out):
    with pytest.raises(hfx.HfxError, match="not int"):
        hfx.save(7, out)
    out.write_text("mine")
    with pytest.raises(hfx.HfxError, match="needs a folder"):
        hfx.save(numbered(0, 2), out)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda out: shards(out)[1].unlink(), "train-00001.* is missing"),
        (lambda out: shards(out)[1].write_bytes(b"cut"), "train-00001.* has 3 bytes"),
        (
            lambda out: shutil.copy(
                shards(out)[0], str(shards(out)[0]).replace("-00000-", "-copy-")
            ),
            "train-copy.* would be loaded",
        ),
        (lambda out: _edit(out / "README.md", "int64", "int32"), "other features"),
        (
            lambda out: _edit(out / "README.md", "num_examples: 4", "num_examples: 5"),
            "number of rows",
        ),
        (lambda out: _edit(next(out.glob(".hfx/*")), '"format": 2', '"format": 3'), "Upgrade hfx"),
        (
            lambda out: _edit(next(out.glob(".hfx/*")), '"data/train-00000', '"../x'),
            "outside its folder",
        ),
        (lambda out: _edit(next(out.glob(".hfx/*")), '"rows": 2', '"rows": 3'), "is damaged"),
        (lambda out: shutil.rmtree(out / ".hfx"), "manifest .* is missing"),
    ],
)
def test_verify_finds_any_difference(out, damage, cause):
    hfx.save(numbered(0, 4), out, num_shards=2)
    assert hfx.verify(out).rows == 4
    damage(out)
    with pytest.raises(hfx.HfxError, match=cause):
        hfx.verify(out)


def test_unknown_keys_in_a_manifest_are_passed_over(out):
    hfx.save(numbered(0, 4), out)
    for key in ("path", "config", "saved", "compression"):
        _edit(next(out.glob(".hfx/*")), f'{{"{key}"', f'{{"later": 1, "{key}"')
    assert next(out.glob(".hfx/*")).read_text().count("later") == 4
    assert hfx.verify(out).rows == 4


def _edit(path, old, new):
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize("small_first", [True, False])
def test_large_and_small_offsets_fit_each_other(out, small_first):
    row = {"s": ["a"], "b": [b"a"], "l": [["a", None]]}
    small = Dataset.from_dict(row)
    types = pa.large_string(), pa.large_binary(), pa.large_list(pa.large_string())
    large = Dataset(pa.table(row, pa.schema(zip(row, types, strict=True))))
    first, second = (small, large) if small_first else (large, small)
    hfx.save(first, out)
    hfx.save(second, out, append=True, verify=True)
    assert_same(out, first.select([0, 0]))


@pytest.mark.parametrize(
    ("data", "dest", "cure"),
    [
        ("folder", numbered(0, 1), "The data comes first"),
        (numbered(0, 1)[:], "out", "not a list of int.*Dataset.from_dict"),
        (lambda: [{"id": 1}], "out", "not function. Call it"),
        ({"de": {"train": [{"id": 1}]}}, "out", "config_name="),
        (numbered(0, 1), None, "A path or URL is needed, not NoneType"),
    ],
)
def test_a_wrong_argument_gets_its_own_cure(data, dest, cure):
    with pytest.raises(hfx.HfxError, match=cure):
        hfx.save(data, dest)


@pytest.mark.parametrize("rows", [1, 100, 3000])
def test_a_dry_run_estimates_small_data_too(out, rows):
    data = numbered(0, rows, 20)
    assert hfx.save(data, out, dry_run=True).bytes == pytest.approx(hfx.save(data, out).bytes, 0.1)

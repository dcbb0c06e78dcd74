"""`hfx.save` takes an open dataset as it is, with what belongs to its split."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

import hfx
from hfx import episodes
from tests.support.checks import FIXTURES, ids, numbered, span


def test_it_is_saved_without_being_unpacked_even_onto_itself(out, tmp_path, cache):
    hfx.save(numbered(0, 3000, 200), out, num_shards=3)
    opened = hfx.load_from_disk(out).skip(5).rename_column("text", "words")
    order = list(range(2994, -1, -2))
    with ThreadPoolExecutor(2) as pool:
        hfx.save(opened, tmp_path / "copy", max_shard_size="100kB", executor=pool)
    hfx.save(opened.select(order), out, verify=True, overwrite=True)
    assert sum(file.stat().st_size for file in cache.rglob("*") if file.is_file()) == 0
    assert ids(tmp_path / "copy") == {"train": span(5, 3000)}
    assert ids(out) == {"train": [5 + n for n in order]}


def test_a_mix_is_saved_over_its_source_only_if_no_row_is_lost(out, cache):
    hfx.save(numbered(0, 6), out)
    opened = hfx.load_from_disk(out)
    with pytest.raises(hfx.HfxError, match="would lose 3 of the 6 rows"):
        hfx.save(opened.select([0, 2, 4]).add_column("n", [0] * 3).repeat(2), out)
    hfx.save(opened.select([5, 4, 3, 2, 1, 0]).add_column("n", [0] * 6).add_item({"id": 6}), out)
    assert ids(out) == {"train": [5, 4, 3, 2, 1, 0, 6]}


@pytest.fixture
def converted(tmp_path, cache):
    hfx.convert(FIXTURES / "minari/cartpole-v0", tmp_path / "episodes")
    return tmp_path / "episodes"


def test_the_metadata_of_episodes_follows_their_rows(converted, out, tmp_path):
    opened, expected = hfx.load_from_disk(converted), episodes.metadata(converted)
    hfx.save(opened.filter(lambda row: row["id"] != 1).shuffle(0), out)
    shutil.rmtree(converted)
    again = hfx.load_from_disk(out, split="train")
    hfx.save(again.add_column("n", [0] * len(again)), tmp_path / "again")
    assert repr(episodes.metadata(out)) == repr(episodes.metadata(tmp_path / "again"))
    assert repr(episodes.metadata(out)) == repr([expected[0] | {"row_count": len(again)}])


def test_it_follows_all_rows_through_a_map_or_a_stream(converted, tmp_path):
    opened = hfx.load_from_disk(converted, split="train")
    ways = {
        "map": opened.map(lambda row: {"n": 0}, keep_in_memory=True),
        "memory": hfx.load_from_disk(converted, keep_in_memory=True),
        "stream": opened.to_iterable_dataset(),
    }
    for name, changed in ways.items():
        hfx.save(changed, tmp_path / name)
        assert repr(episodes.metadata(tmp_path / name)) == repr(episodes.metadata(converted))

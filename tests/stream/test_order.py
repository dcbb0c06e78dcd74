"""Each row once, and exact resuming, over random sizes, lanes, ranks, workers and stops."""

import json
from collections import Counter
from contextlib import nullcontext
from itertools import islice
from unittest import mock

import numpy as np
import pytest
from datasets import Dataset
from datasets.distributed import split_dataset_by_node
from hypothesis import given, settings
from hypothesis import strategies as st

import hfx
from tests.support.streams import ids, loader_worker

topologies = st.tuples(st.sampled_from([1, 2, 3]), st.sampled_from([1, 2, 4]), st.booleans())


@pytest.fixture(autouse=True)
def small_blocks():
    """Of four or eight rows, in batches of sixteen."""
    with mock.patch.multiple("hfx.reader.stream", _BLOCK_BYTES=50, _BATCH_ROWS=16):
        yield


def numbers(count, first=0):
    return Dataset.from_dict({"id": np.arange(first, first + count)})


@st.composite
def streams(draw):
    """The arguments of a stream, without `num_shards`."""
    sizes = draw(st.lists(st.integers(1, 80), min_size=1, max_size=3))
    weights = draw(st.none() | st.tuples(*[st.integers(1, 3)] * len(sizes)))
    return {
        "data": [numbers(size, 1000 * number) for number, size in enumerate(sizes)],
        "probabilities": weights and [each / sum(weights) for each in weights],
        "seed": draw(st.integers(0, 2**40)),
    }


def workers_of(stream, topology, epoch=0):
    """The rows of each worker of each rank. Ranks come from accelerate, or from `datasets`."""
    ranks, workers, is_accelerate = topology
    found = []
    for rank in range(ranks):
        own = (
            stream.shard(ranks, rank)
            if is_accelerate
            else split_dataset_by_node(stream, rank, ranks)
        )
        own.set_epoch(epoch)
        for worker in range(workers):
            with loader_worker(worker, workers):
                found.append(ids(own))
    return found


def in_epoch(stream, epoch):
    stream.set_epoch(epoch)
    return ids(stream)


@settings(max_examples=40)
@given(streams(), st.integers(1, 30), topologies, st.integers(0, 3), st.booleans())
def test_an_epoch_gives_each_row_once(arguments, lanes, topology, epoch, drop_last):
    everything = [number for each in arguments["data"] for number in each["id"]]
    whole = in_epoch(hfx.stream(**arguments, num_shards=lanes), epoch)
    if arguments["probabilities"] is None:
        assert sorted(whole) == everything
    assert sorted(set(whole)) == everything
    assert whole[-1] not in whole[:-1]
    for source, rows in enumerate(arguments["data"]):  # Nothing repeats before all was seen.
        own = [number for number in whole if number // 1000 == source]
        passes = [own[start : start + len(rows)] for start in range(0, len(own), len(rows))]
        assert all(len(set(each)) == len(each) for each in passes)
    drop_last &= len(whole) >= lanes
    stream = hfx.stream(**arguments, num_shards=lanes, drop_last=drop_last)
    shares = workers_of(stream, topology, epoch)
    kept = whole[: len(whole) - drop_last * (len(whole) % lanes)]
    assert sorted(number for share in shares for number in share) == sorted(kept)
    if drop_last and lanes % len(shares) == 0:
        assert len(set(map(len, shares))) == 1


@settings(max_examples=25)
@given(
    streams(), st.sampled_from([12, 24]), st.lists(topologies, min_size=3, max_size=3), st.data()
)
def test_start_goes_on_with_other_ranks_and_workers(arguments, lanes, topologies, data):
    lanes = 24 if (2, 4) in [each[:2] for each in topologies] else lanes
    epoch, seen = data.draw(st.integers(0, 2)), []
    whole = in_epoch(hfx.stream(**arguments, num_shards=lanes), epoch)
    for topology in topologies:
        stream = hfx.stream(**arguments, num_shards=lanes, start=epoch * len(whole) + len(seen))
        shares = workers_of(stream, topology, epoch)
        assert Counter(seen) + sum(map(Counter, shares), Counter()) == Counter(whole)
        steps = data.draw(st.integers(0, min(map(len, shares))))
        seen += [number for share in shares for number in share[:steps]]
    assert in_epoch(stream, epoch + 1) == in_epoch(
        hfx.stream(**arguments, num_shards=lanes), epoch + 1
    )


STEPS = {
    "plain": lambda rows: rows,
    "map": lambda rows: rows.map(lambda row: {"id": 2 * row["id"]}),
    "filter": lambda rows: rows.filter(lambda row: row["id"] % 3),
    "filter, map": lambda rows: STEPS["map"](STEPS["filter"](rows)),
    "batched map": lambda rows: rows.map(
        lambda batch: {"id": batch["id"] * 2}, batched=True, batch_size=5
    ),
    "numpy": lambda rows: rows.with_format("numpy"),
    "arrow": lambda rows: rows.with_format("arrow"),
    "arrow batches": lambda rows: rows.with_format("arrow"),
}


@pytest.mark.parametrize("name", STEPS)
@settings(max_examples=8)
@given(streams(), st.integers(1, 12), st.integers(0, 1), st.lists(st.integers(0, 40), max_size=3))
def test_a_state_resumes_exactly(name, arguments, lanes, epoch, stops):
    def opened():
        stream = STEPS[name](hfx.stream(**arguments, num_shards=2 * lanes, start=2 * (lanes % 2)))
        stream = split_dataset_by_node(stream, 1, 2)
        stream.set_epoch(epoch)
        return stream

    def items(stream):
        return stream.iter(7) if name == "arrow batches" else iter(stream)

    arguments["data"][0] = numbers(2 + len(arguments["data"][0]))
    with loader_worker(lanes // 2, lanes) if lanes < 4 else nullcontext():
        whole, seen, stream = ids(items(opened())), [], opened()
        for stop in stops:
            seen += ids(islice(rows := items(stream), stop + 1))
            state, stream = json.dumps(stream.state_dict()), opened()
            stream.load_state_dict(json.loads(state))
            rows.close()
            assert len(state) < 2000
        assert seen + ids(items(stream)) == whole


def test_the_order_is_the_same_in_every_release():
    """A job may be resumed with `start` after an upgrade."""
    assert ids(hfx.stream(numbers(20), num_shards=2)) == [
        17,
        1,
        18,
        0,
        15,
        2,
        11,
        5,
        13,
        4,
        10,
        8,
        16,
        9,
        19,
        3,
        12,
        7,
        14,
        6,
    ]
    mixed = hfx.stream([numbers(4), numbers(2, 10)], probabilities=[0.5, 0.5], num_shards=2, seed=1)
    assert in_epoch(mixed, 2) == [10, 11, 1, 3, 10, 11, 0, 2]


def test_seeds_and_epochs_give_other_orders():
    orders = [
        in_epoch(hfx.stream(numbers(500), seed=s), epoch) for s in (0, 1) for epoch in (0, 1, 2)
    ]
    assert len(set(map(tuple, orders))) == 6
    assert in_epoch(hfx.stream(numbers(500), first_epoch=1), 1) == orders[2]
    assert in_epoch(hfx.stream(numbers(500), first_epoch=2, start=1100), 0) == orders[2][100:]


def test_a_batch_of_sorted_rows_draws_on_most_hundredths():
    batches = hfx.stream(numbers(20_000)).with_format("arrow").iter(256)
    drawn = [len({number // 200 for number in ids([batch])}) for batch in islice(batches, 10)]
    assert np.mean(drawn) > 85


def test_a_mix_keeps_its_shares_and_repeats_in_a_fresh_order():
    data = [numbers(6000), numbers(100, 10_000), numbers(5, 20_000)]
    rows = np.array(ids(hfx.stream(data, probabilities=[0.75, 0.25, 0], num_shards=8)))
    assert abs(len(rows) - 8000) < 30
    assert all(abs(np.mean(part < 10_000) - 0.75) < 0.02 for part in np.array_split(rows, 10))
    small = rows[rows >= 10_000].tolist()
    assert sorted(small[:100]) == sorted(small[100:200]) == list(range(10_000, 10_100))
    assert small[:100] != small[100:200]


@pytest.mark.parametrize(
    "change",
    [{"seed": 1}, {"num_shards": 5}, {"drop_last": True}, {"data": numbers(50, 1)}, {"rank": 1}],
    ids=lambda change: next(iter(change)),
)
def test_a_state_of_another_order_is_refused(change):
    def opened(rank=0, **changes):
        stream = hfx.stream(**{"data": numbers(50), "num_shards": 4} | changes)
        return stream.shard(2, rank).map(lambda row: row)

    next(iter(stream := opened()))
    (other := opened(**change)).load_state_dict(stream.state_dict())
    with pytest.raises(hfx.HfxError, match="other rows or another order"):
        next(iter(other))


def test_a_start_that_cannot_be_exact_is_refused():
    stream = hfx.stream(numbers(50), num_shards=4, start=8)
    with loader_worker(0, 3), pytest.raises(hfx.HfxError, match="3 does not divide 4"):
        ids(stream)
    with pytest.raises(hfx.HfxError, match=r"shuffle\(\)"):
        ids(stream.shuffle(seed=1))
    with pytest.raises(hfx.HfxError, match=r"set_epoch\(2\)"):
        ids(hfx.stream(numbers(50), start=101))
    assert sorted(in_epoch(hfx.stream(numbers(50)).shuffle(seed=1), 1)) == list(range(50))

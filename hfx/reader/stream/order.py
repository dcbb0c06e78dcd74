"""The order of a stream: which row of which source stands at each position of an epoch.

Position p belongs to lane p % lanes, so a worker that holds some lanes needs no other's blocks. All
of it is arithmetic on the seed: nothing is read, and any position is found at once.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from hfx.data.reshape import Integers

# The shares of several sources are kept to within one part in so many.
_SLOTS = 1 << 16


class Block(NamedTuple):
    """Neighbouring rows of a source, which one lane gives in a shuffled order."""

    source: int
    rows: range
    seed: tuple[int, ...]

    def shuffle(self) -> Integers:
        return _permutation(len(self.rows), self.seed)


class Run(NamedTuple):
    """Some rows of a block, counted in its shuffled order."""

    block: Block
    start: int
    length: int


class Window(NamedTuple):
    """The rows at some positions."""

    runs: list[Run]
    # For each position, the place of its row among those of the runs.
    places: Integers


@dataclass(frozen=True)
class Mix:
    """Which source each position draws on. That is the same in every epoch.

    The sources share a ring of slots, over which each is spread evenly. Every lane goes round the
    ring from a slot of its own.
    """

    sizes: tuple[int, ...]
    shares: tuple[float, ...]
    lanes: int
    seed: int

    @cached_property
    def length(self) -> int:
        """The position by which every row has been drawn."""
        return max(self.position_after(source, size) for source, size in enumerate(self.sizes))

    def sources_at(self, lanes: Integers, turns: Integers) -> Integers:
        return self._ring[(self._offsets[lanes] + turns) % len(self._ring)]

    def draws(self, source: int, lanes: Integers, turns: Integers) -> Integers:
        """How often these lanes have drawn on a source before these turns."""
        first = self._offsets[lanes]
        return self._slots_before(source, first + turns) - self._slots_before(source, first)

    def draws_before(self, source: int, position: int) -> Integers:
        """For each lane."""
        lanes = np.arange(self.lanes)
        return self.draws(source, lanes, position // self.lanes + (lanes < position % self.lanes))

    def position_after(self, source: int, draws: int) -> int:
        rounds = draws // (len(self._slots[source]) * self.lanes) + 1
        positions = range(rounds * len(self._ring) * self.lanes + 1)
        return bisect_left(positions, draws, key=lambda p: int(self.draws_before(source, p).sum()))

    def _slots_before(self, source: int, steps: Integers) -> Integers:
        rounds, slot = np.divmod(steps, len(self._ring))
        own = self._slots[source]
        return np.asarray(rounds * len(own) + np.searchsorted(own, slot))

    @cached_property
    def _ring(self) -> Integers:
        counts = [max(1, round(s * _SLOTS)) for s in self.shares] if self.shares[1:] else [1]
        places = np.concatenate([(np.arange(count) + 0.5) / count for count in counts])
        return np.repeat(np.arange(len(counts)), counts)[np.argsort(places, kind="stable")]

    @cached_property
    def _slots(self) -> list[Integers]:
        return [np.flatnonzero(self._ring == source) for source in range(len(self.sizes))]

    @cached_property
    def _offsets(self) -> Integers:
        return _random(self.lanes, (self.seed,)) % len(self._ring)


class _Pass:
    """All rows of a source, once: cut into blocks, which are dealt to the lanes at random."""

    def __init__(self, mix: Mix, source: int, number: int, block_rows: int, epoch: int) -> None:
        self._source, self._block_rows = source, block_rows
        self._seed = mix.seed, epoch, source, number
        begin = mix.position_after(source, number * mix.sizes[source])
        self.end = mix.position_after(source, (number + 1) * mix.sizes[source])
        self._earlier = mix.draws_before(source, begin)
        lengths = mix.draws_before(source, self.end) - self._earlier
        # Each lane is cut at places of its own, so that lanes do not all need a block at once. Its
        # first and its last block have from half the usual rows to one and a half times as many.
        self._shifts = _random(mix.lanes, (*self._seed, 1)) % block_rows - block_rows // 2
        self._counts = np.maximum(1, (lengths + self._shifts + block_rows // 2) // block_rows)
        self._first_blocks = np.cumsum(self._counts) - self._counts
        lanes = np.repeat(np.arange(mix.lanes), self._counts)
        numbers = np.arange(len(lanes)) - self._first_blocks[lanes]
        cuts = numbers * block_rows - self._shifts[lanes]
        # For each block, where it begins in its lane, and its size.
        self._in_lane = np.where(numbers == 0, 0, cuts)
        is_last = numbers == self._counts[lanes] - 1
        self._sizes = np.where(is_last, lengths[lanes], cuts + block_rows) - self._in_lane
        # The blocks lie in the source in a random order.
        stored = _permutation(len(lanes), (*self._seed, 2))
        self._in_source = np.empty(len(lanes), np.int64)
        self._in_source[stored] = np.cumsum(self._sizes[stored]) - self._sizes[stored]

    def runs(self, lanes: Integers, draws: Integers) -> tuple[list[Run], Integers]:
        """The runs that hold these draws, as they are first needed, and the draws in that order."""
        in_lane = draws - self._earlier[lanes]
        cuts_passed = (in_lane + self._shifts[lanes]) // self._block_rows
        blocks = self._first_blocks[lanes] + np.clip(cuts_passed, 0, self._counts[lanes] - 1)
        _, firsts, owners, lengths = np.unique(blocks, True, True, True)
        order = np.argsort(firsts)
        numbers = blocks[firsts[order]]
        starts = in_lane[firsts[order]] - self._in_lane[numbers]
        facts = numbers, self._in_source[numbers], self._sizes[numbers], starts, lengths[order]
        runs = []
        for number, row, size, start, length in zip(*(f.tolist() for f in facts), strict=True):
            block = Block(self._source, range(row, row + size), (*self._seed, 3, number))
            runs.append(Run(block, start, length))
        return runs, np.argsort(firsts[owners], kind="stable")


class Epoch:
    """The order of one epoch. It is asked for ascending positions."""

    def __init__(self, mix: Mix, block_rows: Sequence[int], number: int) -> None:
        self._mix, self._block_rows, self._number = mix, block_rows, number
        self._passes: dict[int, _Pass] = {}

    def window(self, positions: Integers) -> Window:
        """`positions` leaves out none of its lanes' positions between its first and its last."""
        turns, lanes = np.divmod(positions, self._mix.lanes)
        sources = self._mix.sources_at(lanes, turns)
        runs, order = [], []
        for source in np.unique(sources).tolist():
            places = np.flatnonzero(sources == source)
            for one_pass, own in self._by_pass(source, positions, places):
                draws = self._mix.draws(source, lanes[own], turns[own])
                found, taken = one_pass.runs(lanes[own], draws)
                runs += found
                order.append(own[taken])
        return Window(runs, np.argsort(np.concatenate(order)))

    def _by_pass(
        self, source: int, positions: Integers, own: Integers
    ) -> Iterator[tuple[_Pass, Integers]]:
        """A small source is passed over many times."""
        while len(own):
            first, current = int(positions[own[0]]), self._passes.get(source)
            if current is None or current.end <= first:
                number = int(self._mix.draws_before(source, first).sum()) // self._mix.sizes[source]
                current = _Pass(self._mix, source, number, self._block_rows[source], self._number)
                self._passes[source] = current
            count = np.searchsorted(positions[own], current.end)
            yield current, own[:count]
            own = own[count:]


def _random(count: int, seed: Sequence[int]) -> Integers:
    """From the raw bits, since numpy keeps only those the same from release to release."""
    return (np.random.PCG64(list(seed)).random_raw(count) >> np.uint64(1)).astype(np.int64)


def _permutation(count: int, seed: Sequence[int]) -> Integers:
    return np.argsort(_random(count, seed))

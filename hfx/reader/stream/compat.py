"""A stream as a `datasets.IterableDataset`, through the private protocol of its sources."""

import copy
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
from datasets import iterable_dataset
from datasets.features.features import require_decoding
from datasets.iterable_dataset import _BaseExamplesIterable

from hfx.common.errors import HfxError
from hfx.reader.stream import Stream

# Older releases miscount the rows of a table when they resume, and cannot filter typed rows.
_RESUMES_IN_TABLES = tuple(map(int, datasets.__version__.split(".")[:2])) >= (5, 2)
# These tell a source the epoch only if the dataset is marked as shuffled, with some generator.
_NEEDS_SHUFFLING = "shuffling" in inspect.signature(datasets.IterableDataset.__init__).parameters
_MARK = 0x686678
_ROWS_AT_ONCE = 256


def as_iterable_dataset(stream: Stream, info: Any, split: Any, first_epoch: int) -> Any:
    marked = {}
    if _NEEDS_SHUFFLING:
        marked["shuffling"] = iterable_dataset.ShufflingConfig(np.random.default_rng(_MARK), _MARK)
    rows = StreamExamplesIterable(stream, info.features, first_epoch)
    return datasets.IterableDataset(rows, info, split, **marked)


def fingerprint_of(dataset: Any) -> str:
    return str(dataset._fingerprint)


class StreamExamplesIterable(_BaseExamplesIterable):  # type: ignore[misc]
    """Some lanes of one epoch. `datasets` calls a lane a shard."""

    _sleep_on_threads_shutdown = False

    def __init__(self, stream: Stream, features: Any, first_epoch: int) -> None:
        super().__init__()
        self._stream, self._features = stream, features
        self._first_epoch = self._epoch = first_epoch
        self._lanes = range(stream.mix.lanes)
        # The epoch that the last generator may stand for, and the generators that stood for none.
        self._offered: int | None = None
        self._shuffles = 0

    @property
    def num_shards(self) -> int:
        return len(self._lanes)

    @property
    def is_typed(self) -> bool:
        """`datasets` passes typed rows on as they are, which is fastest. It decodes the others."""
        return _RESUMES_IN_TABLES and not any(map(require_decoding, self._features.values()))

    @property
    def features(self) -> Any:
        return self._features if self.is_typed else None

    # Rows

    def __iter__(self) -> Iterator[tuple[int, dict[str, Any]]]:
        state = self._checked_state()
        for batch in self._batches(state):
            for start in range(0, len(batch), _ROWS_AT_ONCE):
                for row in batch.slice(start, _ROWS_AT_ONCE).to_pylist():
                    state["taken"] += 1
                    yield state["taken"], row

    @property
    def iter_arrow(self) -> Callable[[], Iterator[tuple[int, pa.Table]]]:
        return self._iter_arrow

    def _iter_arrow(self) -> Iterator[tuple[int, pa.Table]]:
        state = self._checked_state()
        for batch in self._batches(state):
            table = pa.Table.from_batches([batch])
            step = len(table) if _RESUMES_IN_TABLES else 1
            for start in range(0, len(table), step):
                state["taken"] += step
                yield state["taken"], table.slice(start, step)

    def _batches(self, state: dict[str, Any]) -> Iterator[pa.RecordBatch]:
        passed = self._stream.consumed(self._epoch, self._lanes)
        if passed and self._shuffles:
            raise HfxError(
                "start= cannot count the rows that shuffle() held in its buffer. Leave that call "
                "out: the stream is shuffled already."
            )
        if passed and (lanes := self._stream.mix.lanes) % self._lanes.step:
            raise HfxError(
                f"start= is exact only if ranks times workers divides num_shards, and "
                f"{self._lanes.step} does not divide {lanes}. Use another number of workers."
            )
        if state["taken"] is None:
            state["first"] = state["taken"] = passed
        return self._stream.batches(self._epoch, self._lanes, state["first"], state["taken"])

    # State

    def _init_state_dict(self) -> dict[str, Any]:
        order = self._stream.order_of(self._epoch, self._lanes)
        self._state_dict = {"order": order, "first": None, "taken": None, "type": "hfx.stream"}
        return self._state_dict

    def load_state_dict(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """In place, since the steps above hold the same dict."""
        self._state_dict.update(state_dict)
        return self._state_dict

    def _checked_state(self) -> dict[str, Any]:
        """Only now, because a worker loads its state before it knows its lanes."""
        state = self._state_dict or self._init_state_dict()
        if state["order"] != self._stream.order_of(self._epoch, self._lanes):
            raise HfxError(
                "This state is of other rows or another order: the data, seed, num_shards, "
                "probabilities, drop_last, rank or number of workers has changed. To go on with "
                "other ranks or workers, pass start= instead."
            )
        return state

    # Epochs and workers

    def shard_data_sources(self, num_shards: int, index: int, contiguous: bool = True) -> Any:
        """Always by stride. All workers together then move through the epoch from its front."""
        return self._with(_lanes=self._lanes[index::num_shards], _offered=None)

    def reshard_data_sources(self) -> Any:
        return self

    def shuffle_data_sources(self, generator: np.random.Generator) -> Any:
        """Both `set_epoch` and the user's own `shuffle` come this way. Only the first counts."""
        epoch = _epoch_behind(generator)
        if _NEEDS_SHUFFLING and epoch is not None:
            return self._with(_epoch=self._first_epoch + epoch)
        return self._with(_offered=epoch, _shuffles=self._shuffles + 1)

    def shift_rngs(self, value: int) -> Any:
        """Right after a generator, `value` is the epoch. After sharding, it is a worker's id."""
        if value != self._offered:
            return self
        epoch = self._first_epoch + value
        return self._with(_epoch=epoch, _offered=None, _shuffles=self._shuffles - 1)

    def _with(self, **changes: Any) -> Any:
        other: Any = copy.copy(self)
        vars(other).update(changes, _state_dict=None)
        return other


def _epoch_behind(generator: Any) -> int | None:
    """`datasets` seeds it with the epoch; older releases, with the mark's number less the epoch."""
    state, mark = generator.bit_generator.state, np.random.default_rng(_MARK)
    if _NEEDS_SHUFFLING and state == mark.bit_generator.state:
        return 0
    seed = getattr(generator.bit_generator.seed_seq, "entropy", None)
    if not isinstance(seed, int | np.integer):
        return None
    epoch = int(mark.integers(0, 1 << 63)) - int(seed) if _NEEDS_SHUFFLING else int(seed)
    return epoch if 0 <= epoch < 1 << 32 else None

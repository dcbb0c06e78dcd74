"""The private names of `datasets` that make a stream of any rows."""

from collections.abc import Iterable
from typing import Any

import datasets
from datasets.iterable_dataset import ExamplesIterable


def stream_of(rows: Iterable[Any], info: Any = None, split: Any = None) -> Any:
    """`IterableDataset.from_generator` would pickle the rows to hash them."""
    return datasets.IterableDataset(ExamplesIterable(lambda: enumerate(rows), {}), info, split)

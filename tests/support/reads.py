"""Rows to read, and a count of the bytes that hfx reads from local files."""

import io
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pyarrow as pa

from hfx.stores.local import LocalStore


@contextmanager
def bytes_read():
    counts = []

    class Counted(io.FileIO):
        def read(self, size=-1):
            counts.append(len(data := super().read(size)))
            return data

    with mock.patch.object(LocalStore, "open", lambda self, name: Counted(self.locate(name))):
        yield counts


def mixed(count):
    random = np.random.default_rng(0)
    tokens = [random.integers(0, 200, 1 + n % 40, np.int32) for n in range(count)]
    columns = {
        "id": range(count),
        "text": [f"{n}" * (n % 50) if n % 7 else None for n in range(count)],
        "kind": [f"kind {n % 3}" for n in range(count)],
        "tokens": tokens,
        "gaps": [each if n % 5 else each[:0] for n, each in enumerate(tokens)],
        "nested": [
            [{"a": n, "b": ["x"] * (n % 3)}] * (n % 4) if n % 9 else None for n in range(count)
        ],
    }
    return pa.table(columns)

"""Keep down the memory that huge rows take, each several times its size while it is worked on."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Semaphore

import pyarrow as pa

HUGE_ROW_BYTES = 128 << 20
_CORES_FOR_EACH = 4
_TURNS = Semaphore(max(1, (os.cpu_count() or 1) // _CORES_FOR_EACH))


def is_huge(size: int) -> bool:
    return size >= HUGE_ROW_BYTES


@contextmanager
def in_turn(size: int) -> Iterator[None]:
    """Few threads work on huge data at once. They must not wait for other threads meanwhile."""
    if not is_huge(size):
        yield
        return
    with _TURNS:
        pa.default_memory_pool().release_unused()  # Each thread's pool keeps what it has freed.
        yield
        pa.default_memory_pool().release_unused()

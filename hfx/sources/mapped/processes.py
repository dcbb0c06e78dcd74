"""Where a transform runs: in the calling thread, or in processes of this machine."""

import multiprocessing
import os
import pickle
import signal
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from threading import Thread

import pyarrow as pa

from hfx.common.errors import HfxError
from hfx.sources.arrow import Packed
from hfx.sources.mapped.transform import Result, Transform

# In a child, by split.
_transforms: dict[str, Transform] = {}


class Caller:
    """Runs a transform at once."""

    # How many tables may be under way.
    depth = 1

    def submit(self, transform: Transform, table: pa.Table, rows: range) -> "Future[Result]":
        (future := Future[Result]()).set_result(transform(table, rows))
        return future


class _Processes(Caller):
    """Gives each process a table to work on, and one to go on with."""

    def __init__(self, pool: ProcessPoolExecutor, count: int) -> None:
        self._pool, self.depth = pool, 2 * count

    def submit(self, transform: Transform, table: pa.Table, rows: range) -> "Future[Result]":
        return self._pool.submit(_run, transform.split, Packed([table]), rows)


@contextmanager
def caller_for(transforms: Sequence[Transform], count: int | None) -> Iterator[Caller]:
    """Enter it before an export begins, so that no child inherits its locks."""
    if count is None:
        yield Caller()
        return
    # As bytes even for a fork, so that what works here works on every system.
    pool = ProcessPoolExecutor(count, initializer=_start, initargs=(pickle.dumps(transforms),))
    is_done = False
    try:
        pool.submit(int).result()
        yield _Processes(pool, count)
        is_done = True
    except BrokenProcessPool as error:
        raise HfxError(
            "A process that ran the function has died, so nothing was changed. It may have run "
            "out of memory: lower num_proc or batch_size. Without num_proc, its error shows."
        ) from error
    finally:
        pool.shutdown(wait=is_done, cancel_futures=True)


def _start(transforms: bytes) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # The parent reports an interrupt.
    Thread(target=_end_with_parent, daemon=True).start()
    _transforms.update((each.split, each) for each in pickle.loads(transforms))


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _run(split: str, table: Packed, rows: range) -> Result:
    return _transforms[split](table(), rows)

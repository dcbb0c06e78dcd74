"""The threads of one process. Arrow, the codecs and the hashes all release the GIL."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import cache
from threading import Event, Lock, Semaphore
from typing import TypeVar

from hfx.common.errors import StoppedError

Item = TypeVar("Item")
Result = TypeVar("Result")

_REQUESTS_AT_ONCE = 16


@cache
def io_pool() -> ThreadPoolExecutor:
    """The threads that wait for disks and networks. They start only as they are needed."""
    return ThreadPoolExecutor(1024, thread_name_prefix="hfx-io")


if hasattr(os, "register_at_fork"):  # Threads do not survive a fork.
    os.register_at_fork(after_in_child=io_pool.cache_clear)


def map_io(request: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Make some requests at once. After an error, none is still running."""
    results: list[Result] = []
    running: deque[Future[Result]] = deque()
    try:
        for item in items:
            running.append(io_pool().submit(request, item))
            if len(running) == _REQUESTS_AT_ONCE:
                results.append(running.popleft().result())
        return results + [future.result() for future in running]
    finally:
        wait(running)


class CorePool:
    """Gives each running task one core, and lends the idle cores to the tasks that remain."""

    def __init__(self, cores: int = 1, stop: Event | None = None) -> None:
        self.cores = cores
        self.stop = stop or Event()
        self._free = Semaphore(cores)
        self._lock = Lock()
        self._busy = 0
        self._helpers = ThreadPoolExecutor(cores, thread_name_prefix="hfx-helper")

    def close(self) -> None:
        self._helpers.shutdown(wait=False, cancel_futures=True)

    def check(self) -> None:
        if self.stop.is_set():
            raise StoppedError

    @contextmanager
    def core(self) -> Iterator[None]:
        """Hold a core. A task lets go of it while it only waits for the disk or the network."""
        with self._free:
            self._count(+1)
            try:
                self.check()
                yield
            finally:
                self._count(-1)

    def map(
        self,
        function: Callable[[Item], Result],
        items: Iterable[Item],
        is_huge: Callable[[Item], bool] = lambda item: False,
    ) -> Iterator[Result]:
        """Like the built-in, but works a few items ahead while cores are idle and none is huge.

        Even with none idle, a helper does the work: Arrow sets up scratch memory for each thread
        that needs it, and there are half as many helpers as tasks. So `function` must not map.
        """
        ahead: deque[Future[Result]] = deque()
        try:
            for item in items:
                self.check()
                if self.cores > 1:
                    ahead.append(self._helpers.submit(function, item))
                else:
                    yield function(item)
                must_wait = is_huge(item)
                del item
                while ahead and (must_wait or len(ahead) > self._depth() or ahead[0].done()):
                    yield ahead.popleft().result()
            while ahead:
                yield ahead.popleft().result()
        finally:
            for future in ahead:
                future.cancel()

    def _count(self, change: int) -> None:
        with self._lock:
            self._busy += change

    def _depth(self) -> int:
        busy = max(1, self._busy)
        return -(-self.cores // busy) if busy < self.cores else 0

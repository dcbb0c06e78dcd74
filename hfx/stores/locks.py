"""Locks by which the writers of one store take turns, and see who is still running."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from hfx.common.progress import log

TURN = "lock"
_POLL_SECONDS = 0.03
_PATIENCE_SECONDS = 10


@dataclass(frozen=True)
class Locks:
    """Lock files in one folder. Where the file system has no locks, nobody ever holds one."""

    folder: Path
    prefix: str = ""

    @contextmanager
    def held(self, name: str) -> Iterator[bool]:
        """Wait for a lock. Yields False if there are no locks here."""
        try:
            lock = self._acquire(name, _PATIENCE_SECONDS)
        except Timeout:
            log.info("Waiting for the lock %s.", self._path(name))
            lock = self._acquire(name, float("inf"))
        try:
            yield lock is not None
        finally:
            self._release(name, lock)

    def is_held(self, name: str) -> bool:
        """Asking also removes the file that a killed holder has left."""
        try:
            if self._path(name).exists():
                self._release(name, self._acquire(name, 0))
        except Timeout:
            return True
        return False

    def _path(self, name: str) -> Path:
        return self.folder / f"{self.prefix}{name}"

    def _acquire(self, name: str, timeout: float) -> FileLock | None:
        # All who may write to the folder must be able to lock it.
        lock = FileLock(self._path(name), mode=0o666, fallback_to_soft=False)
        for _ in range(3):
            try:
                lock.acquire(timeout, _POLL_SECONDS)
            except Timeout:
                raise
            except FileNotFoundError:  # A writer that left has just removed the empty folder.
                continue
            except OSError as error:
                log.info("Going on without the lock %s: %s", self._path(name), error)
                break
            return lock
        return None

    def _release(self, name: str, lock: FileLock | None) -> None:
        with suppress(OSError):  # Windows refuses, and there the release removes it.
            self._path(name).unlink()
        if lock:
            lock.release()

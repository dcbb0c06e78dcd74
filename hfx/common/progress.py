"""Tell what is going on: decisions go to the log, and bytes to progress bars."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Lock

from datasets.utils import tqdm

log = logging.getLogger("hfx")


@contextmanager
def progress(title: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """`datasets.disable_progress_bars()` turns the bar off."""
    lock = Lock()
    with tqdm(desc=title, total=total or None, unit="B", unit_scale=True) as bar:

        def advance(count: int) -> None:
            with lock:  # The total is an estimate, which the bar must not pass.
                bar.update(min(count, total - bar.n) if total else count)

        yield advance
        if total and bar.n < 0.8 * total:  # The pass was given up, and another bar follows.
            bar.leave = False
        elif total:
            advance(total)

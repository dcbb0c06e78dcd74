"""Decide what a failed export leaves behind."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from hfx.common.errors import BadLineError, DiskFullError, HfxError, OutageError, StartAgainError
from hfx.pipeline.commit import Transaction
from hfx.pipeline.journal import Journal
from hfx.pipeline.runner import Runner

# After an error, this much finished work is kept for the next run rather than rolled back.
_WORTH_KEEPING = 1 << 30


@contextmanager
def undone_on_failure(
    transaction: Transaction, runner: Runner, journal: Journal | None = None
) -> Iterator[None]:
    """Roll back, unless running again can use what is finished, or a task may still write."""
    try:
        yield
    except BaseException as error:
        lost = transaction.lost_race() if isinstance(error, HfxError) else None
        finished_bytes = journal.finished_bytes if journal else 0
        if runner.is_quiet and (lost or not _is_worth_keeping(finished_bytes, error)):
            with suppress(HfxError):
                transaction.withdraw()
                if journal:
                    journal.clear(transaction.ended, consulted=False)
        if lost and not isinstance(error, StartAgainError):
            raise lost from None
        raise


def _is_worth_keeping(finished_bytes: int, error: BaseException) -> bool:
    if isinstance(error, BadLineError) or not isinstance(error, Exception):  # Or an interrupt.
        return finished_bytes > 0
    is_large = finished_bytes >= _WORTH_KEEPING
    is_useless = isinstance(error, DiskFullError | StartAgainError)
    return (is_large and not is_useless) or isinstance(error, OutageError)

"""Repeat a request that failed for a reason that may pass."""

import random
import time
from collections.abc import Callable
from typing import TypeVar

from hfx.common.errors import OutageError
from hfx.common.progress import log

FIRST_WAIT = 0.5
_ATTEMPTS = 4
# Some writer wins each round, so a conflict is worth many more attempts than an outage.
CONFLICTS = 100

Result = TypeVar("Result")


def backoff(attempt: int) -> float:
    """Seconds to wait. The jitter keeps workers that failed together from returning together."""
    return float(FIRST_WAIT * 2**attempt * random.uniform(1, 1.25))


def wait_turn(conflicts: int) -> None:
    """Writers that met spread out over a span that doubles, up to 16 times the first wait."""
    time.sleep(random.uniform(0, FIRST_WAIT * 2 ** min(conflicts, 4)))


def retried(call: Callable[[], Result]) -> Result:
    for attempt in range(_ATTEMPTS - 1):
        try:
            return call()
        except OutageError as error:
            log.info("%s Trying again.", error)
            time.sleep(backoff(attempt))
    return call()

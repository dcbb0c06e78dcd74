"""Repeat a request that failed for a reason that may pass."""

import random
import time
from collections.abc import Callable
from typing import TypeVar

from hfx.common.errors import OutageError
from hfx.common.progress import log

FIRST_WAIT = 0.5
_ATTEMPTS = 4

Result = TypeVar("Result")


def backoff(attempt: int) -> float:
    """Seconds to wait. The jitter keeps workers that failed together from returning together."""
    return float(FIRST_WAIT * 2**attempt * random.uniform(1, 1.25))


def retried(call: Callable[[], Result]) -> Result:
    for attempt in range(_ATTEMPTS - 1):
        try:
            return call()
        except OutageError as error:
            log.info("%s Trying again.", error)
            time.sleep(backoff(attempt))
    return call()

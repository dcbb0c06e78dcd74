"""Call the Hub with retries, and explain its refusals."""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from typing import Any

from hfx.common.errors import HfxError, MissingError, OutageError
from hfx.common.progress import log
from hfx.stores.retries import Result, backoff
from hfx.stores.secrets import scrub

ATTEMPTS = 8
_LONGEST_WAIT = 3600  # The limit on commits is counted by the hour.
_RETRIED = {408, 409, 412, 429}
_NETWORK_ERRORS = {
    "ChunkedEncodingError",
    "ConnectionError",
    "Timeout",
    "TimeoutError",
    "TransportError",
}


def retried(call: Callable[[], Result], *, connected: bool = True) -> Result:
    """Repeat `call` while the Hub is busy. It must be safe to repeat.

    A Hub that has not been `connected` to yet is more likely a wrong address than an outage.
    """
    for attempt in range(ATTEMPTS - 1):
        try:
            return call()
        except Exception as error:
            if not _may_pass(error) or (attempt and not connected and not status_of(error)):
                raise
            log.info("The Hub failed (%s): trying again.", status_of(error) or type(error).__name__)
            time.sleep(min(_requested_wait(error) or backoff(attempt), _LONGEST_WAIT))
    return call()


@contextmanager
def explained(where: str, token: object) -> Iterator[None]:
    try:
        yield
    except HfxError:
        raise
    except Exception as error:
        # Not chained: the library's own error holds the request, with its token.
        raise _explain(error, where, scrub(error, {"token": token})) from None


def status_of(error: BaseException) -> int | None:
    return getattr(_response(error), "status_code", None)


def _explain(error: Exception, where: str, detail: str) -> HfxError:
    status = status_of(error)
    if status == 401:
        return HfxError(
            f"The Hub did not accept the credentials for {where}: the token is missing or wrong, "
            "or the repository does not exist. Run `hf auth login`, or pass token=."
        )
    if status == 403:
        return HfxError(f"The token has no write access to {where}. ({detail})")
    if status == 404 or isinstance(error, FileNotFoundError):
        return MissingError(f"{where} does not exist, or the token may not see it.")
    if _may_pass(error):
        return OutageError(f"The Hub failed or cannot be reached for {where}. ({detail})")
    return HfxError(f"The Hub refused the request for {where}. ({detail})")


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _response(error: BaseException) -> Any:
    responses = (getattr(cause, "response", None) for cause in _causes(error))
    return next((response for response in responses if response is not None), None)


def _may_pass(error: BaseException) -> bool:
    if status := status_of(error):
        return status in _RETRIED or (status >= 500 and status != 501)
    # By name, because the client has used three HTTP libraries.
    kinds = {kind.__name__ for cause in _causes(error) for kind in type(cause).__mro__}
    return bool(kinds & _NETWORK_ERRORS)


def _requested_wait(error: BaseException) -> float | None:
    headers = getattr(_response(error), "headers", {})
    if after := headers.get("Retry-After"):
        with suppress(ValueError):
            return max(float(after), 0.01)
        with suppress(ValueError):
            return max(parsedate_to_datetime(after).timestamp() - time.time(), 0.01)
    reset = re.search(r"\bt=(\d+)", headers.get("RateLimit", ""))
    return float(reset[1]) if reset and status_of(error) == 429 else None

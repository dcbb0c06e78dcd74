"""Call the Hub with retries, and explain its refusals."""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from typing import Any

from hfx.common.errors import HfxError, MissingError, OutageError
from hfx.common.progress import log
from hfx.stores.retries import CONFLICTS, Result, backoff, wait_turn
from hfx.stores.secrets import scrub

ATTEMPTS = 8
_LONGEST_WAIT = 3600  # The limit on commits is counted by the hour.
_CONFLICT, _BUSY = {409, 412}, {408, 429}
# By name, because the client has used three HTTP libraries.
_NETWORK_ERRORS = {
    "ChunkedEncodingError",
    "ConnectionError",
    "JSONDecodeError",  # The client parses some replies before it looks at their status.
    "Timeout",
    "TimeoutError",
    "TransportError",
}
# Xet's client tells what happened only in words.
_XET_ERROR = re.compile(r"Data processing error|CAS (service|client) error", re.IGNORECASE)
_XET_STATUS = re.compile(r"HTTP status \w+ error \((\d{3})")


def retried(call: Callable[[], Result], *, connected: bool = True) -> Result:
    """Repeat `call` while the Hub is busy or other writers are faster. It must be safe to repeat.

    A Hub that has not been `connected` to yet is more likely a wrong address than an outage.
    """
    failures = conflicts = 0
    while True:
        try:
            return call()
        except Exception as error:
            status = status_of(error)
            if status in _CONFLICT and conflicts < CONFLICTS:
                log.info("Another writer has committed to the Hub first: trying again.")
                wait_turn(conflicts)
                conflicts += 1
                continue
            attempts = ATTEMPTS if connected or status else 2
            if not _may_pass(error) or _is_offline(error) or failures + 1 >= attempts:
                raise
            log.info("The Hub failed (%s): trying again.", status or type(error).__name__)
            time.sleep(min(_requested_wait(error) or backoff(failures), _LONGEST_WAIT))
            failures += 1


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
    if _is_offline(error):
        return OutageError(f"{where} cannot be reached in offline mode. Unset HF_HUB_OFFLINE.")
    if "GatedRepoError" in _kinds(error):
        return HfxError(
            f"{where} is gated. Ask for access on its page on the Hub, and use a token of that "
            "account which may read gated repositories: run `hf auth login`, or pass token=."
        )
    if status == 401:
        return HfxError(
            f"The Hub did not accept the credentials for {where}: the token is missing or wrong, "
            "or the repository does not exist. Run `hf auth login`, or pass token=."
        )
    if status == 403:
        request = _response(error).request
        reads = request.method in ("GET", "HEAD") or "/paths-info" in str(request.url)
        access = "read" if reads and "xet-write-token" not in str(request.url) else "write"
        return HfxError(f"The token has no {access} access to {where}. ({detail})")
    if status == 404 or isinstance(error, FileNotFoundError):
        return MissingError(f"{where} does not exist, or the token may not see it.")
    if status in _CONFLICT:
        return OutageError(f"Other writers keep changing {where}. Run again. ({detail})")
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


def _kinds(error: BaseException) -> set[str]:
    return {kind.__name__ for cause in _causes(error) for kind in type(cause).__mro__}


def _is_offline(error: BaseException) -> bool:
    return "OfflineModeIsEnabled" in _kinds(error)


def _may_pass(error: BaseException) -> bool:
    if status := status_of(error):
        return _is_busy(status)
    if match := _XET_STATUS.search(str(error)):
        # Xet's own token lasts minutes, and each attempt gets a new one.
        is_expired = match[1] == "401" and "xet-write-token" not in str(error)
        return is_expired or _is_busy(int(match[1]))
    return bool(_kinds(error) & _NETWORK_ERRORS or _XET_ERROR.search(str(error)))


def _is_busy(status: int) -> bool:
    return status in _BUSY or (status >= 500 and status != 501)


def _requested_wait(error: BaseException) -> float | None:
    headers = getattr(_response(error), "headers", {})
    if after := headers.get("Retry-After"):
        with suppress(ValueError):
            return max(float(after), 0.01)
        with suppress(ValueError):
            return max(parsedate_to_datetime(after).timestamp() - time.time(), 0.01)
    reset = re.search(r"\bt=(\d+)", headers.get("RateLimit", ""))
    return float(reset[1]) if reset and status_of(error) == 429 else None

"""What the remote stores share about requests: retries, secrets and reading ahead."""

import logging
import os
import random
import re
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping

from fsspec.spec import AbstractBufferedFile

from hfx.common.errors import OutageError
from hfx.common.progress import log
from hfx.common.threads import Result
from hfx.stores.compat import HUB_LOGGERS, GrowingCache

FIRST_WAIT = 0.5
_ATTEMPTS = 4
_COLLISIONS = 100
# A longer wait would look like a hang.
_QUIET_SECONDS = 10
_SECRET_NAME = re.compile("key|secret|token|pass|credential|auth|connection_string", re.IGNORECASE)
_SIGNED_QUERY = re.compile(r"\?[^\s'\"]*signature=[^\s'\"]*", re.IGNORECASE)
_SECRET_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "HF_TOKEN")


class TransientError(OutageError):
    """A request has failed, and may succeed if it is repeated."""

    def __init__(self, message: str, attempts: int = _ATTEMPTS, wait: float | None = None) -> None:
        """`wait` is the number of seconds that the server asks for."""
        super().__init__(message)
        self.attempts, self.wait = attempts, wait


class CollisionError(TransientError):
    """A request has met another writer's. One wins each round, so it is worth many attempts."""

    def __init__(self, where: str) -> None:
        super().__init__(f"Other writers keep changing {where}. Run again.", _COLLISIONS)


def retried(call: Callable[[], Result]) -> Result:
    """Repeat `call` while it raises a TransientError. It must be safe to repeat."""
    failures: Counter[type] = Counter()
    while True:
        try:
            return call()
        except TransientError as error:
            count = failures[type(error)]
            if count + 1 >= error.attempts:
                raise OutageError(str(error)) from None  # No loop around this one repeats it.
            is_collision = isinstance(error, CollisionError)
            wait = error.wait or (_spread(count) if is_collision else _backoff(count))
            cause = "Another writer came first." if is_collision else error
            tell = log.warning if error.wait or wait > _QUIET_SECONDS else log.info
            tell("%s Trying again in %.0f s.", cause, wait)
            time.sleep(wait)
            failures[type(error)] += 1


def _backoff(attempt: int) -> float:
    """Seconds to wait. The jitter keeps workers that failed together from returning together."""
    return float(FIRST_WAIT * 2 ** min(attempt, 7) * random.uniform(1, 1.25))


def _spread(collisions: int) -> float:
    """Writers that met spread out over a span that doubles, up to 16 times the first wait."""
    return random.uniform(0, FIRST_WAIT * 2 ** min(collisions, 4))


def without_credentials(text: str) -> str:
    """Drop passwords and signatures from the URLs in `text`."""
    text = re.sub(r"(?<=://)([^/:@\s]*):[^/\s]*@", r"\1:***@", text)
    return re.sub(r"(\bhttps?://[^\s?'\"]*)\?[^\s'\"]*", r"\1", text)


def scrub(error: BaseException, options: Mapping[str, object]) -> str:
    """The text of a library's error, which may quote what it was given."""
    text = without_credentials(str(error)).strip() or type(error).__name__
    text = re.sub(r"\?[\w.%-]+=[^\s'\"]*", "", text)  # Some quote a URL without its host.
    secrets = [*_secrets(options), *(os.environ.get(name, "") for name in _SECRET_VARIABLES)]
    for secret in sorted(filter(None, secrets), key=len, reverse=True):
        text = re.sub(rf"(?<![A-Za-z0-9]){re.escape(secret)}(?![A-Za-z0-9])", "***", text)
    return " ".join(text.split())


def _secrets(options: Mapping[str, object]) -> Iterator[str]:
    for name, given in options.items():
        if isinstance(given, Mapping):
            yield from _secrets(given)
        elif isinstance(given, str) and _SECRET_NAME.search(name):
            yield given


def _drop_signatures(record: logging.LogRecord) -> bool:
    """A signed link opens a private file to whoever reads the log. Other URLs stay whole."""
    message, count = _SIGNED_QUERY.subn("", record.getMessage())
    if count:
        record.msg, record.args = message, ()
    return True


for _name in HUB_LOGGERS:
    logging.getLogger(_name).addFilter(_drop_signatures)


class RangeFile(AbstractBufferedFile):  # type: ignore[misc]
    """A file to seek in, made of a function that gives a range of bytes."""

    def __init__(self, name: str, size: int, fetch: Callable[[int, int], bytes]) -> None:
        super().__init__(None, name, size=size, cache_type="none")
        self.details = {"name": name, "size": size, "type": "file"}
        self.cache = GrowingCache(fetch, size)

"""Call the Hub, for repositories and buckets alike: retries, refusals, downloads and uploads."""

import re
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from email.utils import parsedate_to_datetime
from functools import partial
from pathlib import Path
from threading import Event, Thread
from typing import Any
from urllib.parse import urljoin, urlsplit

from huggingface_hub import HfApi, constants, get_hf_file_metadata, get_session, get_token
from huggingface_hub.constants import HF_HOME
from huggingface_hub.errors import EntryNotFoundError
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

from hfx.common.errors import HfxError, MissingError, OutageError, StoppedError
from hfx.common.progress import log
from hfx.common.text import fingerprint
from hfx.stores import compat
from hfx.stores.base import Upload, UploadReceipt, exactly
from hfx.stores.local import LocalStore
from hfx.stores.requests import CONFLICTS, RangeFile, Result, backoff, scrub, wait_turn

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


_TIMEOUT = 30
_LINK_REFUSED = {400, 401, 403, 404, 410}


@dataclass(frozen=True)
class Login:
    """Fixed by the caller, so that the workers of a cluster need no settings of their own."""

    endpoint: str
    token: str | bool = field(repr=False)

    @classmethod
    def of(cls, token: str | bool | None) -> "Login":
        return cls(constants.ENDPOINT, (get_token() if token in (None, True) else token) or False)

    @property
    def api(self) -> Any:
        return HfApi(endpoint=self.endpoint, token=self.token, library_name="hfx")


class HubClient:
    """Remembers where the Hub redirects each file, so that a range is one request to its CDN."""

    def __init__(self, login: Login) -> None:
        self.login = login
        self._links: dict[str, str] = {}
        self._connected = False

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_links": {}}

    def retried(self, call: Callable[[], Result]) -> Result:
        result = retried(call, connected=self._connected)
        self._connected = True
        return result

    def explained(self, where: str) -> AbstractContextManager[None]:
        return explained(where, self.login.token)

    def require_token(self, where: str) -> None:
        if not self.login.token:
            raise HfxError(
                f"Writing to {where} needs a token. Run `hf auth login`, or pass token=."
            )

    def commit_of(self, url: str) -> str | None:
        """The commit that a file's URL stands for now. None if it holds no such file."""
        with suppress(EntryNotFoundError):
            return str(self.retried(lambda: self._metadata(url)).commit_hash)
        return None

    def open(self, url: str, where: str) -> Any:
        with self.explained(where):
            size = self.retried(lambda: self._resolve(url))
        return RangeFile(where, size, partial(self.read_range, url, where=where))

    def read(self, url: str, where: str) -> bytes | None:
        with self.explained(where), suppress(EntryNotFoundError):
            return bytes(self.retried(lambda: self._get(url, {})).content)
        return None

    def read_range(self, url: str, start: int, stop: int, where: str) -> bytes:
        if start >= stop:
            return b""
        with self.explained(where):
            data = self.retried(lambda: self._range(url, start, stop))
        return exactly(data, start, stop, where)

    def _range(self, url: str, start: int, stop: int) -> bytes:
        headers = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        link = self._links.get(url, url)
        try:
            response = self._get(link, headers)
        except Exception as error:
            if link == url or status_of(error) not in _LINK_REFUSED:
                raise
            self._resolve(url)  # The link has expired, or was signed for its first range alone.
            response = self._get(self._links[url], headers)
        self._links[url] = str(response.url)
        return b"" if response.status_code == 416 else bytes(response.content)

    def _resolve(self, url: str) -> int:
        """Learn a file's link, and return its size."""
        metadata = self._metadata(url)
        self._links[url] = urljoin(url, metadata.location)
        return int(metadata.size)

    def _metadata(self, url: str) -> Any:
        plain = {"Accept": "*/*"}  # By default the client asks for Xet's description, not a link.
        return get_hf_file_metadata(
            url, self.login.token, timeout=_TIMEOUT, library_name="hfx", headers=plain
        )

    def _get(self, url: str, headers: dict[str, str]) -> Any:
        at_home = urlsplit(url)[:2] == urlsplit(self.login.endpoint)[:2]
        own = build_hf_headers(token=at_home and self.login.token, library_name="hfx")
        response = get_session().get(url, headers={**own, **headers}, timeout=_TIMEOUT)
        if response.status_code != 416:
            hf_raise_for_status(response)
        return response


def scratch_for(endpoint: str, place: str) -> LocalStore:
    return LocalStore(Path(HF_HOME, "hfx", fingerprint(endpoint, place)))


class HubUpload(Upload):
    """Has a name on disk, because the Hub's fast uploads take only paths."""

    def __init__(self, scratch: Path, where: str, send: Callable[[Path], UploadReceipt]) -> None:
        super().__init__(scratch)
        self._where, self._send = where, send

    def finish(self, stop: Event) -> UploadReceipt:
        """The client cannot be stopped, but no card names the file, so it can be left behind."""
        result: Future[UploadReceipt] = Future()

        def upload() -> None:
            try:
                result.set_result(self._upload())
            except BaseException as error:
                result.set_exception(error)

        try:
            self._file.close()
            Thread(target=upload, daemon=True).start()
            while not wait([result], timeout=0.1).done:
                if stop.is_set():
                    raise StoppedError
            return result.result()
        finally:
            self.discard()

    def _upload(self) -> UploadReceipt:
        if not self._path.exists():  # Removed as a leftover of an export that can no longer commit.
            raise StoppedError(f"Another writer has ended this export to {self._where}. Run again.")
        with compat.without_progress_bars():
            return self._send(self._path)

"""What repositories and buckets on the Hub share: privacy, downloads, uploads and failures."""

import copy
import os
import posixpath
import re
import time
from abc import abstractmethod
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from email.utils import parsedate_to_datetime
from functools import partial
from pathlib import Path
from threading import Event, Lock, Thread
from typing import Any, NamedTuple, TypeVar
from urllib.parse import urljoin, urlsplit

from huggingface_hub import HfApi, constants, get_hf_file_metadata, get_session, get_token
from huggingface_hub.constants import HF_HOME
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

from hfx.common.errors import HfxError, MissingError, OutageError, StoppedError
from hfx.common.text import fingerprint
from hfx.common.threads import Result
from hfx.stores import compat
from hfx.stores.base import Listing, Store, Upload, UploadReceipt, exactly
from hfx.stores.local import LocalStore
from hfx.stores.requests import CollisionError, RangeFile, TransientError, retried, scrub

_ATTEMPTS = 8
_TIMEOUT = 30
_LINK_REFUSED = {400, 401, 403, 404, 410}
_LONGEST_WAIT = 3600  # The limit on commits is counted by the hour.
_SECONDS = {"second": 1, "minute": 60, "hour": 3600}
# That limit shows in no header: "You can retry this action in about 1 hour."
_WAIT_IN_WORDS = re.compile(r"retry [a-z ]*?\b(\d+|an?) (second|minute|hour)")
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


Folder = TypeVar("Folder", bound="HubStore")


class NoEntryError(MissingError):
    """The repository or bucket exists, and has no such file or folder."""


@dataclass(frozen=True)
class Login:
    """Holds only a token that the caller gave, so no pickle has that of the machine."""

    given: str | bool | None = field(repr=False)
    endpoint: str

    @property
    def token(self) -> str | bool:
        """Read for each request, since it may be renewed during a long job."""
        is_implicit = self.given is None and not constants.HF_HUB_DISABLE_IMPLICIT_TOKEN
        return (get_token() if is_implicit or self.given is True else self.given) or False

    @property
    def api(self) -> Any:
        return HfApi(endpoint=self.endpoint, token=self.token, library_name="hfx")


class Link(NamedTuple):
    """Where the Hub redirects a file to."""

    url: str
    size: int
    xet_hash: str | None


class HubStore(Store):
    """A folder in a repository or a bucket."""

    deduplicates = True
    kind: str
    # The arguments that name it to the Hub's client.
    _target: dict[str, str]

    def __init__(self, login: Login, folder: str, private: bool | None) -> None:
        self.folder, self._private = folder, private
        self._client = HubClient(login)

    @property
    def url(self) -> str:  # type: ignore[override]
        return f"{self._root}/{self.folder}" if self.folder else self._root

    def at(self: Folder, name: str) -> Folder:
        other = copy.copy(self)
        inside = posixpath.dirname(self.folder) if name == ".." else self._path(name)
        other.folder = inside.strip("/")
        return other

    def open(self, name: str) -> Any:
        url = self._file_url(name)
        stale = None if self.has_history else self._client.links.get(url)
        size = self._request(partial(self._client.resolve, url, stale), name).size
        return RangeFile(self.locate(name), size, partial(self._read_range, url, name))

    def read(self, name: str) -> bytes | None:
        with suppress(NoEntryError):
            return self._request(partial(self._client.read, self._file_url(name)), name)
        return None

    def read_range(self, name: str, start: int, stop: int) -> bytes:
        return self._read_range(self._file_url(name), name, start, stop)

    def _read_range(self, url: str, name: str, start: int, stop: int) -> bytes:
        request = partial(self._client.read_range, url, start, stop)
        data = self._request(request, name) if start < stop else b""
        return exactly(data, start, stop, self.locate(name))

    def create(self, name: str, workspace: str) -> Upload:
        folder = Path(self.scratch().locate(workspace))
        return HubUpload(folder, self.url, partial(self._upload, name))

    @contextmanager
    def _prepared(self, dry_run: bool) -> Iterator[None]:
        if not (dry_run or self._client.login.token):
            raise HfxError(f"Writing to {self} needs a token. Run `hf auth login`, or pass token=.")
        try:
            is_private, is_new = self._is_private(), False
        except MissingError:
            is_private, is_new = self._private is not False, True
        if is_new and not dry_run:
            self._create(is_private)
            is_private = self._is_private()  # Another writer may have created it first.
        if self._private and not is_private:
            raise HfxError(
                f"The {self.kind} of {self} is public, and private=True applies only to a new one. "
                "Make it private in its settings on the Hub, or choose another name."
            )
        if is_private and (is_new or self._private is False):
            created = "would be created as" if dry_run else "was created as"
            state = created if is_new else "stays"
            self.notes = [
                f"The {self.kind} {state} private. To publish it, change its visibility in its "
                "settings on the Hub. A new one is public with private=False (--no-private)."
            ]
        yield

    def _scratch_for(self, place: str) -> LocalStore:
        """Rows pass through it, so only the user may read it."""
        folder = Path(HF_HOME, "hfx", fingerprint(self._client.login.endpoint, place))
        return LocalStore(folder, frozenset([None]))

    def _path(self, name: str) -> str:
        return posixpath.join(self.folder, name)

    def _inside(self, tree: Listing, depth: int | None) -> Listing:
        """The files of this folder, out of those that the Hub lists by their whole paths."""
        prefix = self._path("")
        names = {path.removeprefix(prefix): tree[path] for path in tree if path.startswith(prefix)}
        return {name: info for name, info in names.items() if not depth or name.count("/") < depth}

    def _request(self, call: Callable[[], Result], name: str = "") -> Result:
        return self._client.request(call, self.locate(name))

    def _call(self, method: str, **arguments: Any) -> Any:
        """A method of the Hub's client, for this repository or bucket."""

        def request() -> Any:
            result = getattr(self._client.login.api, method)(**self._target, **arguments)
            return list(result) if isinstance(result, Iterator) else result

        return self._request(request)

    @property
    @abstractmethod
    def _root(self) -> str:
        """The URL without the folder."""

    @abstractmethod
    def _file_url(self, name: str) -> str: ...

    @abstractmethod
    def _is_private(self) -> bool: ...

    @abstractmethod
    def _create(self, private: bool) -> None: ...

    @abstractmethod
    def _upload(self, name: str, path: Path) -> UploadReceipt: ...


class HubClient:
    """Remembers where the Hub redirects each file, so that a range is one request to its CDN."""

    def __init__(self, login: Login) -> None:
        self.login = login
        self.links: dict[str, Link] = {}
        # Also by process, since a fork inherits the locks that other threads hold.
        self._resolving: dict[tuple[int, str], Lock] = {}
        self._has_connected = False

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "links": {}, "_resolving": {}}

    def request(self, call: Callable[[], Result], where: str) -> Result:
        """Repeat `call` while the Hub is busy or other writers are faster, and explain the rest."""

        def attempt() -> Result:
            try:
                return call()
            except HfxError:
                raise
            except Exception as error:
                # Not chained: the library's own error holds the request, with its token.
                raise self._explain(error, where) from None

        result = retried(attempt)
        self._has_connected = True
        return result

    def read(self, url: str) -> bytes:
        return bytes(self._get(url, {}).content)

    def read_range(self, url: str, start: int, stop: int) -> bytes:
        headers = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        link = self.resolve(url)
        try:
            response = self._get(link.url, headers)
        except Exception as error:
            if link.url == url or _status_of(error) not in _LINK_REFUSED:
                raise
            response = self._get(self.resolve(url, stale=link).url, headers)
        return b"" if response.status_code == 416 else bytes(response.content)

    def resolve(self, url: str, stale: Link | None = None) -> Link:
        """One call for all threads. It names no range, as the link would serve only that one."""
        with self._resolving.setdefault((os.getpid(), url), Lock()):
            if self.links.get(url, stale) is stale:
                found = self.metadata(url)
                xet_hash = found.xet_file_data and found.xet_file_data.file_hash
                self.links[url] = Link(urljoin(url, found.location), int(found.size), xet_hash)
            return self.links[url]

    def validate(self, card: bytes) -> None:
        """The client's own check hides the status of a reply that is not JSON."""
        url = f"{self.login.endpoint}/api/validate-yaml"
        body = {"content": card.decode(errors="replace"), "repoType": "dataset"}
        headers = build_hf_headers(token=self.login.token, library_name="hfx")
        hf_raise_for_status(get_session().post(url, json=body, headers=headers, timeout=_TIMEOUT))

    def metadata(self, url: str) -> Any:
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

    def _explain(self, error: Exception, where: str) -> HfxError:
        status, kinds = _status_of(error), _kinds(error)
        detail = scrub(error, {"token": self.login.token})
        if "OfflineModeIsEnabled" in kinds:
            return OutageError(f"{where} cannot be reached in offline mode. Unset HF_HUB_OFFLINE.")
        if "GatedRepoError" in kinds:
            return HfxError(
                f"{where} is gated. Ask for access on its page on the Hub, and use a token of that "
                "account which may read gated repositories: run `hf auth login`, or pass token=."
            )
        if status == 401:
            return HfxError(
                f"The Hub did not accept the credentials for {where}: the token is missing or "
                "wrong, or the repository does not exist. Run `hf auth login`, or pass token=."
            )
        if status == 403:
            request = _response(error).request
            reads = request.method in ("GET", "HEAD") or "/paths-info" in str(request.url)
            access = "read" if reads and "xet-write-token" not in str(request.url) else "write"
            return HfxError(f"The token has no {access} access to {where}. ({detail})")
        if status == 404 or isinstance(error, FileNotFoundError):
            missing = NoEntryError if "EntryNotFoundError" in kinds else MissingError
            return missing(f"{where} does not exist, or the token may not see it.")
        if status in _CONFLICT:
            return CollisionError(where)
        if not _may_pass(error):
            return HfxError(f"The Hub refused the request for {where}. ({detail})")
        # A Hub that has never answered is more likely a wrong address than an outage.
        attempts = _ATTEMPTS if self._has_connected or status else 2
        problem = "limits the rate of requests" if status == 429 else "failed or cannot be reached"
        wait = min(max(_requested_waits(error), default=0), _LONGEST_WAIT)
        return TransientError(f"The Hub {problem} for {where}. ({detail})", attempts, wait)


class HubUpload(Upload):
    """Has a name on disk, because the Hub's fast uploads take only paths."""

    def __init__(self, scratch: Path, where: str, send: Callable[[Path], UploadReceipt]) -> None:
        super().__init__(scratch)
        self._where, self._send = where, send
        with suppress(OSError):  # Some mounts give all files one mode.
            self._path.chmod(0o600)

    def finish(self, stop: Event) -> UploadReceipt:
        """The client cannot be stopped. Nothing refers to the file yet, so it is left behind."""
        result: Future[UploadReceipt] = Future()

        def upload() -> None:
            try:
                with compat.without_progress_bars():
                    receipt = self._send(self._path)
                result.set_result(receipt)
            except BaseException as error:
                result.set_exception(error)

        try:
            self._file.close()
            if not self._path.exists():  # A leftover of an export that can no longer commit.
                problem = f"Another writer has ended this export to {self._where}."
                raise StoppedError(f"{problem} Run again.")
            Thread(target=upload, daemon=True).start()
            while not wait([result], timeout=0.1).done:
                if stop.is_set():
                    raise StoppedError
            return result.result()
        finally:
            self.discard()


def _status_of(error: BaseException) -> int | None:
    return getattr(_response(error), "status_code", None)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _response(error: BaseException) -> Any:
    responses = (getattr(cause, "response", None) for cause in _causes(error))
    return next((response for response in responses if response is not None), None)


def _kinds(error: BaseException) -> set[str]:
    return {kind.__name__ for cause in _causes(error) for kind in type(cause).__mro__}


def _may_pass(error: BaseException) -> bool:
    if status := _status_of(error):
        return _is_busy(status)
    if match := _XET_STATUS.search(str(error)):
        # Xet's own token lasts minutes, and each attempt gets a new one.
        is_expired = match[1] == "401" and "xet-write-token" not in str(error)
        return is_expired or _is_busy(int(match[1]))
    return bool(_kinds(error) & _NETWORK_ERRORS or _XET_ERROR.search(str(error)))


def _is_busy(status: int) -> bool:
    return status in _BUSY or (status >= 500 and status != 501)


def _requested_waits(error: BaseException) -> Iterator[float]:
    headers = getattr(_response(error), "headers", {})
    if after := headers.get("Retry-After"):
        with suppress(ValueError):
            yield max(float(after), 0.01)
        with suppress(ValueError):
            yield max(parsedate_to_datetime(after).timestamp() - time.time(), 0.01)
    if _status_of(error) == 429:
        yield from map(float, re.findall(r"\bt=(\d+)", headers.get("RateLimit", "")))
        for count, unit in _WAIT_IN_WORDS.findall(str(error).lower()):
            yield (int(count) if count.isdigit() else 1) * _SECONDS[unit]

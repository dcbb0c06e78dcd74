"""Download from repositories and buckets by URL, which costs none of the Hub's few API calls."""

from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from urllib.parse import urljoin, urlsplit

from huggingface_hub import HfApi, constants, get_hf_file_metadata, get_session, get_token
from huggingface_hub.errors import EntryNotFoundError
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

from hfx.common.errors import HfxError
from hfx.stores import hub_calls
from hfx.stores.ranges import RangeFile, exactly
from hfx.stores.retries import Result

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
        result = hub_calls.retried(call, connected=self._connected)
        self._connected = True
        return result

    def explained(self, where: str) -> AbstractContextManager[None]:
        return hub_calls.explained(where, self.login.token)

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
            if link == url or hub_calls.status_of(error) not in _LINK_REFUSED:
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

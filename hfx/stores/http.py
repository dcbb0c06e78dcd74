"""Files on a web server, to read from."""

import mmap
import re
import tempfile
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from functools import lru_cache
from threading import Lock
from typing import Any, NamedTuple, NoReturn
from urllib.parse import quote

from fsspec.asyn import sync

from hfx.common.errors import HfxError, MissingError, explained
from hfx.common.text import fingerprint
from hfx.common.threads import Result, map_io
from hfx.stores.base import FileInfo, Listing, Range, exactly
from hfx.stores.remote import Details, FsspecStore
from hfx.stores.requests import RangeFile

_KEPT_DOWNLOADS = 16
_BLOCK = 1 << 20


class _Probe(NamedTuple):
    """What the reply to a request for one byte tells of a file."""

    size: int | None
    has_ranges: bool
    etag: str
    modified: str


class HttpStore(FsspecStore):
    """The query of the URL, such as a signature, goes with each request and is never shown."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        url, _, self._query = url.partition("#")[0].partition("?")
        super().__init__(url, options)
        # A signature holds only for the URL as it was spelled, and so does one in a redirect.
        self.options["encoded"] = True
        self._add_option("client_kwargs", requote_redirect_url=False, trust_env=True)
        self._downloads = _Downloads()

    def _prepared(self, dry_run: bool) -> NoReturn:
        raise HfxError(f"{self} can only be read. Choose another destination.")

    def files(self, depth: int | None = None) -> Listing:
        """The files that the server's index pages link to."""
        if "=" in self._query:  # It names one file: fail if that is missing or refused.
            self._probe("")
        if self._query:  # Otherwise the "?" may be a glob's.
            return {}
        with self._explained():
            found = self._walk(self._path(), depth)
            names = [path.removeprefix(f"{self._path()}/") for path, _ in found]
        infos = zip(names, map_io(self.info, names), strict=True)
        return {name: info for name, info in infos if info}

    def info(self, name: str) -> FileInfo | None:
        with suppress(MissingError):
            probe = self._probe(name)
            size = len(self._downloaded(name)) if probe.size is None else probe.size
            is_exact = probe.etag and not probe.etag.startswith("W/")
            version = fingerprint(probe.etag, self._query) if is_exact else ""
            return FileInfo(size, f"{size}-{probe.etag or probe.modified}", version)
        return None

    def open(self, name: str) -> Any:
        if self._url(name) not in self._downloads.urls:
            size, has_ranges, *_ = self._probe(name)
            if has_ranges and size is not None:
                return RangeFile(self.locate(name), size, lambda *at: self.read_range(name, *at))
        whole = self._downloaded(name)
        return RangeFile(self.locate(name), len(whole), lambda start, stop: whole[start:stop])

    def read(self, name: str) -> bytes | None:
        with suppress(MissingError):
            return bytes(self._get(name, None, lambda response: response.read()))
        return None

    def read_range(self, name: str, start: int, stop: int) -> bytes:
        async def part(response: Any) -> bytes | None:
            if response.status == 416:
                return b""
            return await response.read() if _is_range(response) else None

        if start >= stop:
            return b""
        is_here = self._url(name) in self._downloads.urls
        if is_here or (data := self._get(name, (start, stop), part)) is None:
            data = self._downloaded(name)[start:stop]
        return exactly(data, start, stop, self.locate(name))

    def _list(self, folder: str) -> list[Details]:
        """Index pages also link to themselves, to what is above, and to other orders of rows."""
        page = _escaped(f"{folder}/")
        names = {link.removeprefix(page) for link in self._fs.ls(page, detail=False)}
        return [
            {"name": f"{folder}/{name}", "type": "directory" if name.endswith("/") else "file"}
            for name in (name.removeprefix("./") for name in names)
            if re.fullmatch(r"[^?#]+", name) and "://" not in name and not name.startswith("..")
        ]

    def _probe(self, name: str) -> _Probe:
        """By GET, since a signed URL is refused for HEAD."""

        async def probe(response: Any) -> _Probe:
            if response.url.path.endswith("/") and response.content_type == "text/html":
                raise MissingError(f"{self.locate(name)} is a folder.")
            headers, size = response.headers, None
            if response.status == 416:
                size = "0"
            elif _is_range(response):
                size = headers.get("Content-Range", "").rpartition("/")[2]
            elif response.status == 200 and not _is_encoded(response):
                size = headers.get("Content-Length")
            stamps = headers.get("ETag", ""), headers.get("Last-Modified", "")
            return _Probe(
                int(size) if size and size.isdigit() else None, _is_range(response), *stamps
            )

        return self._get(name, (0, 1), probe)

    def _downloaded(self, name: str) -> mmap.mmap | bytes:
        """Where the server has no ranges, the whole file is kept in a nameless one."""

        async def save(response: Any) -> mmap.mmap | bytes:
            with tempfile.TemporaryFile() as file:
                async for block in response.content.iter_chunked(_BLOCK):
                    with explained(tempfile.gettempdir()):
                        file.write(block)
                        file.flush()
                return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if file.tell() else b""

        return self._downloads.get(self._url(name), lambda: self._get(name, None, save))

    def _url(self, name: str) -> str:
        return f"{self._path(name)}?{self._query}" if self._query else self._path(name)

    def _get(
        self, name: str, span: Range | None, read: Callable[[Any], Awaitable[Result]]
    ) -> Result:
        async def request(fs: Any) -> Result:
            headers = {**fs.kwargs.get("headers", {}), "Accept-Encoding": "identity"}
            if span:
                headers["Range"] = f"bytes={span[0]}-{span[1] - 1}"
            session, arguments = await fs.set_session(), {**fs.kwargs, "headers": headers}
            url = fs.encode_url(_escaped(self._url(name)))
            async with session.get(url, **arguments) as response:
                if response.status != 416:
                    response.raise_for_status()
                return await read(response)

        result: Result = self._request(lambda: sync(self._fs.loop, request, self._fs), name)
        return result


class _Downloads:
    """The last few whole files. Threads that want the same one wait for one download."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._slot: Callable[[str], tuple[Lock, list[mmap.mmap | bytes]]]
        self._slot = lru_cache(_KEPT_DOWNLOADS)(lambda url: (Lock(), []))
        self.urls: set[str] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Downloads, ()

    def get(self, url: str, download: Callable[[], mmap.mmap | bytes]) -> mmap.mmap | bytes:
        with self._lock:
            self.urls.add(url)
            lock, held = self._slot(url)
        with lock:
            if not held:
                held.append(download())
        return held[0]


def _is_encoded(response: Any) -> bool:
    return response.headers.get("Content-Encoding", "") not in ("", "identity")


def _is_range(response: Any) -> bool:
    return response.status == 206 and not _is_encoded(response)


def _escaped(url: str) -> str:
    """What is escaped already stays as it is."""
    return quote(url, safe="%/:?&=+@!$,;'()*~[]")

"""A loopback stand-in for the Hugging Face Hub's dataset-repository API, for tests.

    python hub_server.py --port 0 --root DIR      # prints its URL once it listens

Clients need ``HF_ENDPOINT=<that URL>``, ``HF_TOKEN=hf_test`` and ``HF_HUB_DISABLE_XET=1``.
Set ``datasets.config.USE_PARQUET_EXPORT = False`` too: otherwise ``load_dataset`` looks up
the host ``datasets-server.127.0.0.1``.

The behaviour is inferred from what the clients send and expect; it has not been compared
with the live Hub. ``hub_buckets`` adds buckets and Xet. Not modelled: discussions, tags, models,
edits to .gitattributes, quotas, and YAML validation (only size counts).

Test controls, which the real Hub does not have:

    POST /_test/faults    {"method": "POST", "path": "<regex>", "status": 429, "times": 1,
                           "skip": 0, "after": false, "headers": {"Retry-After": "0"}}
                          With "after", the request takes effect and only its reply fails.
    GET /_test/requests   [[method, path, status], ...] since the last reset
    POST /_test/reset     forget faults and recorded requests
"""

from __future__ import annotations

import argparse
import base64
import contextlib
import hashlib
import json
import re
import shutil
import sys
import tempfile
import threading
import traceback
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from datetime import datetime, timezone
from fnmatch import fnmatch
from functools import cached_property
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import IO, Any, TypedDict
from urllib.parse import parse_qs, unquote, urlencode, urlsplit

BLOCK = 1 << 20
PULL_REQUESTS = "refs/pr/"
LFS_SUFFIXES = (".parquet", ".arrow", ".bin", ".gz", ".zip", ".tar", ".png", ".jpg", ".wav")
LFS_THRESHOLD = 10_000_000
LARGEST_CARD = 1_000_000  # The real limit is not published. This size fails in datasets#7392.
GITATTRIBUTES = "".join(f"*{s} filter=lfs diff=lfs merge=lfs -text\n" for s in LFS_SUFFIXES)

Json = dict[str, Any]


class Blob(TypedDict):
    """A file's content; ``oid`` is the git id (of the pointer, for an LFS file)."""

    oid: str
    sha256: str
    size: int
    lfs: bool


class Commit(TypedDict):
    id: str
    parent: str | None
    title: str
    message: str
    date: str
    files: dict[str, Blob]


class Repo(TypedDict):
    id: str
    private: bool
    branches: dict[str, str]
    commits: list[str]


@dataclass
class Reply:
    status: int = 200
    body: bytes | Path = b""
    headers: dict[str, str] = field(default_factory=dict)
    span: range | None = None  # the bytes of the file to send, when body is a Path


def json_reply(value: object, status: int = 200, headers: dict[str, str] | None = None) -> Reply:
    headers = {"Content-Type": "application/json", **(headers or {})}
    return Reply(status, json.dumps(value).encode(), headers)


class HubError(Exception):
    """An error reply. Clients choose their exception class from the X-Error-* headers."""

    def __init__(self, status: int, message: str, code: str = "", **extra: str) -> None:
        super().__init__(message)
        headers = {"X-Error-Message": message.encode("unicode_escape").decode()}
        if code:
            headers["X-Error-Code"] = code
        self.reply = json_reply({"error": message, **extra}, status, headers)


@dataclass
class Fault:
    path: str
    status: int
    method: str = "POST"
    times: int = 1
    skip: int = 0
    after: bool = False
    headers: dict[str, str] = field(default_factory=dict)
    message: str = "Injected fault"
    page: str | None = None  # a proxy's HTML, in place of the Hub's JSON


def git_oid(content: bytes) -> str:
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


def lfs_pointer(sha256: str, size: int) -> bytes:
    text = f"version https://git-lfs.github.com/spec/v1\noid sha256:{sha256}\nsize {size}\n"
    return text.encode()


def wants_lfs(path: str, size: int) -> bool:
    return path.endswith(LFS_SUFFIXES) or size > LFS_THRESHOLD


def parent_of(path: str) -> str:
    return path.rpartition("/")[0]


def tree_entries(files: dict[str, Blob]) -> dict[str, Json]:
    """Every directory, then every file, in the form that tree and paths-info return."""
    folders: dict[str, list[str]] = {}
    leaves: dict[str, Json] = {}
    for path, blob in sorted(files.items()):
        size, sha256 = blob["size"], blob["sha256"]
        leaves[path] = {"type": "file", "path": path, "oid": blob["oid"], "size": size}
        if blob["lfs"]:
            pointer_size = len(lfs_pointer(sha256, size))
            leaves[path]["lfs"] = {"oid": sha256, "size": size, "pointerSize": pointer_size}
        folder = path
        while folder := parent_of(folder):
            folders.setdefault(folder, []).append(path + blob["oid"])
    directories: dict[str, Json] = {
        path: {"type": "directory", "path": path, "oid": git_oid("".join(ids).encode()), "size": 0}
        for path, ids in sorted(folders.items())
    }
    return directories | leaves


def file_reply(path: Path, range_header: str | None, headers: dict[str, str]) -> Reply:
    size = path.stat().st_size
    headers = {"Accept-Ranges": "bytes", "Content-Type": "application/octet-stream", **headers}
    match = re.fullmatch(r"bytes=(\d*)-(\d*)", range_header or "")
    if not match or not any(match.groups()):
        return Reply(200, path, headers, range(size))
    first, last = match.groups()
    if first:
        span = range(int(first), min(int(last) + 1, size) if last else size)
    else:
        span = range(max(size - int(last), 0), size)
    if not span:
        return Reply(416, headers={"Content-Range": f"bytes */{size}"})
    headers["Content-Range"] = f"bytes {span.start}-{span.stop - 1}/{size}"
    return Reply(206, path, headers, span)


def read_blocks(stream: IO[bytes] | Any, count: int) -> Iterator[bytes]:
    while count:
        block = stream.read(min(count, BLOCK))
        if not block:
            raise ConnectionError("stream ended early")
        count -= len(block)
        yield block


class Store:
    """Repositories, commits and content-addressed blobs under one directory."""

    def __init__(self, root: Path) -> None:
        self.root = root
        for name in ("blobs", "commits", "parts", "tmp"):
            (root / name).mkdir(parents=True, exist_ok=True)
        index = root / "repos.json"
        self.repos: dict[str, Repo] = json.loads(index.read_text()) if index.exists() else {}

    def save(self) -> None:
        scratch = self.root / "tmp" / "repos.json"
        scratch.write_text(json.dumps(self.repos))
        scratch.replace(self.root / "repos.json")

    def blob_path(self, sha256: str) -> Path:
        if not re.fullmatch(r"[0-9a-f]{64}", sha256):
            raise HubError(400, "Invalid sha256")
        return self.root / "blobs" / sha256

    def put(self, blocks: Iterable[bytes], sha256: str) -> None:
        """Store content, provided that it has the announced hash."""
        digest = hashlib.sha256()
        scratch = self.root / "tmp" / uuid.uuid4().hex
        try:
            with scratch.open("wb") as out:
                for block in blocks:
                    digest.update(block)
                    out.write(block)
            if digest.hexdigest() != sha256:
                raise HubError(400, "Uploaded content does not match its sha256")
            scratch.replace(self.blob_path(sha256))
        finally:
            scratch.unlink(missing_ok=True)

    def regular_blob(self, content: bytes) -> Blob:
        sha256 = hashlib.sha256(content).hexdigest()
        self.put([content], sha256)
        return Blob(oid=git_oid(content), sha256=sha256, size=len(content), lfs=False)

    def lfs_blob(self, sha256: str, size: int | None) -> Blob:
        path = self.blob_path(sha256)
        if not path.exists() or size not in (None, path.stat().st_size):
            raise HubError(400, "An LFS pointer pointed to a file that does not exist")
        size = path.stat().st_size
        return Blob(oid=git_oid(lfs_pointer(sha256, size)), sha256=sha256, size=size, lfs=True)

    def read_commit(self, repo: Repo, revision: str) -> Commit:
        sha = repo["branches"].get(revision.removeprefix("refs/heads/"))
        if sha is None and len(revision) >= 7:
            sha = next((c for c in repo["commits"] if c.startswith(revision)), None)
        if sha is None:
            raise HubError(404, f"Invalid rev id: {revision}", "RevisionNotFound")
        commit: Commit = json.loads((self.root / "commits" / sha).read_text())
        return commit

    def write_commit(
        self, repo: Repo, branch: str, files: dict[str, Blob], title: str, message: str = ""
    ) -> str:
        sha = git_oid(uuid.uuid4().bytes)
        date = datetime.now(timezone.utc).strftime("%Y-%m-%dT%H:%M:%S.000Z")
        parent = repo["branches"].get(branch)
        commit = Commit(id=sha, parent=parent, title=title, message=message, date=date, files=files)
        (self.root / "commits" / sha).write_text(json.dumps(commit))
        repo["commits"].append(sha)
        repo["branches"][branch] = sha
        self.save()
        return sha


@dataclass(frozen=True)
class Settings:
    user: str = "user"
    token: str = "hf_test"
    page_size: int = 1000
    part_size: int = 16 << 20
    max_folder_entries: int = 10_000


class HubServer(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, port: int, root: Path, settings: Settings | None = None) -> None:
        super().__init__(("127.0.0.1", port), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.settings = settings or Settings()
        self.store = Store(root)
        self.lock = threading.Lock()  # held while a route runs, not while bodies travel
        self.signature = "signed"  # another value makes the links that were given out expire
        self.signs_ranges = False  # whether a link serves only the range that it was asked for
        self.buckets: dict[str, Json] = {}
        self.xorbs: dict[str, list[bytes]] = {}
        self.xet_files: dict[str, Blob] = {"0" * 64: self.store.regular_blob(b"")}
        self.offers_xet = False  # to the clients that ask before they use it
        self.faults: list[Fault] = []
        self.requests: list[tuple[str, str, int]] = []

    def take_fault(self, method: str, path: str) -> Fault | None:
        for fault in self.faults:
            if fault.times and fault.method == method and re.search(fault.path, path):
                if fault.skip:
                    fault.skip -= 1
                else:
                    fault.times -= 1
                    return fault
        return None

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exc_info()[1], ConnectionError):  # a client may hang up
            super().handle_error(request, client_address)


@dataclass
class Call:
    """One request, with the checks that routes share."""

    hub: HubServer
    path: str
    query: dict[str, str]
    headers: dict[str, str]
    body: IO[bytes]

    @cached_property
    def json(self) -> Any:
        return json.load(self.body)

    def authenticate(self, required: bool) -> bool:
        given = self.headers.get("authorization")
        if given is None and required:
            raise HubError(401, "Invalid username or password.")
        if given not in (None, f"Bearer {self.hub.settings.token}"):
            raise HubError(401, "Invalid credentials in Authorization header")
        return given is not None

    def repo(self, repo_id: str, write: bool = False) -> Repo:
        known = self.authenticate(required=write)
        repo = self.hub.store.repos.get(repo_id)
        if repo is None or (repo["private"] and not known):
            if known:
                raise HubError(404, "Repository not found", "RepoNotFound")
            raise HubError(401, "Invalid username or password.")
        return repo

    def snapshot(self, repo_id: str, revision: str, write: bool = False) -> Commit:
        return self.hub.store.read_commit(self.repo(repo_id, write), revision)

    def signed_link(self, sha256: str) -> str:
        query = {"Signature": self.hub.signature}
        if self.hub.signs_ranges and "range" in self.headers:
            query["Range"] = self.headers["range"]
        return f"http://localhost:{self.hub.server_port}/_lfs/{sha256}?{urlencode(query)}"

    def named_repo_id(self) -> str:
        return f"{self.json.get('organization') or self.hub.settings.user}/{self.json['name']}"

    def page(self, items: list[Json]) -> Reply:
        start = int(self.query.get("cursor", 0))
        stop = start + self.hub.settings.page_size
        headers = {}
        if stop < len(items):
            query = urlencode({**self.query, "cursor": stop})
            headers["Link"] = f'<{self.hub.url}{self.path}?{query}>; rel="next"'
        return json_reply(items[start:stop], headers=headers)


Route = Callable[..., Reply]
ROUTES: list[tuple[str, re.Pattern[str], Route]] = []
REPO = r"/datasets/([^/]+/[^/]+)"
API = "/api" + REPO
NAME = r"([^/]+)"
SHA256 = r"([0-9a-f]{64})"


def route(method: str, pattern: str) -> Callable[[Route], Route]:
    def register(function: Route) -> Route:
        ROUTES.append((method, re.compile(pattern), function))
        return function

    return register


# Accounts and repositories


@route("GET", "/api/whoami-v2")
def whoami(call: Call) -> Reply:
    call.authenticate(required=True)
    auth = {"type": "access_token", "accessToken": {"displayName": "test", "role": "write"}}
    return json_reply({"type": "user", "name": call.hub.settings.user, "orgs": [], "auth": auth})


@route("POST", "/api/validate-yaml")
def validate_yaml(call: Call) -> Reply:
    if len(call.json["content"]) > LARGEST_CARD:
        return Reply(413, b"<html>Payload Too Large</html>")
    return json_reply({"errors": [], "warnings": []})


@route("POST", "/api/repos/create")
def create_repo(call: Call) -> Reply:
    call.authenticate(required=True)
    if call.json.get("type") != "dataset":
        raise HubError(501, "The stand-in only has dataset repositories")
    store, repo_id = call.hub.store, call.named_repo_id()
    namespace = repo_id.partition("/")[0]
    url = f"{call.hub.url}/datasets/{repo_id}"
    if namespace != call.hub.settings.user:
        raise HubError(403, f"You don't have the rights to create a dataset under {namespace}")
    if repo_id in store.repos:
        raise HubError(409, "You already created this dataset repo", url=url)
    private = bool(call.json.get("private")) or call.json.get("visibility") == "private"
    repo = store.repos[repo_id] = Repo(id=repo_id, private=private, branches={}, commits=[])
    files = {".gitattributes": store.regular_blob(GITATTRIBUTES.encode())}
    store.write_commit(repo, "main", files, "initial commit")
    return json_reply({"url": url, "name": repo_id})


@route("DELETE", "/api/repos/delete")
def delete_repo(call: Call) -> Reply:
    del call.hub.store.repos[call.repo(call.named_repo_id(), write=True)["id"]]
    call.hub.store.save()
    return json_reply({})


@route("GET", API + "/auth-check(/write)?")
def auth_check(call: Call, repo_id: str, write: str) -> Reply:
    call.repo(repo_id, bool(write))
    return json_reply({})


@route("GET", API + f"(?:/revision/{NAME})?")
def repo_info(call: Call, repo_id: str, revision: str) -> Reply:
    commit = call.snapshot(repo_id, revision or "main")
    siblings = []
    for path, entry in tree_entries(commit["files"]).items():
        if entry["type"] == "file":
            sibling: Json = {"rfilename": path}
            if "blobs" in call.query:
                sibling.update(size=entry["size"], blobId=entry["oid"])
                if lfs := entry.get("lfs"):
                    sibling["lfs"] = {"sha256": lfs.pop("oid"), **lfs}
            siblings.append(sibling)
    return json_reply(
        {
            "id": repo_id,
            "author": repo_id.partition("/")[0],
            "sha": commit["id"],
            "lastModified": commit["date"],
            "private": call.repo(repo_id)["private"],
            "gated": False,
            "tags": [],
            "siblings": siblings,
        }
    )


# Branches and history


@route("POST", API + f"/branch/{NAME}")
def create_branch(call: Call, repo_id: str, branch: str) -> Reply:
    branches = call.repo(repo_id, write=True)["branches"]
    if branch in branches:
        raise HubError(409, f"Reference refs/heads/{branch} already exists")
    branches[branch] = call.snapshot(repo_id, call.json.get("startingPoint", "main"))["id"]
    call.hub.store.save()
    return json_reply({})


@route("DELETE", API + f"/branch/{NAME}")
def delete_branch(call: Call, repo_id: str, branch: str) -> Reply:
    branches = call.repo(repo_id, write=True)["branches"]
    if branch == "main":
        raise HubError(403, "Cannot delete the main branch")
    if branches.pop(branch, None) is None:
        raise HubError(404, f"Invalid rev id: {branch}", "RevisionNotFound")
    call.hub.store.save()
    return json_reply({})


@route("GET", API + "/refs")
def list_refs(call: Call, repo_id: str) -> Reply:
    refs: dict[str, list[Json]] = {"branches": [], "tags": [], "converts": [], "pullRequests": []}
    for name, sha in call.repo(repo_id)["branches"].items():
        is_pull = name.startswith(PULL_REQUESTS)
        ref = {"name": name, "ref": name if is_pull else f"refs/heads/{name}", "targetCommit": sha}
        refs["pullRequests" if is_pull else "branches"].append(ref)
    return json_reply(refs)


@route("GET", API + f"/commits/{NAME}")
def list_commits(call: Call, repo_id: str, revision: str) -> Reply:
    history: list[Json] = []
    cursor: str | None = revision
    while cursor:
        commit = call.snapshot(repo_id, cursor)
        summary = {key: value for key, value in commit.items() if key not in ("files", "parent")}
        history.append({**summary, "authors": [{"user": call.hub.settings.user}]})
        cursor = commit["parent"]
    return call.page(history)


# Reading


@route("GET", API + f"/tree/{NAME}(?:/(.*))?")
def list_tree(call: Call, repo_id: str, revision: str, folder: str) -> Reply:
    entries = tree_entries(call.snapshot(repo_id, revision)["files"])
    folder = folder.strip("/")
    if folder and entries.get(folder, {}).get("type") != "directory":
        raise HubError(404, f'{folder} does not exist on "{revision}"', "EntryNotFound")
    if call.query.get("recursive", "").lower() in ("true", "1"):
        prefix = f"{folder}/" if folder else ""
        return call.page([e for path, e in entries.items() if path.startswith(prefix)])
    return call.page([e for path, e in entries.items() if parent_of(path) == folder])


@route("POST", API + f"/paths-info/{NAME}")
def paths_info(call: Call, repo_id: str, revision: str) -> Reply:
    entries = tree_entries(call.snapshot(repo_id, revision)["files"])
    if "json" in call.headers.get("content-type", ""):
        paths = call.json["paths"]
    else:
        paths = parse_qs(call.body.read().decode()).get("paths", [])
    return json_reply([entries[path] for path in paths if path in entries])


@route("GET", REPO + f"/resolve/{NAME}/(.+)")
def resolve(call: Call, repo_id: str, revision: str, path: str) -> Reply:
    commit = call.snapshot(repo_id, revision)
    headers = {"X-Repo-Commit": commit["id"]}
    blob = commit["files"].get(path)
    if blob is None:
        reply = HubError(404, "Entry not found", "EntryNotFound").reply
        reply.headers.update(headers)
        return reply
    if not blob["lfs"]:
        headers["ETag"] = f'"{blob["oid"]}"'
        source = call.hub.store.blob_path(blob["sha256"])
        return file_reply(source, call.headers.get("range"), headers)
    # The Hub redirects to a CDN. Clients tell that from a renamed repo by the host name.
    headers["Location"] = call.signed_link(blob["sha256"])
    headers["X-Linked-Etag"] = f'"{blob["sha256"]}"'
    headers["X-Linked-Size"] = str(blob["size"])
    return Reply(302, headers=headers)


@route("GET", f"/_lfs/{SHA256}")
def download_lfs(call: Call, sha256: str) -> Reply:
    source = call.hub.store.blob_path(sha256)
    if "authorization" in call.headers:
        raise HubError(400, "The token must not leave the Hub")
    if call.query["Signature"] != call.hub.signature:
        raise HubError(403, "Request has expired")
    if call.query.get("Range") not in (None, call.headers.get("range")):
        raise HubError(403, "Auth failed: invalid range")
    if not source.exists():
        raise HubError(404, "No such object")
    return file_reply(source, call.headers.get("range"), {"ETag": f'"{sha256}"'})


# Writing. The /_lfs/ URLs stand for presigned storage URLs, so they take no token.


@route("POST", API + f"/preupload/{NAME}")
def preupload(call: Call, repo_id: str, revision: str) -> Reply:
    existing = call.snapshot(repo_id, revision, write=True)["files"]
    ignore = existing.get(".gitignore")
    rules = call.hub.store.blob_path(ignore["sha256"]).read_text().split() if ignore else []
    answers = []
    for file in call.json["files"]:
        path = file["path"]
        mode = "lfs" if wants_lfs(path, file["size"]) else "regular"
        ignored = any(fnmatch(path, rule) for rule in rules)
        answer = {"path": path, "uploadMode": mode, "shouldIgnore": ignored}
        if blob := existing.get(path):
            answer["oid"] = blob["sha256"] if blob["lfs"] else blob["oid"]
        answers.append(answer)
    return json_reply({"files": answers})


@route("POST", REPO + r"\.git/info/lfs/objects/batch")
def lfs_batch(call: Call, repo_id: str) -> Reply:
    call.repo(repo_id, write=True)
    if call.json["operation"] != "upload":
        raise HubError(501, "The stand-in only takes LFS uploads")
    if call.hub.offers_xet and "xet" in call.json.get("transfers", []):
        return json_reply({"transfer": "xet", "objects": call.json["objects"]})
    part_size = call.hub.settings.part_size
    multipart = "multipart" in call.json.get("transfers", [])
    objects = []
    for wanted in call.json["objects"]:
        sha256, size = wanted["oid"], wanted["size"]
        answer: Json = {"oid": sha256, "size": size}
        if not call.hub.store.blob_path(sha256).exists():
            upload: Json = {"href": f"{call.hub.url}/_lfs/{sha256}"}
            if multipart and size > part_size:
                upload["href"] += f"/{uuid.uuid4().hex}"
                numbers = range(1, -(-size // part_size) + 1)
                upload["header"] = {f"{n:05d}": f"{upload['href']}/{n}" for n in numbers}
                upload["header"]["chunk_size"] = str(part_size)
            upload["href"] += f"?X-Amz-Signature={call.hub.signature}"
            verify = f"{call.hub.url}/datasets/{repo_id}.git/info/lfs/objects/verify"
            answer["actions"] = {"upload": upload, "verify": {"href": verify}}
        objects.append(answer)
    return json_reply({"transfer": "multipart" if multipart else "basic", "objects": objects})


@route("PUT", f"/_lfs/{SHA256}")
def upload_lfs(call: Call, sha256: str) -> Reply:
    call.hub.store.put(iter(lambda: call.body.read(BLOCK), b""), sha256)
    return Reply()


@route("PUT", r"/_lfs/[0-9a-f]{64}/([0-9a-f]{32})/(\d+)")
def upload_lfs_part(call: Call, upload_id: str, number: str) -> Reply:
    folder = call.hub.store.root / "parts" / upload_id
    folder.mkdir(exist_ok=True)
    with (folder / number).open("wb") as out:
        shutil.copyfileobj(call.body, out)
    return Reply(headers={"ETag": f'"{upload_id}-{number}"'})


@route("POST", f"/_lfs/{SHA256}/([0-9a-f]{{32}})")
def complete_lfs(call: Call, sha256: str, upload_id: str) -> Reply:
    store = call.hub.store
    folder = store.root / "parts" / upload_id
    if not store.blob_path(sha256).exists():  # the client may repeat this request
        parts = [folder / str(int(part["partNumber"])) for part in call.json["parts"]]
        if not all(part.exists() for part in parts):
            raise HubError(400, "A part was not uploaded")
        store.put((part.read_bytes() for part in parts), sha256)
    shutil.rmtree(folder, ignore_errors=True)
    return json_reply({})


@route("POST", REPO + r"\.git/info/lfs/objects/verify")
def verify_lfs(call: Call, repo_id: str) -> Reply:
    call.repo(repo_id, write=True)
    call.hub.store.lfs_blob(call.json["oid"], call.json["size"])
    return json_reply({})


def apply_operation(store: Store, files: dict[str, Blob], kind: str, value: Json) -> None:
    path = value["path"].rstrip("/") if kind == "deletedFolder" else value["path"]
    if {"", ".", "..", ".git"} & set(path.split("/")):
        raise HubError(400, f"Invalid path: {path}")
    if kind == "file":
        files[path] = store.regular_blob(base64.b64decode(value["content"]))
    elif kind == "lfsFile":  # without a size, this is a copy
        files[path] = store.lfs_blob(value["oid"], value.get("size"))
    elif kind == "deletedFile":
        if files.pop(path, None) is None:
            raise HubError(404, "A file with this name doesn't exist", "EntryNotFound")
    elif kind == "deletedFolder":
        inside = [name for name in files if name.startswith(f"{path}/")]
        if not inside:
            raise HubError(404, "A folder with this name doesn't exist", "EntryNotFound")
        for name in inside:
            del files[name]
    else:
        raise HubError(400, f"Unknown operation: {kind}")


@route("POST", API + f"/commit/{NAME}")
def create_commit(call: Call, repo_id: str, branch: str) -> Reply:
    store, repo = call.hub.store, call.repo(repo_id, write=True)
    if branch not in repo["branches"]:
        raise HubError(404, f"Invalid rev id: {branch}", "RevisionNotFound")
    head = store.read_commit(repo, branch)
    first, *operations = (json.loads(line) for line in call.body if line.strip())
    header = first["value"]
    if not head["id"].startswith(header.get("parentCommit", "")):
        raise HubError(412, "A commit has happened since. Please refresh and try again.")
    files = dict(head["files"])
    for operation in operations:
        apply_operation(store, files, operation["key"], operation["value"])
    for folder, count in Counter(map(parent_of, tree_entries(files))).items():
        if folder in files:
            raise HubError(400, f"{folder} is both a file and a folder")
        if count > call.hub.settings.max_folder_entries:
            raise HubError(400, f"Too many files in directory /{folder}")
    reply: Json = {"success": True}
    if "create_pr" in call.query:
        number = 1 + sum(name.startswith(PULL_REQUESTS) for name in repo["branches"])
        branch = f"{PULL_REQUESTS}{number}"
        repo["branches"][branch] = head["id"]
        reply["pullRequestUrl"] = f"{call.hub.url}/datasets/{repo_id}/discussions/{number}"
    sha = store.write_commit(repo, branch, files, header["summary"], header.get("description", ""))
    url = f"{call.hub.url}/datasets/{repo_id}/commit/{sha}"
    return json_reply({**reply, "commitOid": sha, "commitUrl": url})


# Test controls


@route("POST", "/_test/faults")
def add_fault(call: Call) -> Reply:
    fault = Fault(**call.json)
    re.compile(fault.path)
    call.hub.faults.append(fault)
    return json_reply({})


@route("GET", "/_test/requests")
def list_requests(call: Call) -> Reply:
    return json_reply(call.hub.requests)


@route("POST", "/_test/reset")
def reset(call: Call) -> Reply:
    call.hub.faults.clear()
    call.hub.requests.clear()
    return json_reply({})


def dispatch(method: str, call: Call) -> Reply:
    for route_method, pattern, function in ROUTES:
        if route_method == method and (match := pattern.fullmatch(call.path)):
            try:
                return function(call, *map(unquote, match.groups("")))
            except HubError as error:
                return error.reply
            except (KeyError, TypeError, ValueError, re.error) as error:
                traceback.print_exc()
                return HubError(400, f"Malformed request: {error!r}").reply
    # Not 404, which a client could mistake for a missing file, and not a status it retries.
    return HubError(501, f"The stand-in does not implement {method} {call.path}").reply


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: HubServer

    def log_message(self, format: str, *args: Any) -> None:
        """Stay quiet: see /_test/requests."""

    def body_blocks(self) -> Iterator[bytes]:
        if self.headers.get("Transfer-Encoding", "").lower() != "chunked":
            yield from read_blocks(self.rfile, int(self.headers.get("Content-Length", 0)))
            return
        while line := self.rfile.readline():
            size = int(line.split(b";")[0], 16)
            yield from read_blocks(self.rfile, size)
            self.rfile.readline()
            if not size:
                return
        raise ConnectionError("stream ended early")

    def send(self, reply: Reply) -> None:
        span = reply.span or range(0)
        self.send_response(reply.status)
        for name, value in reply.headers.items():
            self.send_header(name, value)
        length = len(reply.body if isinstance(reply.body, bytes) else span)
        self.send_header("Content-Length", str(length))
        self.end_headers()
        if self.command == "HEAD":
            return
        if isinstance(reply.body, bytes):
            self.wfile.write(reply.body)
            return
        with reply.body.open("rb") as source:
            source.seek(span.start)
            self.wfile.writelines(read_blocks(source, length))

    def serve(self) -> None:
        hub, url = self.server, urlsplit(self.path)
        query = {name: values[-1] for name, values in parse_qs(url.query).items()}
        headers = {name.lower(): value for name, value in self.headers.items()}
        is_control = url.path.startswith("/_test/")
        with tempfile.SpooledTemporaryFile(BLOCK, dir=str(hub.store.root / "tmp")) as body:
            for block in self.body_blocks():
                body.write(block)
            body.seek(0)
            call = Call(hub, url.path, query, headers, body)
            with hub.lock:
                fault = None if is_control else hub.take_fault(self.command, url.path)
                if fault is None or fault.after:
                    reply = dispatch("GET" if self.command == "HEAD" else self.command, call)
                if fault is not None:
                    reply = json_reply({"error": fault.message}, fault.status, fault.headers)
                    if fault.page:
                        reply = Reply(fault.status, fault.page.encode(), fault.headers)
                if not is_control:
                    hub.requests.append((self.command, url.path, reply.status))
        self.send(reply)

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = serve


def main() -> None:
    parser = argparse.ArgumentParser(description="A loopback stand-in for the Hugging Face Hub.")
    parser.add_argument("--port", type=int, default=0, help="0 picks a free port")
    parser.add_argument("--root", type=Path, required=True, help="where the state is kept")
    for name, default in vars(Settings()).items():
        parser.add_argument("--" + name.replace("_", "-"), type=type(default), default=default)
    options = vars(parser.parse_args())
    port, root = options.pop("port"), options.pop("root")
    with HubServer(port, root, Settings(**options)) as hub, contextlib.suppress(KeyboardInterrupt):
        print(hub.url, flush=True)
        hub.serve_forever()


if __name__ == "__main__":
    main()

"""A dataset repository on the Hugging Face Hub.

Reads come from the commit that was current at the last listing, so they never mix versions.

Files are uploaded as they are finished, and join the repository later, many to a commit.
"""

import base64
import copy
import posixpath
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from huggingface_hub import (
    CommitOperationAdd,
    CommitOperationCopy,
    CommitOperationDelete,
    try_to_load_from_cache,
)
from huggingface_hub.errors import EntryNotFoundError

from hfx.common.errors import ConflictError, HfxError, MissingError
from hfx.common.options import Access
from hfx.stores import compat
from hfx.stores.base import Change, FileInfo, Listing, Removal, Store, Upload, UploadReceipt
from hfx.stores.hub_client import HubClient, HubUpload, Login, retried, scratch_for
from hfx.stores.local import LocalStore
from hfx.stores.requests import Result

_URL = re.compile(
    r"hf://datasets/(?P<repo>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/pr/\d+|refs/convert/\w+|[^/]+))?(?:/(?P<folder>.*?))?/*"
)


class HubReader(Store):
    """The reading half of `HubStore`."""

    has_history = deduplicates = True

    def __init__(self, url: str, access: Access) -> None:
        if not (match := _URL.fullmatch(url)):
            raise HfxError(f"{url} is not of the form hf://datasets/user/name[@revision].")
        named = match["revision"] and unquote(match["revision"])
        if named and access.revision not in (None, named):
            raise HfxError(f"{url} and revision={access.revision!r} disagree. Give only one.")
        self.repo_id: str = match["repo"]
        self.revision: str = named or access.revision or "main"
        self.folder: str = match["folder"] or ""
        self._access = access
        self._client = HubClient(Login.of(access.token))
        self._head: str | None = None

    @property
    def url(self) -> str:  # type: ignore[override]
        revision = self.revision if self.revision.startswith("refs/") else self._quoted_revision
        root = f"hf://datasets/{self.repo_id}{'' if revision == 'main' else f'@{revision}'}"
        return f"{root}/{self.folder}" if self.folder else root

    @property
    def _quoted_revision(self) -> str:
        return self.revision.replace("/", "%2F")

    def files(self, depth: int | None = None) -> Listing:
        prefix = self._path("")
        tree = self._tree(self._refresh(), self.folder, recursive=depth != 1)
        inside = {path.removeprefix(prefix): info for path, info in tree.items()}
        return {name: info for name, info in inside.items() if not depth or name.count("/") < depth}

    def info(self, name: str) -> FileInfo | None:
        """Asking about many files of one folder costs one API call, as the Hub allows few."""
        with self._explained(name):
            commit = self._client.commit_of(self._file_url(self.revision, name))
        if commit is None:
            return None
        self._head = commit
        path = self._path(name)
        return self._tree(commit, posixpath.dirname(path), recursive=False).get(path)

    def open(self, name: str) -> Any:
        return self._client.open(self._file_url(self._commit, name), self.locate(name))

    def read(self, name: str) -> bytes | None:
        return self._client.read(self._file_url(self._commit, name), self.locate(name))

    def read_range(self, name: str, start: int, stop: int) -> bytes:
        url = self._file_url(self._commit, name)
        return self._client.read_range(url, start, stop, self.locate(name))

    def pinned(self) -> "HubReader":
        """Fixed to the commit of the last listing, or without one, to the current commit."""
        return self._at_commit(self._commit)

    def keep_in_cache(self, name: str) -> None:
        """Put a file beside those that stock caches of this commit."""
        with suppress(HfxError), compat.without_progress_bars():  # The cache may be read-only.
            self._call(self._api.hf_hub_download, filename=self._path(name), revision=self._commit)

    def cached(self, name: str) -> LocalStore | None:
        """What is cached of the commit from which `name` came last. Its folder is named so."""
        path = try_to_load_from_cache(self.repo_id, name, None, self.revision, "dataset")
        return LocalStore(Path(path).parent) if isinstance(path, str) and not self.folder else None

    def at(self, name: str) -> "HubReader":
        other = copy.copy(self)
        inside = posixpath.dirname(self.folder) if name == ".." else self._path(name)
        other.folder = inside.strip("/")
        return other

    @property
    def _api(self) -> Any:
        return self._client.login.api

    @property
    def _commit(self) -> str:
        return self._head or self._refresh()

    def _at_commit(self, commit: str) -> "HubReader":
        other = copy.copy(self)
        other.revision = other._head = commit
        return other

    def _refresh(self) -> str:
        head = self.revision
        if head != self._head:  # Otherwise it is pinned.
            head = self._head = self._call(
                self._api.repo_info, revision=self.revision, expand=["sha"]
            ).sha
        return head

    def _tree(self, commit: str, folder: str, *, recursive: bool) -> Listing:
        with self._explained():
            return _listing(self._client.login, self.repo_id, commit, folder, recursive)

    def _path(self, name: str) -> str:
        return posixpath.join(self.folder, name)

    def _file_url(self, revision: str, name: str) -> str:
        root = f"{self._client.login.endpoint}/datasets/{self.repo_id}"
        return f"{root}/resolve/{quote(revision, safe='')}/{quote(self._path(name))}"

    def _explained(self, name: str = "") -> Any:
        return self._client.explained(self.locate(name))

    def _call(self, method: Callable[..., Result], **arguments: Any) -> Result:
        with self._explained():
            return self._client.retried(
                lambda: method(repo_id=self.repo_id, repo_type="dataset", **arguments)
            )


@lru_cache(maxsize=16)
def _listing(login: Login, repo_id: str, commit: str, folder: str, recursive: bool) -> Listing:
    """A commit never changes, so all stores of this process share its listings."""

    def request() -> Listing:
        entries = login.api.list_repo_tree(
            repo_id, folder or None, recursive=recursive, revision=commit, repo_type="dataset"
        )
        return {
            entry.path: FileInfo(entry.size, entry.blob_id, entry.blob_id)
            for entry in entries
            if hasattr(entry, "blob_id") and entry.path != folder
        }

    try:
        return retried(request)
    except EntryNotFoundError:
        return {}


OPERATIONS_PER_COMMIT = 100
_RECENT_PULL_REQUESTS = 5


class HubStore(HubReader):
    """Writes by commits."""

    @contextmanager
    def _writing(self) -> Iterator[None]:
        if self.folder:
            raise HfxError(
                f"load_dataset reads a card only at the top of a repository, so hfx cannot write "
                f"to {self}. Make hf://datasets/{self.repo_id} the destination."
            )
        self._client.require_token(self.url)
        try:
            self._refresh()
        except MissingError:
            self._create()
        # This needs the right to write, and adds nothing.
        self._preupload(CommitOperationAdd(posixpath.join(self.workspace, "probe"), b""))
        yield

    def create(self, name: str, workspace: str) -> Upload:
        scratch = Path(self.scratch().locate(workspace))
        return HubUpload(scratch, self.url, lambda path: self._upload(path, name))

    def copy(self, name: str, receipt: UploadReceipt, new_name: str) -> UploadReceipt:
        return receipt

    def publish(self, receipts: Mapping[str, UploadReceipt]) -> None:
        names = list(receipts)

        def operations(head: HubReader) -> list[Any]:
            files = head.files()
            absent = [name for name in names if name not in files]
            return [_addition(name, receipts[name]) for name in absent[:OPERATIONS_PER_COMMIT]]

        try:
            for _ in range(0, len(names), OPERATIONS_PER_COMMIT):
                self._commit_once("Add shards", operations, conditional=False)
        except HfxError as error:
            if type(error) is HfxError:  # The Hub may have dropped the uploads of an old run.
                shutil.rmtree(self.scratch().locate(""), ignore_errors=True)
                raise HfxError(f"{error} Run again to upload the shards anew.") from None
            raise

    def commit(self, change: Change) -> None:
        removals = {removal.path: removal for group in change.removals for removal in group}
        rest, is_last = change, False

        def operations(head: HubReader) -> list[Any]:
            nonlocal is_last
            files, is_last = head.files(), False
            todo = _writes(rest, head, files)
            for removal in removals.values():
                if len(todo) + bool(removal.move_to) >= OPERATIONS_PER_COMMIT:
                    return todo
                if removal.applies_to(files):
                    todo += _removal(removal, head)
            is_last = True
            return todo

        conditional, mark = bool(change.swap or removals), next(iter(change.writes), None)
        while not is_last:
            self._commit_once(change.title, operations, conditional=conditional, mark=mark)
            rest = Change(change.title)  # From now on, another writer may replace the card.

    def remove(self, name: str) -> None:
        self.commit(Change("Clean up", removals=[[Removal(name)]]))

    def scratch(self) -> LocalStore:
        return scratch_for(self._client.login.endpoint, self.repo_id)

    def _create(self) -> None:
        with suppress(MissingError):  # Creating needs more rights than committing does.
            self._call(self._api.repo_info, expand=["sha"])
            return self._create_branch()
        self._call(self._api.create_repo, private=self._access.private, exist_ok=True)
        return self._create_branch()

    def _create_branch(self) -> None:
        if self.revision != "main" and not self.revision.startswith("refs/"):
            self._call(self._api.create_branch, branch=self.revision, exist_ok=True)
        self._refresh()

    def _upload(self, path: Path, name: str) -> UploadReceipt:
        with self._explained(name):
            operation = CommitOperationAdd(name, path)
        self._preupload(operation)
        self._refuse_ignored(operation)
        if not compat.is_large(operation):  # A small text file travels inside its commit.
            return {"content": base64.b64encode(path.read_bytes()).decode()}
        return {"sha256": operation.upload_info.sha256.hex(), "size": operation.upload_info.size}

    def _preupload(self, operation: Any) -> None:
        target = {"revision": self.revision, "create_pr": self._needs_pull_request}
        self._call(self._api.preupload_lfs_files, additions=[operation], **target)

    def _commit_once(
        self,
        title: str,
        operations: Callable[[HubReader], list[Any]],
        *,
        conditional: bool,
        mark: str | None = None,
    ) -> None:
        """Make one commit, unless there is nothing to do.

        The operations are worked out anew from the files at each attempt, so a commit that failed
        and still landed is not repeated. `mark` is a file that only it adds. A `conditional`
        commit fails if any other came first; one that only adds files of its own need not.
        """
        tried = False

        def attempt() -> list[Any]:
            nonlocal tried
            if tried and self._needs_pull_request and mark:
                self._find_pull_request(mark)
            head = self._at_commit(self._refresh())
            if not (todo := operations(head)):
                return []
            tried = True
            done = self._api.create_commit(
                self.repo_id,
                todo,
                repo_type="dataset",
                revision=self.revision,
                parent_commit=head.revision if conditional else None,
                create_pr=self._needs_pull_request,
                commit_message=self._access.commit_message or f"{title} with hfx",
            )
            self.revision, self._head = done.pr_revision or self.revision, done.oid
            return todo

        with self._explained():
            sent = retried(attempt)
        for operation in sent:
            self._refuse_ignored(operation)

    def _refuse_ignored(self, operation: Any) -> None:
        if compat.is_ignored(operation):  # The client drops it without an error.
            raise HfxError(
                f"The .gitignore of {self} excludes {operation.path_in_repo}. Remove that rule."
            )

    @property
    def _needs_pull_request(self) -> bool:
        return self._access.create_pr and not self.revision.startswith("refs/pr/")

    def _find_pull_request(self, mark: str) -> None:
        refs = self._call(self._api.list_repo_refs, include_pull_requests=True).pull_requests
        newest = sorted((ref.ref for ref in refs or []), key=lambda ref: (len(ref), ref))
        for ref in newest[-_RECENT_PULL_REQUESTS:]:
            if self._call(self._api.get_paths_info, paths=[mark], revision=ref):
                self.revision = ref


def _writes(change: Change, head: HubReader, files: Listing) -> list[Any]:
    """The writes and the card, which always share one commit; none if that has landed."""
    absent = {
        name: data
        for name, data in change.writes.items()
        if name not in files or head.read(name) != data
    }
    if change.writes and not absent:
        return []
    todo = [CommitOperationAdd(name, data) for name, data in absent.items()]
    if not change.swap or (current := head.read(change.swap.name)) == change.swap.new:
        return todo
    if current != change.swap.old:
        raise ConflictError(head.locate(change.swap.name))
    if change.swap.new is None:
        return [*todo, CommitOperationDelete(change.swap.name)]
    return [*todo, CommitOperationAdd(change.swap.name, change.swap.new)]


def _removal(removal: Removal, head: HubReader) -> list[Any]:
    delete = CommitOperationDelete(removal.path, is_folder=False)
    if not removal.move_to:
        return [delete]
    return [CommitOperationCopy(removal.path, removal.move_to, head.revision), delete]


def _addition(name: str, receipt: UploadReceipt) -> Any:
    if "content" in receipt:
        return CommitOperationAdd(name, base64.b64decode(receipt["content"]))
    return compat.add_uploaded(name, receipt["sha256"], receipt["size"])

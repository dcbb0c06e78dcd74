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
    constants,
    try_to_load_from_cache,
)

from hfx.common.errors import ConflictError, HfxError, MissingError, OutageError
from hfx.common.options import Access
from hfx.stores import compat
from hfx.stores.base import Change, FileInfo, Listing, Removal, UploadReceipt
from hfx.stores.hub import HubStore, Login, NoEntryError
from hfx.stores.local import LocalStore

_URL = re.compile(
    r"hf://datasets/(?P<repo>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/pr/\d+|refs/convert/\w+|[^/]+))?(?:/(?P<folder>.*?))?/*"
)
_OPERATIONS_PER_COMMIT = 100
_RECENT_PULL_REQUESTS = 5


class RepositoryStore(HubStore):
    """The files of one revision. It writes by commits."""

    has_history = True
    kind = "repository"

    def __init__(self, url: str, access: Access) -> None:
        if not (match := _URL.fullmatch(url)):
            raise HfxError(f"{url} is not of the form hf://datasets/user/name[@revision].")
        named = match["revision"] and unquote(match["revision"])
        if named and access.revision not in (None, named):
            raise HfxError(f"{url} and revision={access.revision!r} disagree. Give only one.")
        self.repo_id: str = match["repo"]
        self._target = {"repo_id": self.repo_id, "repo_type": "dataset"}
        self.revision: str = named or access.revision or "main"
        self._access = access
        self._head: str | None = None
        login = Login(access.token, constants.ENDPOINT)
        super().__init__(login, match["folder"] or "", access.private)

    def files(self, depth: int | None = None) -> Listing:
        return self._inside(self._tree(self._refresh(), self.folder, recursive=depth != 1), depth)

    def info(self, name: str) -> FileInfo | None:
        """Asking about many files of one folder costs one API call, as the Hub allows few."""
        url, path = self._url_at(self.revision, name), self._path(name)
        with suppress(NoEntryError):
            found = self._request(lambda: self._client.metadata(url), name)
            commit = self._head = found.commit_hash
            return self._tree(commit, posixpath.dirname(path), recursive=False).get(path)
        return None

    def pinned(self) -> "RepositoryStore":
        """Fixed to the commit of the last listing, or without one, to the current commit."""
        return self._at_commit(self._commit)

    def keep_in_cache(self, name: str) -> None:
        """Put a file of this commit into the cache of the Hub's client."""
        with suppress(HfxError), compat.without_progress_bars():  # The cache may be read-only.
            self._call("hf_hub_download", filename=self._path(name), revision=self._commit)

    def cached(self, name: str) -> LocalStore | None:
        """What is cached of the commit from which `name` came last. Its folder is named so."""
        path = try_to_load_from_cache(self.repo_id, name, None, self.revision, "dataset")
        return LocalStore(Path(path).parent) if isinstance(path, str) and not self.folder else None

    @contextmanager
    def _prepared(self, dry_run: bool) -> Iterator[None]:
        if self.folder:
            raise HfxError(
                f"hfx writes only at the top of a repository, and so not to {self}. Make "
                f"hf://datasets/{self.repo_id} the destination."
            )
        with super()._prepared(dry_run):
            if not dry_run:
                self._create_branch()
                # This needs the right to write, and adds nothing.
                self._preupload(CommitOperationAdd(f"{self.workspace}/probe.json".lstrip("/"), b""))
            yield

    def require_acceptable(self, readme: Callable[[], bytes]) -> None:
        content = readme()
        try:
            self._request(lambda: self._client.validate(content), "README.md")
        except OutageError:
            raise
        except HfxError as error:
            raise HfxError(
                f"The Hub does not take this card of {len(content):,} bytes, so nothing was "
                "uploaded. Mend its metadata or, if it is too large, save fewer columns or cast a "
                f"ClassLabel with many names to a string. {error}"
            ) from None

    def copy(self, name: str, receipt: UploadReceipt | None, new_name: str) -> UploadReceipt:
        if receipt:
            return receipt
        if name not in self._tree(commit := self._commit, "", recursive=True):
            raise MissingError(f"{self.locate(name)} does not exist.")
        return {"copy_of": name, "commit": commit}

    def publish(self, receipts: Mapping[str, UploadReceipt]) -> None:
        names = list(receipts)

        def operations(head: RepositoryStore) -> list[Any]:
            files = head.files()
            absent = [name for name in names if name not in files]
            return [_addition(name, receipts[name]) for name in absent[:_OPERATIONS_PER_COMMIT]]

        try:
            for _ in range(0, len(names), _OPERATIONS_PER_COMMIT):
                self._commit_once("Add files", operations, conditional=False)
        except OutageError:
            raise
        except HfxError as error:  # The Hub may have dropped the uploads of an old run.
            for folder in Path(self.scratch().locate(self.workspace)).glob("*/"):
                shutil.rmtree(folder, ignore_errors=True)
            raise HfxError(f"{error} Run again to upload the files anew.") from None

    def commit(self, change: Change) -> None:
        removals = {removal.path: removal for group in change.removals for removal in group}
        rest, is_last = change, False

        def operations(head: RepositoryStore) -> list[Any]:
            nonlocal is_last
            files, is_last = head.files(), False
            todo = _writes(rest, head, files)
            for removal in removals.values():
                if len(todo) + bool(removal.move_to) >= _OPERATIONS_PER_COMMIT:
                    return todo
                if removal.applies_to(files):
                    todo += _removal(removal, head)
            is_last = True
            return todo

        conditional, mark = bool(change.swap or removals), next(iter(change.writes), None)
        while not is_last:
            self._commit_once(change.title, operations, conditional=conditional, mark=mark)
            rest = Change(change.title)  # From now on, another writer may swap the same file.

    def remove(self, name: str) -> None:
        self.commit(Change("Clean up", removals=[[Removal(name)]]))

    def scratch(self) -> LocalStore:
        return self._scratch_for(self.repo_id)

    def _is_private(self) -> bool:
        return bool(self._call("repo_info", expand=["private"]).private)

    def _create(self, private: bool) -> None:
        self._call("create_repo", private=private, exist_ok=True)

    def _create_branch(self) -> None:
        if self.revision != "main" and not self.revision.startswith("refs/"):
            try:
                self._refresh()
            except MissingError:
                self._call("create_branch", branch=self.revision, exist_ok=True)

    def _upload(self, name: str, path: Path) -> UploadReceipt:
        operation = self._request(lambda: CommitOperationAdd(name, path), name)
        self._preupload(operation)
        if not compat.is_large(operation):  # A small text file travels inside its commit.
            return {"content": base64.b64encode(path.read_bytes()).decode()}
        return {"sha256": operation.upload_info.sha256.hex(), "size": operation.upload_info.size}

    def _preupload(self, operation: Any) -> None:
        target = {"revision": self.revision, "create_pr": self._needs_pull_request}
        self._call("preupload_lfs_files", additions=[operation], **target)
        self._refuse_ignored(operation)

    def _commit_once(
        self,
        title: str,
        operations: Callable[["RepositoryStore"], list[Any]],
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
            done = self._client.login.api.create_commit(
                **self._target,
                operations=todo,
                revision=self.revision,
                parent_commit=head.revision if conditional else None,
                create_pr=self._needs_pull_request,
                commit_message=self._access.commit_message or f"{title} with hfx",
            )
            self.revision, self._head = done.pr_revision or self.revision, done.oid
            return todo

        for operation in self._request(attempt):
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
        refs = self._call("list_repo_refs", include_pull_requests=True).pull_requests
        newest = sorted((ref.ref for ref in refs or []), key=lambda ref: (len(ref), ref))
        for ref in newest[-_RECENT_PULL_REQUESTS:]:
            if self._call("get_paths_info", paths=[mark], revision=ref):
                self.revision = ref

    @property
    def _root(self) -> str:
        is_ref = self.revision.startswith("refs/")
        revision = self.revision if is_ref else self.revision.replace("/", "%2F")
        return f"hf://datasets/{self.repo_id}{'' if revision == 'main' else f'@{revision}'}"

    @property
    def _commit(self) -> str:
        return self._head or self._refresh()

    def _at_commit(self, commit: str) -> "RepositoryStore":
        other = copy.copy(self)
        other.revision = other._head = commit
        return other

    def _refresh(self) -> str:
        head = self.revision
        if head != self._head:  # Otherwise it is pinned.
            head = self._head = self._call("repo_info", revision=head, expand=["sha"]).sha
        return head

    def _tree(self, commit: str, folder: str, *, recursive: bool) -> Listing:
        with suppress(NoEntryError):
            login = self._client.login
            return self._request(lambda: _listing(login, self.repo_id, commit, folder, recursive))
        return {}

    def _file_url(self, name: str) -> str:
        return self._url_at(self._commit, name)

    def _url_at(self, revision: str, name: str) -> str:
        root = f"{self._client.login.endpoint}/datasets/{self.repo_id}"
        return f"{root}/resolve/{quote(revision, safe='')}/{quote(self._path(name))}"


@lru_cache(maxsize=16)
def _listing(login: Login, repo_id: str, commit: str, folder: str, recursive: bool) -> Listing:
    """A commit never changes, so all stores of this process share its listings."""
    entries = login.api.list_repo_tree(
        repo_id, folder or None, recursive=recursive, revision=commit, repo_type="dataset"
    )
    return {
        entry.path: FileInfo(entry.size, entry.blob_id, entry.blob_id)
        for entry in entries
        if hasattr(entry, "blob_id") and entry.path != folder
    }


def _writes(change: Change, head: RepositoryStore, files: Listing) -> list[Any]:
    """The uploads, writes and swap, which always share one commit; none if that has landed."""
    absent = {
        name: data
        for name, data in change.writes.items()
        if name not in files or head.read(name) != data
    }
    if change.writes and not absent:
        return []
    todo = [_addition(name, receipt) for name, receipt in change.uploads.items()]
    todo += [CommitOperationAdd(name, data) for name, data in absent.items()]
    if not change.swap or (current := head.read(change.swap.name)) == change.swap.new:
        return todo
    if current != change.swap.old:
        raise ConflictError(head.locate(change.swap.name))
    if change.swap.new is None:
        return [*todo, CommitOperationDelete(change.swap.name)]
    return [*todo, CommitOperationAdd(change.swap.name, change.swap.new)]


def _removal(removal: Removal, head: RepositoryStore) -> list[Any]:
    delete = CommitOperationDelete(removal.path, is_folder=False)
    if not removal.move_to:
        return [delete]
    return [CommitOperationCopy(removal.path, removal.move_to, head.revision), delete]


def _addition(name: str, receipt: UploadReceipt) -> Any:
    if "copy_of" in receipt:
        return CommitOperationCopy(receipt["copy_of"], name, receipt["commit"])
    if "content" in receipt:
        return CommitOperationAdd(name, base64.b64decode(receipt["content"]))
    return compat.add_uploaded(name, receipt["sha256"], receipt["size"])

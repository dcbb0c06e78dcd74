"""A dataset repository on the Hugging Face Hub, to write to.

Files are uploaded as they are finished, and join the repository later, many to a commit.
"""

import base64
import shutil
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Event, Thread
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationCopy, CommitOperationDelete
from huggingface_hub.constants import HF_HOME

from hfx.common.errors import CardChangedError, HfxError, MissingError, StoppedError
from hfx.common.text import fingerprint
from hfx.stores import compat, hub_calls
from hfx.stores.base import CARD, Change, Listing, Removal, Upload, UploadReceipt
from hfx.stores.hub_reader import HubReader
from hfx.stores.local import LocalStore

OPERATIONS_PER_COMMIT = 100
_RECENT_PULL_REQUESTS = 5


class HubStore(HubReader):
    """A `Repository`."""

    @contextmanager
    def session(self) -> Iterator[None]:
        if self.folder:
            raise HfxError(
                f"load_dataset reads a card only at the top of a repository, so hfx cannot write "
                f"to {self}. Make hf://datasets/{self.repo_id} the destination."
            )
        if not self._client.login.token:
            raise HfxError(f"Writing to {self} needs a token. Run `hf auth login`, or pass token=.")
        try:
            self._refresh()
        except MissingError:
            self._create()
        yield

    def create(self, name: str, workspace: str) -> Upload:
        scratch = Path(self.scratch().local_path(workspace))
        return _HubUpload(scratch, lambda path: self._upload(path, name))

    def copy(self, name: str, receipt: UploadReceipt, new_name: str) -> UploadReceipt:
        return receipt

    def publish(self, receipts: Mapping[str, UploadReceipt]) -> None:
        names = list(receipts)

        def operations(files: Listing) -> list[Any]:
            absent = [name for name in names if name not in files]
            return [_addition(name, receipts[name]) for name in absent[:OPERATIONS_PER_COMMIT]]

        try:
            self._commit_all("Add shards", operations)
        except HfxError as error:
            if type(error) is HfxError:  # The Hub may have dropped the uploads of an old run.
                shutil.rmtree(self.scratch().local_path(""), ignore_errors=True)
                raise HfxError(f"{error} Run again to upload the shards anew.") from None
            raise

    def commit(self, change: Change) -> None:
        removals = {removal.path: removal for group in change.removals for removal in group}

        def operations(files: Listing) -> list[Any]:
            todo = self._writes(change, files)
            for removal in removals.values():
                if len(todo) + bool(removal.move_to) >= OPERATIONS_PER_COMMIT:
                    break
                if removal.applies_to(files):
                    todo += self._removal(removal)
            return todo

        self._commit_all(change.title, operations, mark=next(iter(change.writes), None))

    def scratch(self) -> LocalStore:
        name = fingerprint(self._client.login.endpoint, self.repo_id)
        return LocalStore(Path(HF_HOME, "hfx", name))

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
        if not path.exists():  # Removed as a leftover of an export that can no longer commit.
            raise StoppedError(f"Another writer has ended this export to {self}. Run again.")
        with self._explained(name):
            operation = CommitOperationAdd(name, path)
        self._call(self._api.preupload_lfs_files, additions=[operation], revision=self.revision)
        large, ignored = compat.upload_state(operation)
        if ignored:
            raise HfxError(f"The .gitignore of {self} excludes {name}. Remove that rule.")
        if not large:  # A small text file travels inside its commit.
            return {"content": base64.b64encode(path.read_bytes()).decode()}
        return {"sha256": operation.upload_info.sha256.hex(), "size": operation.upload_info.size}

    def _writes(self, change: Change, files: Listing) -> list[Any]:
        """The writes and the card, which always share one commit; none if that has landed."""
        absent = {name: data for name, data in change.writes.items() if name not in files}
        if change.writes and not absent:
            return []
        todo = [CommitOperationAdd(name, data) for name, data in absent.items()]
        if not change.card or (current := self.read(CARD)) == change.card.new:
            return todo
        if current != change.card.old:
            raise CardChangedError(self.locate(CARD))
        if change.card.new is None:
            return [*todo, CommitOperationDelete(CARD)]
        return [*todo, CommitOperationAdd(CARD, change.card.new)]

    def _removal(self, removal: Removal) -> list[Any]:
        delete = CommitOperationDelete(removal.path, is_folder=False)
        if not removal.move_to:
            return [delete]
        return [CommitOperationCopy(removal.path, removal.move_to, self._head), delete]

    def _commit_all(
        self, title: str, operations: Callable[[Listing], list[Any]], mark: str | None = None
    ) -> None:
        """Commit until nothing is left to do.

        The operations are worked out anew from the current files at each attempt, so a commit
        that failed and still landed is not repeated. `mark` is a file that only it adds.
        """
        tried = False
        sent: list[str] = []

        def attempt() -> bool:
            nonlocal tried, sent
            if tried and self._needs_pull_request and mark:
                self._find_pull_request(mark)
            todo = operations(self.files())
            names = [operation.path_in_repo for operation in todo]
            if not todo:
                return False
            if names == sent:  # The client drops ignored files without an error.
                raise HfxError(f"The .gitignore of {self} excludes {names[0]}. Remove that rule.")
            tried = True
            done = self._api.create_commit(
                self.repo_id,
                todo,
                repo_type="dataset",
                revision=self.revision,
                parent_commit=self._head,
                create_pr=self._needs_pull_request,
                commit_message=self._access.commit_message or f"{title} with hfx",
            )
            sent, self.revision = names, done.pr_revision or self.revision
            return True

        with self._explained():
            while hub_calls.retried(attempt):
                pass

    @property
    def _needs_pull_request(self) -> bool:
        return self._access.create_pr and not self.revision.startswith("refs/pr/")

    def _find_pull_request(self, mark: str) -> None:
        refs = self._call(self._api.list_repo_refs, include_pull_requests=True).pull_requests
        newest = sorted((ref.ref for ref in refs or []), key=lambda ref: (len(ref), ref))
        for ref in newest[-_RECENT_PULL_REQUESTS:]:
            if self._call(self._api.get_paths_info, paths=[mark], revision=ref):
                self.revision = ref


class _HubUpload(Upload):
    """Has a name on disk, because the Hub's fast uploads take only paths."""

    def __init__(self, scratch: Path, upload: Callable[[Path], UploadReceipt]) -> None:
        super().__init__(scratch)
        self._upload = upload

    def finish(self, stop: Event) -> UploadReceipt:
        """The client cannot be stopped, but an upload shows nowhere, so it can be left behind."""
        result: Future[UploadReceipt] = Future()

        def upload() -> None:
            try:
                result.set_result(self._upload(self._path))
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


def _addition(name: str, receipt: UploadReceipt) -> Any:
    if "content" in receipt:
        return CommitOperationAdd(name, base64.b64decode(receipt["content"]))
    return compat.add_uploaded(name, receipt["sha256"], receipt["size"])

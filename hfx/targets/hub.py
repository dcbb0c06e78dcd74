"""A dataset repository on the Hugging Face Hub, to write to.

Files are uploaded as they are finished, and join the repository later, many to a commit.
"""

import base64
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Event, Thread
from typing import Any

from huggingface_hub import (
    CommitOperationAdd,
    CommitOperationCopy,
    CommitOperationDelete,
    constants,
)

from hfx import compat
from hfx.errors import CardChangedError, HfxError, MissingError, StoppedError, explained
from hfx.targets import hub_calls
from hfx.targets.base import CARD, Change, Draft, Listing, Removal, Ticket
from hfx.targets.hub_reader import HubReader
from hfx.targets.local import LocalTarget
from hfx.text import fingerprint

OPERATIONS_PER_COMMIT = 100
_RECENT_PULL_REQUESTS = 5


class HubTarget(HubReader):
    deduplicates = True

    @contextmanager
    def session(self) -> Iterator[None]:
        if self.folder:
            raise HfxError(
                f"load_dataset reads a card only at the top of a repository, so hfx cannot write "
                f"to {self}. Make hf://datasets/{self.repo_id} the destination."
            )
        if not self._token:
            raise HfxError(f"Writing to {self} needs a token. Run `hf auth login`, or pass token=.")
        try:
            self._refresh()
        except MissingError:
            self._create()
        yield

    def create(self, name: str, workspace: str) -> Draft:
        scratch = Path(self.journal.local_path(workspace))
        return _HubDraft(scratch, lambda path: self._upload(path, name))

    def copy(self, name: str, ticket: Ticket, new_name: str) -> Ticket:
        return ticket

    def publish(self, tickets: Mapping[str, Ticket]) -> None:
        names = list(tickets)

        def operations(files: Listing) -> list[Any]:
            absent = [name for name in names if name not in files]
            return [_addition(name, tickets[name]) for name in absent[:OPERATIONS_PER_COMMIT]]

        try:
            self._commit_all("Add shards", operations)
        except HfxError as error:
            if type(error) is HfxError:  # The Hub may have dropped the uploads of an old run.
                shutil.rmtree(self.journal.local_path(""), ignore_errors=True)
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

    @property
    def journal(self) -> LocalTarget:
        """On this machine: a commit for each note would soon pass the Hub's limits."""
        name = fingerprint(self._endpoint, self.repo_id)
        return LocalTarget(Path(constants.HF_HOME, "hfx", name))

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

    def _upload(self, path: Path, name: str) -> Ticket:
        if not path.exists():  # Removed as the litter of an export that can no longer commit.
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
            raise CardChangedError(f"{self.locate(CARD)} was changed by another writer.")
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


class _HubDraft(Draft):
    """Has a name on disk, because the Hub's fast uploads take only paths."""

    def __init__(self, scratch: Path, upload: Callable[[Path], Ticket]) -> None:
        self._path = scratch / uuid.uuid4().hex
        self._upload = upload
        with explained(scratch):
            scratch.mkdir(parents=True, exist_ok=True)
            self._file = self._path.open("xb")

    def write(self, data: Any) -> None:
        with explained(self._path):
            self._file.write(data)
            self._file.flush()

    def finish(self, stop: Event) -> Ticket:
        """The client cannot be stopped, but an upload shows nowhere, so it can be left behind."""
        result: Future[Ticket] = Future()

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

    def discard(self) -> None:
        with suppress(OSError):
            self._file.close()
        with suppress(OSError):
            self._path.unlink()


def _addition(name: str, ticket: Ticket) -> Any:
    if "content" in ticket:
        return CommitOperationAdd(name, base64.b64decode(ticket["content"]))
    return compat.add_uploaded(name, ticket["sha256"], ticket["size"])

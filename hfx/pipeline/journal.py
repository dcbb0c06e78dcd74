"""Notes on finished work, from which a later run resumes."""

import json
import posixpath
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import asdict, replace
from functools import reduce
from itertools import count, takewhile
from threading import Lock
from typing import Any

from hfx.common.errors import MissingError
from hfx.common.threads import map_io
from hfx.data.infer import InferredTypes
from hfx.data.schema import Schema
from hfx.format import cleanup, names
from hfx.format.manifest import FORMAT, StoredFile, checksum, from_json
from hfx.format.names import PatternResolver
from hfx.format.snapshot import Snapshot
from hfx.pipeline.tasks import ExportContext, Task, UploadedFile, Written
from hfx.stores.base import Change, Store, UploadReceipt

_PUBLISHED_AT_ONCE = 100
_DONE = "done"


class Journal:
    """One note for each finished shard and task, named `<task key>.<shard number or done>`."""

    def __init__(
        self,
        snapshot: Snapshot,
        export: ExportContext,
        begin: Callable[[], None],
        held_back: Collection[str | None],
    ) -> None:
        """`begin` runs before files become readable. Those with a checksum `held_back` can wait."""
        self._export, self._store, self._id = export, export.store, export.id
        self._files = snapshot.files
        self._notes = self._store.scratch()
        self._begin, self._held_back = begin, held_back
        self._lock = Lock()
        self._seen: set[str] = set()
        self.unpublished: dict[str, UploadReceipt] = {}
        self.finished_bytes = self._news = 0
        # Task key to the runs that left notes on it, each with its notes by their last name.
        self._earlier: dict[str, dict[str, dict[str, Any]]] = defaultdict(lambda: defaultdict(dict))
        # The runs whose notes this one has taken up.
        self.consulted: set[str] = set()
        listing = self._files if self._notes is self._store else self._notes.files()
        paths = PatternResolver(listing).resolve(f"{names.workspace_of('*')}/*.note")
        runs = filter(None, set(map(names.writer_of, paths)))
        running = {run for run in runs if self._store.locks.is_held(names.lock_of(run))}
        paths = [path for path in paths if names.writer_of(path) not in running]
        for path, note in zip(paths, map_io(self._read, paths), strict=True):
            if note:
                folder, base = posixpath.split(path)
                key, last, _ = base.split(".")
                self._earlier[key][folder][last] = note

    def resumed(self, task: Task) -> Task:
        """The task with the most that any earlier run has left of it."""
        runs = self._earlier.get(task.key, {})
        self.consulted.update(filter(None, map(names.writer_of, runs)))
        found = [self._resumed(task, notes) for notes in runs.values()]
        return max(found, key=lambda t: (bool(t.earlier), len(t.earlier_shards)), default=task)

    def earlier_types(self, key: str, guess: InferredTypes) -> InferredTypes:
        """What earlier runs have learnt of the same inputs, or else the guess."""
        runs = self._earlier.get(key, {}).values()
        learnt = [guess.from_json(notes[_DONE]["types"]) for notes in runs]
        return reduce(lambda one, other: one.merge(other), learnt) if learnt else guess

    def note_types(self, key: str, types: InferredTypes) -> None:
        self._write(key, _DONE, {"types": types.to_json()})

    def note_shard(self, task: Task, index: int, shard: UploadedFile) -> None:
        if not task.is_computed:  # No shard but a task's last tells where its input ends.
            self._write(task.key, str(index), _dump(shard))
        self.add(shard)

    def note_written(self, task: Task, written: Written) -> None:
        note = {
            "shards": [_dump(shard) for shard in written.shards],
            "skipped": written.skipped,
            "contents": written.contents,
            "rows": written.rows,
            "types": written.types and written.types.to_json(),
        }
        if task.is_provable or not task.is_computed:
            self._write(task.key, _DONE, note)
        for file in written.shards:
            self.add(file)

    def add(self, finished: UploadedFile) -> None:
        with self._lock:
            if finished.file.path not in self._seen:
                self._seen.add(finished.file.path)
                self.unpublished[finished.file.path] = finished.receipt
                self.finished_bytes += finished.file.bytes
                self._news += finished.file.xxh3 not in self._held_back
        if self._news >= _PUBLISHED_AT_ONCE:
            self.publish()

    def publish(self) -> None:
        """Make the finished files readable."""
        with self._lock:
            if self.unpublished and self._store.has_history:
                self._begin()
                with self._export.store.turn():
                    self._store.publish(self.unpublished)
            self.unpublished, self._news = {}, 0

    def resumed_runs(self, shards: Iterable[StoredFile]) -> set[str]:
        """The earlier runs that had written some of these very shards."""
        checksums = {shard.xxh3 for shard in shards}
        return {
            names.writer_of(folder) or ""
            for runs in self._earlier.values()
            for folder, notes in runs.items()
            for note in notes.values()
            for shard in note.get("shards", [note])
            if "file" in shard and shard["file"]["xxh3"] in checksums
        }

    def _resumed(self, task: Task, notes: dict[str, Any]) -> Task:
        done = notes.get(_DONE)
        numbered = (notes[name] for name in takewhile(notes.__contains__, map(str, count())))
        noted = [self._load(note) for note in (done["shards"] if done else numbered)]
        shards = list(takewhile(self._is_intact, noted))
        task = task if task.is_computed else replace(task, earlier_shards=shards)
        if not done or len(shards) < len(noted):
            return task
        # Otherwise it reads the rows again, and so meets the bad lines.
        if done["skipped"] and not (task.export.skip_bad_lines and task.rejects_path.exists()):
            return task
        types = task.types and done["types"] and task.types.from_json(done["types"])
        facts = done["skipped"], done["contents"]
        return replace(task, earlier=Written(types or None, done["rows"], shards, *facts))

    def _load(self, note: dict[str, Any]) -> UploadedFile:
        file = from_json(StoredFile, note["file"])
        schema = note["schema"] and Schema(note["schema"])
        draft = staged if (staged := names.staged(file.path)) in self._files else file.path
        return UploadedFile(file, note["receipt"], schema, note["digest"], draft)

    def _is_intact(self, finished: UploadedFile) -> bool:
        if finished.receipt:  # The store holds it outside the listing.
            return True
        info = self._files.get(finished.draft)
        if info is None or info.size != finished.file.bytes:
            return False
        if not self._store.is_local:
            return True
        with suppress(MissingError), self._export.file(finished).open() as stream:
            return checksum(stream) == finished.file.xxh3
        return False

    def _write(self, key: str, last: str, note: dict[str, Any]) -> None:
        path = f"{names.workspace_of(self._id)}/{key}.{last}.note"
        self._notes.commit(Change("Note", {path: json.dumps({"format": FORMAT, **note}).encode()}))

    def _read(self, path: str) -> dict[str, Any] | None:
        try:
            note = json.loads(self._notes.read(path) or b"")
        except ValueError:  # Cut by a crash.
            return None
        return note if isinstance(note, dict) and note.get("format") == FORMAT else None


def drop_notes(store: Store, export_ids: Collection[str]) -> None:
    """Those that are kept apart. Notes in the destination go with their export."""
    if (notes := store.scratch()) is not store:
        notes.commit(Change("Drop notes", removals=cleanup.notes_of(notes.files(), export_ids)))


def _dump(finished: UploadedFile) -> dict[str, Any]:
    file, spec = asdict(finished.file), finished.schema and finished.schema.spec
    return {"file": file, "receipt": finished.receipt, "schema": spec, "digest": finished.digest}

"""Notes on finished work, from which a later run resumes."""

import json
import posixpath
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import reduce
from itertools import count, takewhile
from threading import Lock
from typing import Any

from hfx.features.schema import Schema
from hfx.features.shape import Shape
from hfx.format import names
from hfx.format.layout import Layout
from hfx.format.manifest import FORMAT, Stored, checksum
from hfx.format.patterns import Resolver
from hfx.targets.base import Change, Removal, Ticket
from hfx.tasks import Finished, Outcome, Task

_PUBLISHED_AT_ONCE = 100
_DONE = "done"


class Journal:
    """One note for each finished shard and task, named `<task key>.<shard number or done>`."""

    def __init__(self, layout: Layout, export_id: str) -> None:
        self._target, self._files, self._id = layout.target, layout.files, export_id
        self._store = self._target.journal
        self._lock = Lock()
        self._seen: set[str] = set()
        self._unpublished: dict[str, Ticket] = {}
        self.finished_bytes = 0
        # Task key to the runs that left notes on it, each with its notes by their last name.
        self._earlier: dict[str, dict[str, dict[str, Any]]] = defaultdict(lambda: defaultdict(dict))
        # The runs whose notes this one has taken up.
        self._consulted: set[str] = set()
        listing = self._files if self._store is self._target else self._store.files()
        paths = Resolver(listing).resolve(f"{names.workspace_of('*')}/*.note")
        with ThreadPoolExecutor(16) as pool:
            for path, note in zip(paths, pool.map(self._read, paths), strict=True):
                if note:
                    folder, base = posixpath.split(path)
                    key, last, _ = base.split(".")
                    self._earlier[key][folder][last] = note

    def earlier(self, task: Task) -> Outcome:
        """The most that any earlier run has left of this task."""
        runs = self._earlier.get(task.key, {})
        self._consulted.update(runs)
        outcomes = [self._outcome(notes) for notes in runs.values()]
        return max(outcomes, key=lambda each: (each.complete, len(each.shards)), default=Outcome())

    def earlier_shape(self, key: str) -> Shape | None:
        runs = self._earlier.get(key, {}).values()
        shapes = [Shape.from_json(notes[_DONE]["shape"]) for notes in runs]
        return reduce(Shape.merge, shapes) if shapes else None

    def note_shape(self, key: str, shape: Shape) -> None:
        self._write(key, _DONE, {"shape": shape.to_json()})

    def note_shard(self, task: Task, index: int, shard: Finished) -> None:
        self._write(task.key, str(index), _dump(shard))
        self.add(shard)

    def note_outcome(self, task: Task, outcome: Outcome) -> None:
        if outcome.complete:
            note = {
                "shards": [_dump(shard) for shard in outcome.shards],
                "rejects": [_dump(file) for file in outcome.rejects],
                "rows": outcome.rows,
                "shape": outcome.shape and outcome.shape.to_json(),
                "warnings": outcome.warnings,
            }
            self._write(task.key, _DONE, note)
        for file in (*outcome.shards, *outcome.rejects):
            self.add(file)

    def add(self, finished: Finished) -> None:
        with self._lock:
            if finished.file.path not in self._seen:
                self._seen.add(finished.file.path)
                self._unpublished[finished.file.path] = finished.ticket
                self.finished_bytes += finished.file.bytes
        self.publish(at_least=_PUBLISHED_AT_ONCE)

    def publish(self, at_least: int = 1) -> None:
        """Make the finished files readable."""
        with self._lock:
            if len(self._unpublished) >= at_least:
                self._target.publish(self._unpublished)
                self._unpublished = {}

    def clear(self, ended: set[str], *, consulted: bool) -> None:
        """Drop notes that are kept apart. Those in the destination go with their export."""
        if self._store is not self._target:
            folders = {names.workspace_of(export_id) for export_id in ended}
            folders |= self._consulted if consulted else set()
            paths = [path for path in self._store.files() if posixpath.dirname(path) in folders]
            self._store.commit(Change("Drop notes", removals=[list(map(Removal, paths))]))

    def _outcome(self, notes: dict[str, Any]) -> Outcome:
        done = notes.get(_DONE)
        numbered = (notes[name] for name in takewhile(notes.__contains__, map(str, count())))
        noted = [_load(note) for note in (done["shards"] if done else numbered)]
        shards = list(takewhile(self._is_intact, noted))
        rejects = [_load(note) for note in done["rejects"]] if done else []
        if not done or len(shards) < len(noted) or not all(map(self._is_intact, rejects)):
            return Outcome(shards)
        shape = done["shape"] and Shape.from_json(done["shape"])
        return Outcome(shards, rejects, True, done["rows"], shape=shape, warnings=done["warnings"])

    def _is_intact(self, finished: Finished) -> bool:
        file = finished.file
        if finished.ticket:  # The store holds it outside the listing.
            return True
        if file.path not in self._files or self._files[file.path].size != file.bytes:
            return False
        if not self._target.local_path(file.path):
            return True
        with self._target.open(file.path) as stream:
            return checksum(stream) == file.xxh3

    def _write(self, key: str, last: str, note: dict[str, Any]) -> None:
        path = f"{names.workspace_of(self._id)}/{key}.{last}.note"
        self._store.commit(Change("Note", {path: json.dumps({"format": FORMAT, **note}).encode()}))

    def _read(self, path: str) -> dict[str, Any] | None:
        try:
            note = json.loads(self._store.read(path) or b"")
        except ValueError:  # Cut by a crash.
            return None
        return note if isinstance(note, dict) and note.get("format") == FORMAT else None


def _dump(finished: Finished) -> dict[str, Any]:
    spec = finished.schema and finished.schema.spec
    return {**vars(finished), "file": asdict(finished.file), "schema": spec}


def _load(note: dict[str, Any]) -> Finished:
    schema = note["schema"] and Schema(note["schema"])
    return Finished(Stored(**note["file"]), note["ticket"], schema, note["digest"])

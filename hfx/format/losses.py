"""What a commit would lose that its call does not plainly replace. That needs `overwrite`.

A new rule is one more function here that `losses` calls.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from hfx.common.errors import HfxError
from hfx.common.text import counted, listed
from hfx.data.spec import Spec, is_list, is_struct, join
from hfx.format import cleanup, inputs
from hfx.format.manifest import SplitRecord
from hfx.format.names import (
    DEFAULT_CONFIG,
    STATE,
    are_parquet,
    builder_of,
    exports_in,
    label,
    suffix_of,
)
from hfx.format.operations import Commit, Replace
from hfx.format.snapshot import Snapshot

_APPEND = "To add the new rows instead, pass append=True (--append)."
_BESIDE = "To write beside it instead, save one dataset at a time and name its split (--split)."
_MIGRATE = "To keep those rows, run `hfx migrate` on it, and then append or choose another split."
_ELSEWHERE = "To keep both, write to another path."


class Loss(NamedTuple):
    """Something that would go, and what the caller may have meant instead."""

    what: str
    cure: str = ""


def losses(snapshot: Snapshot, commit: Commit) -> list[Loss]:
    """As far as is known: ask before the rows are written, and again when they are."""
    replacements = [each for each in commit.operations if isinstance(each, Replace)]
    by_key = {operation.key: operation for operation in replacements}
    found = [*_saved_directory(snapshot, commit), *_hidden_from_stock(snapshot, commit)]
    for old in commit.dropped(snapshot):
        if (new := by_key.get(old.key)) is None:
            found.append(Loss(f"{_named(snapshot, old)}, which the call does not name", _BESIDE))
        elif old.shards and new.rows == 0:
            found.append(Loss(f"{_named(snapshot, old)}, as the new data has no rows"))
        elif old.shards:
            found += _files_of_others(snapshot, commit, old)
            found += _not_converted_again(snapshot, old, new)
            found += _not_migrated_again(snapshot, old, new)
            found += _of_its_own_source(snapshot, old, replacements)
    return found


def require_no_loss(snapshot: Snapshot, commit: Commit) -> None:
    if found := losses(snapshot, commit):
        gone = "; and ".join(loss.what for loss in found[:4]) + "; and more" * (len(found) > 4)
        cures = "".join(f" {cure}" for cure in dict.fromkeys(each.cure for each in found) if cure)
        raise HfxError(
            f"Nothing was changed, because {snapshot.store} would lose {gone}. If that is meant, "
            f"pass overwrite=True (--overwrite).{cures}"
        )


def _saved_directory(snapshot: Snapshot, commit: Commit) -> Iterator[Loss]:
    named = {operation.key for operation in commit.operations}
    for key, rows in commit.retired_splits.items():
        if not (snapshot.store.has_history and key in named):
            count = "" if rows is None else f" ({counted(rows, 'row')})"
            yield Loss(f"the split {label(key)!r}{count} that save_to_disk wrote there", _MIGRATE)


def _files_of_others(snapshot: Snapshot, commit: Commit, old: SplitRecord) -> Iterator[Loss]:
    """A repository's history keeps them."""
    others = [shard.path for shard in old.shards if not shard.xxh3]
    if others and not snapshot.store.has_history:
        removals = cleanup.replaced_files(snapshot, _staying(snapshot, commit), commit.protected)
        if paths := sorted({removal.path for removal in removals}.intersection(others)):
            yield Loss(f"{listed(paths, 4)}, which hfx did not write", _APPEND)


def _hidden_from_stock(snapshot: Snapshot, commit: Commit) -> Iterator[Loss]:
    """Files that stay, but that `load_dataset` reads now and the new card will not name."""
    staying = _staying(snapshot, commit)
    loaded = {shard.path: s.key for s in snapshot.splits if s.foreign for shard in s.shards}
    loose = {path: (DEFAULT_CONFIG, name) for name, own in snapshot.loose.items() for path in own}
    if not are_parquet(loose):  # Stock reads one format. Files of others are companions.
        suffixes = Counter(map(suffix_of, sorted(loose.keys() & commit.protected) or loose))
        most = max(suffixes.values())
        if most == 1:
            loose = {p: key for p, key in loose.items() if not _is_note(snapshot, p, key[1])}
        loaded = {path: key for path, key in loose.items() if suffixes[suffix_of(path)] == most}
    others = {shard.path for split in staying for shard in split.shards}.union(commit.protected)
    others |= {each.path for each in cleanup.replaced_files(snapshot, staying, commit.protected)}
    # A repository may have a named split replaced, and the data may be read from those files.
    replacements = [new for new in commit.operations if isinstance(new, Replace)]
    meant = {new.key for new in replacements if new.is_edit or snapshot.store.has_history}
    # A dataset in a subfolder is loaded by its own path.
    inner = [f"{folder}/" for folder in exports_in(snapshot.files)]
    inner += [path.removesuffix(STATE) for path in snapshot.files if path.endswith(f"/{STATE}")]
    hidden = [path for path, key in loaded.items() if not (key in meant or path in others)]
    if paths := listed((path for path in hidden if not path.startswith(tuple(inner))), 4):
        yield Loss(f"the rows that load_dataset reads from {paths} (the files stay)", _ELSEWHERE)


def _is_note(snapshot: Snapshot, path: str, split: str) -> bool:
    """Stock loads a lone `notes.txt` or `plot.png` too, but nobody means that as a dataset."""
    is_small = snapshot.files[path].size < 1 << 20
    return is_small and builder_of(path) in ("text", "imagefolder") and split not in path


def _not_migrated_again(snapshot: Snapshot, old: SplitRecord, new: Replace) -> Iterator[Loss]:
    if new.details.is_migrated and not (new.converts or old.foreign or old.details.is_migrated):
        what = f"rows that were converted, saved, appended or edited in {_named(snapshot, old)}"
        yield Loss(what, "To keep both, migrate to another path (--to).")


def _not_converted_again(snapshot: Snapshot, old: SplitRecord, new: Replace) -> Iterator[Loss]:
    if not new.converts or old.foreign:
        return
    carried = set(new.details.inputs)  # An export that is converted brings its own inputs along.
    name = label(old.key)
    if not old.details.is_converted:
        yield Loss(f"rows that were saved, appended or edited in {_named(snapshot, old)}", _APPEND)
    elif others := [
        each.name for each in inputs.not_among(new.converts, old) if each not in carried
    ]:
        yield Loss(f"the rows of split {name!r} that came from {listed(others, 3)}", _APPEND)


def _of_its_own_source(
    snapshot: Snapshot, old: SplitRecord, replacements: Sequence[Replace]
) -> Iterator[Loss]:
    """The rows may go to several splits, as after `train_test_split`."""
    readers = [new for new in replacements if any(read.key == old.key for read in new.reads)]
    if not readers:
        return
    where, rows = f"split {label(old.key)!r}, which the data is read from", snapshot.rows_of(old)
    if (kept := _rows_kept(old, readers, rows)) < rows:
        yield Loss(f"{rows - kept:,} of the {counted(rows, 'row')} of {where}", _ELSEWHERE)
    features = old.details.own_features or snapshot.features_of(old)
    gone = {path for new in readers if new.features for path in _lacking(features, new.features)}
    unwritten = (read for new in readers if new.features is None for read in new.reads)
    gone |= {name for read in unwritten for name in read.removed if name in features}
    if gone:
        columns = listed(map(repr, sorted(gone)))
        yield Loss(f"the column{'s' * (len(gone) > 1)} {columns} of {where}", _ELSEWHERE)


def _rows_kept(old: SplitRecord, readers: Sequence[Replace], rows: int) -> int:
    """At most how many of its rows the readers hold."""
    reads = [read for new in readers for read in new.reads if read.key == old.key]
    most = min(rows, max(rows if read.opened_with is None else read.opened_with for read in reads))
    if all(new.rows is not None for new in readers):
        most = min(most, sum(new.rows or 0 for new in readers))
    if any(read.numbers is None for read in reads):
        return most
    is_kept = np.zeros(max(read.opened_with or rows for read in reads), bool)
    for numbers in (read.numbers for read in reads):
        where = slice(numbers.start, numbers.stop) if isinstance(numbers, range) else numbers
        is_kept[where] = True
    return min(most, int(is_kept.sum()))


def _lacking(old: Spec, new: Spec, path: str = "") -> Iterator[str]:
    """The columns, and fields within them, that only `old` has."""
    if is_list(old) and is_list(new):
        yield from _lacking(old["feature"], new["feature"], f"{path}[]")
    elif is_struct(old) and is_struct(new):
        for name, spec in old.items():
            if name in new:
                yield from _lacking(spec, new[name], join(path, name))
            else:
                yield join(path, name)


def _staying(snapshot: Snapshot, commit: Commit) -> list[SplitRecord]:
    dropped = {split.key for split in commit.dropped(snapshot)}
    return [split for split in snapshot.splits if split.key not in dropped]


def _named(snapshot: Snapshot, split: SplitRecord) -> str:
    with suppress(HfxError):  # Damage does not matter in what is being replaced.
        return f"the split {label(split.key)!r} ({counted(snapshot.rows_of(split), 'row')})"
    return f"the split {label(split.key)!r}"

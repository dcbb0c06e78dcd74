"""What a summary warns of because a later call or reader would get other rows than expected."""

import posixpath
import re
from collections.abc import Iterator, Sequence

from hfx.api.opening import split_of_parent
from hfx.common.text import listed
from hfx.data.spec import NULL, walk
from hfx.format import inputs
from hfx.format.details import JSON_TEXT
from hfx.format.manifest import SplitRecord
from hfx.format.names import label
from hfx.format.snapshot import Snapshot
from hfx.pipeline.attempts import SplitState
from hfx.sources.base import Source
from hfx.sources.inflate import COMPRESSED


def of_call(snapshot: Snapshot, states: Sequence[SplitState]) -> Iterator[str]:
    """`snapshot` is the destination before the call."""
    store, before = snapshot.store, {split.key: split for split in snapshot.splits}
    if not snapshot.marker and split_of_parent(store, None):
        name = posixpath.basename(store.address)
        yield (
            f"{store} is an export of its own, and the split {name!r} of {store.at('..')} stays as "
            f"it was. To change that split, save to that folder with split={name!r} (--split)."
        )
    for state in states:
        split, old = state.split, before.get(state.split.key)
        if old and split.append:
            yield from _plain_beside_text(state, old)
        elif old and not (split.inputs or inputs.records_in(split.details)):
            yield from _forgotten_inputs(old)


def repeated_inputs(
    snapshot: Snapshot, source: Source, now: Sequence[SplitRecord]
) -> Iterator[str]:
    """A file that was compressed or renamed, as when logs are rotated, counts as a new one."""
    converted = {split.key for split in source.splits if split.inputs}
    appended = converted & {split.key for split in source.splits if split.append}
    before = {s.key: set(inputs.records_of(s)) for s in snapshot.splits if s.key in appended}
    for split in now:
        if split.key not in converted:
            continue
        old, records = before.get(split.key, set()), inputs.records_of(split)
        contents = {each.content: each.name for each in old if each.content and each.bytes}
        stems: dict[str, str] = {}
        pairs = []
        for each in records:
            twin = stems.setdefault(re.sub(f"(?i){COMPRESSED}$", "", each.name), each.name)
            if each not in old and (twin := contents.get(each.content, twin)) != each.name:
                pairs.append(f"{each.name} and {twin}")
        if pairs:
            yield (
                f"Split {label(split.key)!r} may hold rows twice, from {listed(pairs, 3)}. If so, "
                "keep one of each, and convert all files again without append."
            )


def _plain_beside_text(state: SplitState, old: SplitRecord) -> Iterator[str]:
    new = set(state.expected.details.get(JSON_TEXT, ())) - set(old.details.get(JSON_TEXT, ()))
    if paths := [repr(at) for at, node in walk(old.features or {}) if at in new and node != NULL]:
        yield (
            f"The older rows of {label(old.key)!r} may hold plain strings in {listed(paths)}, and "
            "the new ones JSON text. Convert all files again without append to make them alike."
        )


def _forgotten_inputs(old: SplitRecord) -> Iterator[str]:
    if names := [each.name for each in inputs.records_in(old.details)]:
        yield (
            f"Split {label(old.key)!r} no longer counts as converted from {listed(names, 3)}, so "
            "appending those files with convert would add their rows again."
        )

"""Find the episodes, or the steps, in a tree of arrays."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import pairwise
from typing import Any

import numpy as np

from hfx.common.errors import HfxError
from hfx.common.text import listed
from hfx.sources.arrays.tree import Leaf, Tree, join

_EPISODE_WORD = "(?:episode|demo|traj(?:ectory)?)"
_EPISODE_GROUP = re.compile(rf"{_EPISODE_WORD}_(\d+)")
_EPISODE_FILE = re.compile(rf"[/\\]{_EPISODE_WORD}[-_]?(\d{{1,18}})\.[^/\\]*$")
_EPISODE_ENDS = "meta/episode_ends"
_END_FLAGS = ("terminals", "timeouts", "terminations", "truncations", "dones")
_NEVER_ROWS = ("metadata/", "meta/")


@dataclass(frozen=True)
class Episode:
    """The arrays under `group`: whole, or the rows in `span` of arrays that episodes share."""

    group: str
    span: range | None
    # By column. The shapes are those of this episode.
    leaves: Mapping[str, Leaf]
    attributes: Mapping[str, Any]

    @property
    def weight(self) -> int:
        return sum(math.prod(leaf.shape) * _width(leaf) for leaf in self.leaves.values())


@dataclass
class EpisodeLayout:
    """Where the episodes of one container lie."""

    name: str
    episodes: list[Episode]
    by_step: bool
    # All that is not row data.
    other_arrays: dict[str, Leaf] = field(default_factory=dict)
    attributes: dict[str, dict[str, Any]] = field(default_factory=dict)


def find_layout(tree: Tree, where: str, rows: str | None, chosen: Sequence[str]) -> EpisodeLayout:
    nodes = dict(tree.walk())
    leaves = {path: leaf for path, leaf in nodes.items() if leaf}
    if not leaves:
        raise HfxError(f"{where} holds no arrays.")
    groups = _episode_groups(nodes)
    if groups:
        layout = EpisodeLayout(
            "episode groups", _grouped(tree, groups, leaves, chosen), rows == "step"
        )
    else:
        layout = _flat(tree, where, leaves, rows, chosen)
    used = {join(each.group, name) for each in layout.episodes for name in each.leaves}
    layout.other_arrays = {path: leaf for path, leaf in leaves.items() if path not in used}
    if not used:
        raise HfxError(f"No array in {where} is chosen as rows. It holds: {_described(leaves)}.")
    for path in nodes.keys() - groups.keys():
        if attributes := tree.attributes(path):
            layout.attributes[path] = attributes
    layout.attributes = dict(sorted(layout.attributes.items()))
    return layout


def _episode_groups(nodes: Mapping[str, Leaf | None]) -> dict[str, int]:
    """Minari's `episode_N` and robomimic's `data/demo_N`, in numeric order."""
    for parent in ("", "data/"):
        numbered = {
            path: int(match[1])
            for path, leaf in nodes.items()
            if not leaf and path.startswith(parent)
            if (match := _EPISODE_GROUP.fullmatch(path.removeprefix(parent)))
        }
        if numbered:
            return dict(sorted(numbered.items(), key=lambda item: item[1]))
    return {}


def _grouped(
    tree: Tree, groups: Mapping[str, int], leaves: Mapping[str, Leaf], chosen: Sequence[str]
) -> list[Episode]:
    depth = next(iter(groups)).count("/") + 1
    members: dict[str, dict[str, Leaf]] = {group: {} for group in groups}
    for path, leaf in leaves.items():
        pieces = path.split("/")
        group, name = "/".join(pieces[:depth]), "/".join(pieces[depth:])
        if group in members and _is_chosen(name, chosen):
            members[group][name] = leaf
    return [
        Episode(group, None, members[group], {"id": number, **tree.attributes(group)})
        for group, number in groups.items()
    ]


def _flat(
    tree: Tree, where: str, leaves: Mapping[str, Leaf], rows: str | None, chosen: Sequence[str]
) -> EpisodeLayout:
    is_buffer = _EPISODE_ENDS in leaves and any(path.startswith("data/") for path in leaves)
    group = "data" if is_buffer else ""
    columns = {
        name: leaf
        for path, leaf in leaves.items()
        if leaf.shape and path.startswith(join(group, ""))
        if _is_chosen(name := path.removeprefix(join(group, "")), chosen)
        if chosen or not path.startswith(_NEVER_ROWS)
    }
    if len(lengths := {leaf.shape[0] for leaf in columns.values()}) > 1:
        raise HfxError(
            f"The layout of {where} is ambiguous: its arrays differ in their first dimension. "
            "Name those that are the rows with --arrays (arrays=), such as --arrays "
            f"{next(iter(columns))!r}; the others are kept beside them. "
            f"It holds: {_described(leaves)}."
        )
    steps = lengths.pop() if lengths else 0

    def episode(number: int, span: range) -> Episode:
        own = {n: leaf._replace(shape=(len(span), *leaf.shape[1:])) for n, leaf in columns.items()}
        return Episode(group, span, own, {"id": number})

    if is_buffer:
        ends = _stated_ends(tree, where, steps)
    elif match := _EPISODE_FILE.search(where):
        return EpisodeLayout(
            "episode file", [episode(int(match[1]), range(steps))], rows != "episode"
        )
    elif rows == "episode":
        ends = _flagged_ends(tree, where, leaves, steps)
    else:
        return EpisodeLayout("flat", [Episode(group, range(steps), columns, {})], by_step=True)
    spans = [range(start, stop) for start, stop in pairwise([0, *ends])]
    episodes = [episode(number, span) for number, span in enumerate(spans)]
    return EpisodeLayout("replay buffer" if is_buffer else "flat", episodes, rows == "step")


def _stated_ends(tree: Tree, where: str, steps: int) -> list[int]:
    ends: list[int] = tree.read(_EPISODE_ENDS).ravel().tolist()
    if ends != sorted(ends) or min(ends, default=0) < 0 or (ends[-1] if ends else 0) != steps:
        raise HfxError(
            f"{_EPISODE_ENDS} in {where} does not rise to the {steps:,} steps of its arrays. "
            "The store may not have been written to its end."
        )
    return ends


def _flagged_ends(tree: Tree, where: str, leaves: Mapping[str, Leaf], steps: int) -> list[int]:
    flags = [
        name for name in _END_FLAGS if name in leaves and math.prod(leaves[name].shape) == steps
    ]
    if not flags:
        raise HfxError(
            f"{where} does not say where its episodes end: it has no {_EPISODE_ENDS}, and none "
            f"of {', '.join(_END_FLAGS)}. Use --rows step; or if it is one episode, name it like "
            "episode_0."
        )
    ended = np.logical_or.reduce([tree.read(name).ravel() != 0 for name in flags])
    return sorted({*(np.flatnonzero(ended) + 1).tolist(), steps} - {0})


def _is_chosen(name: str, chosen: Sequence[str]) -> bool:
    return not chosen or any(
        name == glob or name.startswith(f"{glob}/") or fnmatchcase(name, glob) for glob in chosen
    )


def _described(leaves: Mapping[str, Leaf]) -> str:
    return listed((f"{path} {leaf.shape} {leaf.dtype}" for path, leaf in leaves.items()), 40)


def _width(leaf: Leaf) -> int:
    """The bytes of an element, or a guess where they vary."""
    if leaf.ragged or leaf.dtype == "jpeg":
        return 4096
    return int(bits[1]) // 8 if (bits := re.search(r"(\d+)", leaf.dtype)) else 8

"""Find the episodes, or the steps, in a tree of arrays.

One small adapter shows each container as a `Tree`. `layouts` finds the episodes in a tree,
`columns` and `rows` choose their features, and `part` reads them.
"""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cache
from itertools import pairwise, starmap
from typing import Any, NamedTuple

import numpy as np

from hfx.common.errors import HfxError
from hfx.common.text import listed
from hfx.episodes.model import END_FLAGS, ID, doubts_about_ends, flagged_ends, timeline
from hfx.episodes.tree import Array, Leaf, Tree, TreeView, join, objects

_EPISODE_WORD = "(?:episode|demo|traj(?:ectory)?)"
_EPISODE_GROUP = re.compile(rf"{_EPISODE_WORD}_(\d+)")
_EPISODE_FILE = re.compile(rf"[/\\]{_EPISODE_WORD}[-_]?(\d{{1,18}})\.[^/\\]*$")
# RoboMIND's `NAME/data/trajectory.hdf5`, and DROID's `NAME/trajectory.h5`.
_EPISODE_FOLDER = re.compile(r"([^/\\]+)[/\\](data[/\\])?trajectory\.[^/\\]*$")
_EPISODE_ENDS = "meta/episode_ends"
_NEVER_ROWS = ("metadata/", "meta/")


@dataclass(frozen=True)
class Episode:
    """The arrays under `group`: whole, or the rows in `span` of arrays that episodes share."""

    group: str
    span: range | None
    # By column. The shapes are those of this episode.
    leaves: Mapping[str, Leaf]
    attributes: Mapping[str, Any]

    # Set once all episodes of the split are known.
    steps: int = 0

    @property
    def weight(self) -> int:
        return sum(leaf.weight for leaf in self.leaves.values())

    @property
    def sizes(self) -> dict[str, int]:
        """The first dimension of each array."""
        return {name: leaf.shape[0] for name, leaf in self.leaves.items() if leaf.shape}


@dataclass
class EpisodeLayout:
    """Where the episodes of one container lie."""

    name: str
    episodes: list[Episode]
    by_step: bool
    # Whether the ids only count the episodes, so that they can go on from those of another file.
    is_counted: bool = False
    warnings: Sequence[str] = ()
    # All that is not row data.
    other_arrays: dict[str, Leaf] = field(default_factory=dict)
    attributes: dict[str, dict[str, Any]] = field(default_factory=dict)


class Place(NamedTuple):
    """Where a container lies, which may say that it is one episode."""

    where: str
    # Relative to what all inputs share.
    name: str

    @property
    def folder(self) -> str | None:
        """The name of the folder that stands for its episode."""
        match = _EPISODE_FOLDER.search(self.where)
        return match[1] if match and (match[2] or "/" in self.name) else None


def find_layout(tree: Tree, place: Place, rows: str | None, chosen: Sequence[str]) -> EpisodeLayout:
    where = place.where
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
        layout = _flat(tree, place, leaves, rows, chosen)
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
        Episode(group, None, members[group], {ID: number, **tree.attributes(group)})
        for group, number in groups.items()
    ]


def _flat(
    tree: Tree, place: Place, leaves: Mapping[str, Leaf], rows: str | None, chosen: Sequence[str]
) -> EpisodeLayout:
    is_buffer = _EPISODE_ENDS in leaves and any(path.startswith("data/") for path in leaves)
    group = "data" if is_buffer else ""
    columns = {
        name: leaf
        for path, leaf in leaves.items()
        if leaf.shape and path.startswith(join(group, ""))
        if _is_chosen(name := path.removeprefix(join(group, "")), chosen)
        if chosen or not path.startswith(_NEVER_ROWS)
        if not leaf.is_aside
    }
    if not is_buffer and (alone := _one_episode(place, leaves, columns, rows)):
        return alone
    if len(lengths := {leaf.shape[0] for leaf in columns.values()}) > 1:
        raise _ambiguous(place.where, leaves, columns)
    steps, doubts = lengths.pop() if lengths else 0, []
    if is_buffer:
        ends = _stated_ends(tree, place.where, steps)
    elif rows == "episode":
        flags = _flags(tree, place.where, leaves, steps)
        ends = sorted({*flagged_ends(flags).tolist(), steps} - {0})
        doubts = list(doubts_about_ends(flags, place.where))
    else:
        return EpisodeLayout("flat", [Episode(group, range(steps), columns, {})], by_step=True)
    episodes = []
    for number, span in enumerate(starmap(range, pairwise([0, *ends]))):
        own = {n: leaf._replace(shape=(len(span), *leaf.shape[1:])) for n, leaf in columns.items()}
        episodes.append(Episode(group, span, own, {ID: number}))
    name = "replay buffer" if is_buffer else "flat"
    return EpisodeLayout(name, episodes, rows == "step", True, doubts)


def _one_episode(
    place: Place, leaves: Mapping[str, Leaf], columns: Mapping[str, Leaf], rows: str | None
) -> EpisodeLayout | None:
    if match := _EPISODE_FILE.search(place.where):
        name, attributes = "episode file", {}
    elif place.folder and not {"terminals", "timeouts"} & leaves.keys():
        match = _EPISODE_GROUP.fullmatch(place.folder)
        name, attributes = "episode folder", {"folder": place.folder}
    else:
        return None
    episode = Episode("", None, columns, {ID: int(match[1]) if match else 0, **attributes})
    (steps,) = timeline([episode.sizes]).lengths
    # An array of one row, such as an instruction, is about the whole episode.
    if set(episode.sizes.values()) - {0, 1, steps, steps + 1}:
        raise _ambiguous(place.where, leaves, columns)
    return EpisodeLayout(name, [episode], rows != "episode", is_counted=not match)


def _ambiguous(where: str, leaves: Mapping[str, Leaf], columns: Mapping[str, Leaf]) -> HfxError:
    return HfxError(
        f"The layout of {where} is ambiguous: its arrays differ in their first dimension. "
        "Name those that are the rows with --arrays (arrays=), such as --arrays "
        f"{next(iter(columns))!r}; the others are kept beside them. "
        f"It holds: {_described(leaves)}."
    )


def _stated_ends(tree: Tree, where: str, steps: int) -> list[int]:
    ends: list[int] = tree.read(_EPISODE_ENDS).ravel().tolist()
    if ends != sorted(ends) or min(ends, default=0) < 0 or (ends[-1] if ends else 0) != steps:
        raise HfxError(
            f"{_EPISODE_ENDS} in {where} does not rise to the {steps:,} steps of its arrays. "
            "The store may not have been written to its end."
        )
    return ends


def _flags(tree: Tree, where: str, leaves: Mapping[str, Leaf], steps: int) -> dict[str, Array]:
    flags = [
        name for name in END_FLAGS if name in leaves and math.prod(leaves[name].shape) == steps
    ]
    if not flags:
        raise HfxError(
            f"{where} does not say where its episodes end: it has no {_EPISODE_ENDS}, and none "
            f"of {', '.join(END_FLAGS)}. Use --rows step; or if it is one episode, name it like "
            "episode_0."
        )
    return {name: tree.read(name) for name in flags}


def _is_chosen(name: str, chosen: Sequence[str]) -> bool:
    return not chosen or any(
        name == glob or name.startswith(f"{glob}/") or fnmatchcase(name, glob) for glob in chosen
    )


def _described(leaves: Mapping[str, Leaf]) -> str:
    return listed((f"{path} {leaf.shape} {leaf.dtype}" for path, leaf in leaves.items()), 40)


# ALOHA's array of the frames' sizes, by camera and step.
_SIZES = "compress_len"
_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG\r\n")


def with_frames(tree: Tree, has_ragged_frames: bool) -> Tree:
    sizes = tree.leaf(_SIZES) if _SIZES in tree.children("") else None
    steps = sizes.shape[1] if sizes and len(sizes.shape) == 2 else None
    return _WithFrames(tree, steps, has_ragged_frames) if steps or has_ragged_frames else tree


class _WithFrames(TreeView):
    """Shows such arrays as frames: ALOHA's are padded with zeros, and RoboMIND's are ragged."""

    def __init__(self, tree: Tree, padded_steps: int | None, has_ragged_frames: bool) -> None:
        super().__init__(tree)
        self._padded_steps, self._has_ragged_frames = padded_steps, has_ragged_frames
        self._frame_size = cache(self._first_frame_size)

    def leaf(self, path: str) -> Leaf | None:
        if not (leaf := self._tree.leaf(path)):
            return None
        if size := self._frame_size(path):
            return Leaf(leaf.shape[:1], "jpeg", usual_size=size)
        return leaf._replace(is_aside=path == _SIZES and bool(self._padded_steps))

    def read(self, path: str, rows: slice | None = None) -> Array:
        array = self._tree.read(path, rows)
        if not self._frame_size(path):
            return array
        if array.ndim == 1:
            return objects([frame.tobytes() for frame in array])
        stated = self._tree.read(_SIZES)[:, rows or slice(None)].T
        return objects(list(map(_unpadded, array, stated)))

    def _first_frame_size(self, path: str) -> int:
        """Zero for an array that holds no frames."""
        leaf = self._tree.leaf(path)
        if not (leaf and leaf.dtype == "uint8" and len(leaf.shape) + leaf.ragged == 2):
            return 0
        is_expected = (
            self._has_ragged_frames if leaf.ragged else leaf.shape[0] == self._padded_steps
        )
        first = self._tree.read(path, slice(0, 1))[0] if is_expected and leaf.shape[0] else None
        return len(first) if first is not None and first.tobytes().startswith(_SIGNATURES) else 0


def _unpadded(frame: Array, sizes: Array) -> bytes:
    """The file does not say which size is this camera's. It is the least that cuts only zeros."""
    padded = frame.tobytes()
    used = len(padded.rstrip(b"\0"))
    return padded[: int(min(sizes[np.asarray(sizes >= used)], default=used))]

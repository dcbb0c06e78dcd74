"""Find the episodes, or the steps, in a tree of arrays."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import pairwise, starmap
from typing import Any, NamedTuple

import numpy as np

from hfx.common.errors import HfxError
from hfx.common.text import listed
from hfx.episodes.containers import FRAME_SIZES, Leaf, Tree, WithFrames, join
from hfx.episodes.model import END_FLAGS, ID, flagged_ends, paths_to, timeline

_EPISODE_WORD = "(?:episode|demo|traj(?:ectory)?)"
_EPISODE_GROUP = re.compile(rf"{_EPISODE_WORD}_(\d+)")
_EPISODE_FILE = re.compile(rf"[/\\]{_EPISODE_WORD}[-_]?(\d{{1,18}})\.[^/\\]*$")
_PREFIXED_FILE = re.compile(r"[-_]episode[-_]?(\d{1,18})\.[^/\\]*$")
# RoboMIND's `NAME/data/trajectory.hdf5`, and DROID's `NAME/trajectory.h5`.
_EPISODE_FOLDER = re.compile(r"([^/\\]+)[/\\](data[/\\])?trajectory\.[^/\\]*$")
_EPISODE_ENDS = "meta/episode_ends"
_METADATA_GROUPS = ("metadata/", "meta/")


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
    def sizes(self) -> dict[str, int]:
        """The first dimension of each array."""
        return {name: leaf.shape[0] for name, leaf in self.leaves.items() if leaf.shape}


@dataclass
class Layout:
    """Where the episodes of one container lie."""

    name: str
    episodes: list[Episode]
    by_step: bool
    # Whether the ids only count the episodes, so that they can go on from those of another file.
    is_counted: bool = False
    # For the steps of flat arrays, the flags that end an episode.
    flags: Sequence[str] = ()
    # All that is not row data.
    other_arrays: dict[str, Leaf] = field(default_factory=dict)
    attributes: dict[str, dict[str, Any]] = field(default_factory=dict)


class Location(NamedTuple):
    """Where a container lies, which may say that it is one episode."""

    where: str
    # Relative to what all inputs share.
    name: str

    @property
    def folder(self) -> str | None:
        """The name of the folder that stands for its episode."""
        match = _EPISODE_FOLDER.search(self.where)
        return match[1] if match and (match[2] or "/" in self.name) else None


def with_frames(tree: Tree, location: Location) -> Tree:
    """ALOHA's frames are padded with zeros, and RoboMIND's are ragged."""
    sizes = tree.leaf(FRAME_SIZES) if FRAME_SIZES in tree.children("") else None
    steps = sizes.shape[1] if sizes and len(sizes.shape) == 2 else None

    def is_expected(path: str) -> bool:
        leaf = tree.leaf(path)
        return bool(leaf and (location.folder if leaf.ragged else leaf.shape[:1] == (steps,)))

    return WithFrames(tree, is_expected) if steps or location.folder else tree


def find_layout(tree: Tree, location: Location, rows: str | None, chosen: Sequence[str]) -> Layout:
    """If any arrays are `chosen`, the others and their attributes are left out."""
    nodes = dict(tree.walk())
    leaves = {path: leaf for path, leaf in nodes.items() if leaf}
    if not leaves:
        raise HfxError(f"{location.where} holds no arrays.")
    if groups := _episode_groups(nodes):
        layout = Layout("episode groups", _grouped(tree, groups, leaves, chosen), rows == "step")
    else:
        layout = _flat(tree, location, leaves, rows, chosen)
    used = {join(each.group, name) for each in layout.episodes for name in each.leaves}
    if not used:
        raise HfxError(
            f"No array in {location.where} is chosen as rows. It holds: {_described(leaves)}."
        )
    # Inside an episode, an array is chosen by its path from there, and has been passed over.
    inside = {each.group for each in layout.episodes}
    layout.other_arrays = {
        path: leaf
        for path, leaf in leaves.items()
        if path not in used and _is_chosen(path, chosen)
        if not chosen or inside.isdisjoint(paths_to(path))
    }
    kept = {"", *(above for path in (*used, *layout.other_arrays) for above in paths_to(path))}
    for path in sorted((kept if chosen else nodes.keys()) - groups.keys()):
        if attributes := tree.attributes(path):
            layout.attributes[path] = attributes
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
    tree: Tree,
    location: Location,
    leaves: Mapping[str, Leaf],
    rows: str | None,
    chosen: Sequence[str],
) -> Layout:
    is_buffer = _EPISODE_ENDS in leaves and any(path.startswith("data/") for path in leaves)
    group = "data" if is_buffer else ""
    columns = _row_arrays(leaves, group, chosen)
    if not is_buffer and (alone := _one_episode(tree, location, leaves, columns, rows)):
        return alone
    if len(lengths := {leaf.shape[0] for leaf in columns.values()}) > 1:
        raise _ambiguous(location.where, leaves, columns)
    steps = lengths.pop() if lengths else 0
    flags = [n for n in END_FLAGS if n in leaves and math.prod(leaves[n].shape) == steps]
    if is_buffer:
        ends = _stated_ends(tree, location.where, steps)
    elif rows == "episode":
        ends = flagged_ends({name: tree.read(name) for name in flags}, location.where).tolist()
    else:
        return Layout("flat", [Episode("", range(steps), columns, {})], by_step=True, flags=flags)
    episodes = []
    for number, span in enumerate(starmap(range, pairwise([0, *ends]))):
        own = {n: leaf._replace(shape=(len(span), *leaf.shape[1:])) for n, leaf in columns.items()}
        episodes.append(Episode(group, span, own, {ID: number}))
    name = "replay buffer" if is_buffer else "flat"
    return Layout(name, episodes, rows == "step", is_counted=True)


def _row_arrays(leaves: Mapping[str, Leaf], group: str, chosen: Sequence[str]) -> dict[str, Leaf]:
    """By column. What lies under `meta` is one only if it is chosen, and as long as the others."""
    prefix = join(group, "")
    found = {
        name: leaf
        for path, leaf in leaves.items()
        if leaf.shape and path.startswith(prefix)
        if _is_chosen(name := path.removeprefix(prefix), chosen)
        if not (path == FRAME_SIZES and len(leaf.shape) == 2)
    }
    meta = {name for name in found if join(group, name).startswith(_METADATA_GROUPS)}
    lengths = {leaf.shape[0] for name, leaf in found.items() if name not in meta}
    return {
        name: leaf
        for name, leaf in found.items()
        if name not in meta or (chosen and (not lengths or leaf.shape[0] in lengths))
    }


def _one_episode(
    tree: Tree,
    location: Location,
    leaves: Mapping[str, Leaf],
    columns: Mapping[str, Leaf],
    rows: str | None,
) -> Layout | None:
    match = _EPISODE_FILE.search(location.where)
    if prefixed := _PREFIXED_FILE.search(location.where):
        match = None if _has_several_episodes(tree, leaves) else prefixed
    if match:
        name, attributes = "episode file", {}
    elif location.folder and not {"terminals", "timeouts"} & leaves.keys():
        match = _EPISODE_GROUP.fullmatch(location.folder)
        name, attributes = "episode folder", {"folder": location.folder}
    else:
        return None
    episode = Episode("", None, columns, {ID: int(match[1]) if match else 0, **attributes})
    (steps,) = timeline([episode.sizes]).lengths
    # An array of one row, such as an instruction, is about the whole episode.
    if set(episode.sizes.values()) - {0, 1, steps, steps + 1}:
        raise _ambiguous(location.where, leaves, columns)
    return Layout(name, [episode], rows != "episode", is_counted=not match)


def _has_several_episodes(tree: Tree, leaves: Mapping[str, Leaf]) -> bool:
    """Whether steps go on after an end, as in the buffer `hopper_episode_1000`."""
    flags = (tree.read(name).ravel() != 0 for name in END_FLAGS if name in leaves)
    return any(np.any(each[:-1] & ~each[1:]) for each in flags)


def _ambiguous(where: str, leaves: Mapping[str, Leaf], columns: Mapping[str, Leaf]) -> HfxError:
    return HfxError(
        f"The layout of {where} is ambiguous: its arrays differ in their first dimension. "
        "Name those that are the rows with --arrays (arrays=), such as --arrays "
        f"{next(iter(columns))!r}; the others are left out. "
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


def _is_chosen(name: str, chosen: Sequence[str]) -> bool:
    return not chosen or any(
        name == glob or name.startswith(f"{glob}/") or fnmatchcase(name, glob) for glob in chosen
    )


def _described(leaves: Mapping[str, Leaf]) -> str:
    return listed((f"{path} {leaf.shape} {leaf.dtype}" for path, leaf in leaves.items()), 40)

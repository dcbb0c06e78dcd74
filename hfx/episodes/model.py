"""What an episode is, for writing and reading alike: the roles of its columns, and its steps."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, takewhile
from typing import Any, NamedTuple

import numpy as np

from hfx.common.errors import HfxError
from hfx.data.compare import Vector
from hfx.data.reshape import Integers
from hfx.data.spec import Spec, is_array, is_list
from hfx.sources.metadata import Metadata

ID, STEP, NEXT = "id", "step", "next_"
END_FLAGS = ("terminals", "timeouts", "terminations", "truncations", "dones")
ONE_FOR_EACH_STEP = ("actions", "action", "rewards", "reward", *END_FLAGS)
_TIME_LIMITS = {"timeouts", "truncations", "dones"}
_ASIDE = "attrs/"
_CURE = (
    "As steps, it converts with --rows step and opens with hfx.load_from_disk. "
    "If its file is one episode, name that like episode_0."
)


class Names:
    """Hands out names of columns that nest: none is also the group of another."""

    def __init__(self, taken: Iterable[str]) -> None:
        self._taken: set[str] = set()
        self._groups: set[str] = set()
        for name in taken:
            self._take(name)

    def is_group(self, name: str) -> bool:
        return name in self._groups

    def claim(self, name: str) -> str:
        """`name` if it is free, or else `attrs/name`."""
        while name in self._groups or not self._taken.isdisjoint(paths_to(name)):
            is_blocked = not self._taken.isdisjoint(paths_to(_ASIDE + name)[:-1])
            name = f"_{name}" if is_blocked else _ASIDE + name
        self._take(name)
        return name

    def _take(self, name: str) -> None:
        self._taken.add(name)
        self._groups.update(paths_to(name)[:-1])


@dataclass(frozen=True)
class Roles:
    """The columns that are not simply arrays in time."""

    by_step: bool
    id: str | None = None
    step: str | None = None
    # Attributes, and arrays whose first axis is not time. Rows that are steps repeat them.
    untimed: Sequence[str] = ()
    # For an array of T+1 rows that is cut into steps, the column that gives it one step later.
    next: Mapping[str, str] = field(default_factory=dict)
    # For the steps of flat arrays, the flags that end an episode in the source.
    flags: Sequence[str] = ()
    # Whether `untimed` may lack some, which only their lengths can tell.
    is_guess: bool = False

    def to_json(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("id", "step", "untimed", "next", "flags")}

    @classmethod
    def of(cls, calls: Sequence[Metadata], spec: Spec) -> "Roles":
        """From the metadata of each call that added rows. Columns may have been dropped since."""
        each = [_stated(call, spec) for call in calls] or [_guessed(spec, _has_steps(spec))]
        first = each[0]
        later = {name: column for roles in each for name, column in roles.next.items()}
        return cls(
            first.by_step,
            first.id if first.id in spec else None,
            first.step if first.step in spec else None,
            list(dict.fromkeys(name for roles in each for name in roles.untimed)),
            {name: column for name, column in later.items() if {name, column} <= spec.keys()},
            list(dict.fromkeys(name for roles in each for name in roles.flags)),
            any(roles.is_guess for roles in each),
        )


def has_axes(spec: Spec) -> bool:
    return is_list(spec) or is_array(spec)


def _stated(call: Metadata, spec: Spec) -> Roles:
    by_step = any(source["rows"] == "step" for source in call.sources)
    if call.columns:
        return Roles(by_step, **call.columns)
    is_flat = all(source["layout"] == "flat" for source in call.sources)
    return Roles(by_step) if by_step and is_flat else _guessed(spec, by_step)


def _has_steps(spec: Spec) -> bool:
    """For rows that were saved without their metadata."""
    scalars = {name for name, feature in spec.items() if not has_axes(feature)}
    if any(is_array(feature) and feature["shape"][0] is None for feature in spec.values()):
        return False
    return {ID, STEP} <= scalars or (ID not in spec and not scalars.isdisjoint(END_FLAGS))


def _guessed(spec: Spec, by_step: bool) -> Roles:
    """By the order of the columns: attributes, the step, arrays, and those one step later."""
    names = list(spec)
    own_id = names[0] if names and _bare(names[0]) == ID else ID
    step = max((name for name in names if _bare(name) == STEP), key=len, default=None)
    if not (by_step and step):
        return Roles(by_step, None if by_step else own_id, is_guess=not by_step)
    arrays = names[names.index(step) + 1 :]

    def is_next(name: str) -> bool:
        earlier = _bare(name).removeprefix(NEXT)
        return earlier in arrays[: arrays.index(name)] and spec[earlier] == spec[name]

    later = {_bare(name).removeprefix(NEXT): name for name in takewhile(is_next, arrays[::-1])}
    return Roles(True, own_id, step, names[: names.index(step)], later)


def _bare(name: str) -> str:
    return re.sub(f"^({_ASIDE})+", "", name)


def paths_to(name: str) -> list[str]:
    """For "a/b", these are "a" and "a/b" itself."""
    return list(accumulate(name.split("/"), "{}/{}".format))


class Timeline(NamedTuple):
    """What the sizes of their arrays say about some episodes."""

    lengths: list[int]
    # The arrays whose first axis is not time, such as a goal or a camera's matrix.
    untimed: set[str]


def timeline(episodes: Sequence[Mapping[str, int]]) -> Timeline:
    """Each episode is given by the first dimension of each of its arrays."""
    guesses = list(map(_likely_steps, episodes))
    seen: dict[str, set[int]] = {}
    misfits = set()
    for sizes, guess in zip(episodes, guesses, strict=True):
        for name, size in sizes.items():
            seen.setdefault(name, set()).add(size)
            if guess and (not size or abs(size - guess) > 1):
                misfits.add(name)
    untimed = {name for name in misfits if len(seen[name]) == 1}
    lengths = []
    for sizes, guess in zip(episodes, guesses, strict=True):
        timed = [size for name, size in sizes.items() if size and name not in untimed]
        is_even = guess and timed and max(timed) - min(timed) <= 1  # T rows, or T+1.
        lengths.append(min(timed) if is_even else guess)
    return Timeline(lengths, untimed)


def _likely_steps(sizes: Mapping[str, int]) -> int:
    known = [sizes[name] for name in ONE_FOR_EACH_STEP if name in sizes]
    if any(known):
        return min(filter(None, known))
    counts = Counter(size for size in sizes.values() if size > 1)
    otherwise = 0 if known else max(sizes.values(), default=0)
    return max(counts, key=lambda size: (counts[size], size), default=otherwise)


def flagged_ends(flags: Mapping[str, Vector], where: object) -> Integers:
    """The number of steps up to the end of each episode, in one file of flat arrays."""
    if not flags:
        raise HfxError(
            f"{where} does not say where its episodes end: it has no ids, and none of "
            f"{', '.join(END_FLAGS)}. {_CURE}"
        )
    is_end = np.logical_or.reduce([each.ravel() != 0 for each in flags.values()])
    ends = np.flatnonzero(is_end) + 1
    # Without a flag for time limits, only episodes that all end by themselves are told apart.
    if len(is_end) and _TIME_LIMITS.isdisjoint(flags) and (len(ends) < 2 or not is_end[-1]):
        raise HfxError(
            f"{where} has {' and '.join(flags)} but no timeouts, so an episode that ran out of "
            f"time cannot be told from the next. Add a timeouts array. {_CURE}"
        )
    return np.setdiff1d(np.append(ends, len(is_end)), [0])

"""What each column is to an episode."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import accumulate, takewhile
from typing import Any

from hfx.data.spec import Spec, is_array, is_list
from hfx.reader.episodes.steps import END_FLAGS

ID, STEP, NEXT = "id", "step", "next_"
_ASIDE = "attrs/"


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
        while name in self._groups or not self._taken.isdisjoint(_paths_to(name)):
            is_blocked = not self._taken.isdisjoint(_paths_to(_ASIDE + name)[:-1])
            name = f"_{name}" if is_blocked else _ASIDE + name
        self._take(name)
        return name

    def _take(self, name: str) -> None:
        self._taken.add(name)
        self._groups.update(_paths_to(name)[:-1])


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
    # Whether `untimed` may lack some, which only their lengths can tell.
    is_guess: bool = False

    def to_json(self) -> dict[str, Any]:
        return {"id": self.id, "step": self.step, "untimed": self.untimed, "next": self.next}

    @classmethod
    def of(cls, described: Sequence[Mapping[str, Any]], spec: Spec) -> "Roles":
        """From the metadata of each call that added rows. Columns may have been dropped since."""
        each = [_stated(call, spec) for call in described] or [_guessed(spec, _has_steps(spec))]
        roles = reduce(cls._merge, each)
        return replace(
            roles,
            id=roles.id if roles.id in spec else None,
            step=roles.step if roles.step in spec else None,
            next={
                name: later for name, later in roles.next.items() if {name, later} <= spec.keys()
            },
        )

    def _merge(self, later: "Roles") -> "Roles":
        return replace(
            self,
            untimed=list(dict.fromkeys([*self.untimed, *later.untimed])),
            next={**self.next, **later.next},
            is_guess=self.is_guess or later.is_guess,
        )


def has_axes(spec: Spec) -> bool:
    return is_list(spec) or is_array(spec)


def _stated(call: Mapping[str, Any], spec: Spec) -> Roles:
    by_step = any(source["rows"] == "step" for source in call["sources"])
    if columns := call.get("columns"):
        return Roles(by_step, columns["id"], columns["step"], columns["untimed"], columns["next"])
    if by_step and all(source["layout"] == "flat" for source in call["sources"]):
        return Roles(by_step)
    return _guessed(spec, by_step)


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


def _paths_to(name: str) -> list[str]:
    return list(accumulate(name.split("/"), "{}/{}".format))

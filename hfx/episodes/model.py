"""What an episode is: the role of each column, its steps, and the shapes of its values."""

import io
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, reduce
from itertools import accumulate, takewhile
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from hfx.common.errors import HfxError, require
from hfx.data.compare import Vector
from hfx.data.reshape import Integers, is_list_type, storage_of
from hfx.data.schema import Schema
from hfx.data.spec import Spec, is_array, is_list, kind, list_of, value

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


END_FLAGS = ("terminals", "timeouts", "terminations", "truncations", "dones")
_TIME_LIMITS = {"timeouts", "truncations", "dones"}
ONE_FOR_EACH_STEP = ("actions", "action", "rewards", "reward", *END_FLAGS)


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


def flagged_ends(flags: Mapping[str, Vector]) -> Integers:
    """The number of steps up to each one at which a flag is set."""
    return np.flatnonzero(np.logical_or.reduce([each.ravel() != 0 for each in flags.values()])) + 1


def doubts_about_ends(flags: Mapping[str, Vector], where: object) -> Iterator[str]:
    ends, steps = flagged_ends(flags), max(each.size for each in flags.values())
    if steps and not _TIME_LIMITS & flags.keys() and (len(ends) < 2 or ends[-1] < steps):
        yield (
            f"{where} has {' and '.join(flags)} but no timeouts, so an episode that ran out of "
            "time is joined to the next. Add a timeouts array to cut them there."
        )


def _likely_steps(sizes: Mapping[str, int]) -> int:
    known = [sizes[name] for name in ONE_FOR_EACH_STEP if name in sizes]
    if any(known):
        return min(filter(None, known))
    counts = Counter(size for size in sizes.values() if size > 1)
    otherwise = 0 if known else max(sizes.values(), default=0)
    return max(counts, key=lambda size: (counts[size], size), default=otherwise)


def paths_of(columns: Iterable[str]) -> dict[str, list[str]]:
    """Where each column lies in an episode. One that is named like a group steps aside."""
    names = Names(columns := list(columns))
    return {n: (names.claim(n) if names.is_group(n) else n).split("/") for n in columns}


def nested(values: Mapping[str, Any], paths: Mapping[str, Sequence[str]]) -> dict[str, Any]:
    """Without the values that are None."""
    root: dict[str, Any] = {}
    for name, given in values.items():
        if given is not None:
            *groups, last = paths[name]
            node = root
            for group in groups:
                node = node.setdefault(group, {})
            node[last] = given
    return {name: _with_tuples(child) for name, child in root.items()}


def from_arrow(array: pa.Array, spec: Spec) -> Any:
    """The one item of `array`."""
    return restored(_rectangular(storage_of(array)), spec)


def stacked(items: pa.Array, spec: Spec) -> Any:
    """Values of the feature `spec`, along a new first axis."""
    if is_array(spec):
        depth, spec = len(spec["shape"]), value(spec["dtype"])
        for _ in range(depth):
            spec = list_of(spec)
    return from_arrow(as_one_list(storage_of(items)), list_of(spec))


def combined(column: pa.ChunkedArray) -> pa.Array:
    chunks = [storage_of(chunk) for chunk in column.chunks]
    return chunks[0] if len(chunks) == 1 else pa.concat_arrays(chunks)


def as_one_list(items: pa.Array) -> pa.Array:
    return pa.LargeListArray.from_arrays([0, len(items)], items)


def innermost(chunks: Sequence[pa.Array]) -> Vector:
    """The values of a column without the lists around them."""
    flat = []
    for chunk in map(storage_of, chunks):
        while is_list_type(chunk.type):
            chunk = chunk.flatten()
        flat.append(chunk.to_numpy(zero_copy_only=False))
    return np.concatenate(flat)


def restored(given: Any, spec: Spec) -> Any:
    if given is None:
        return None
    if is_array(spec):
        return np.asarray(given, spec["dtype"]).reshape(len(given), *spec["shape"][1:])
    if kind(spec) == "Image":
        return _pixels(given)
    leaf = spec
    while is_list(leaf):
        leaf = leaf["feature"]
    if kind(leaf) == "Image":
        return np.stack([restored(item, spec["feature"]) for item in given]) if len(given) else []
    if (dtype := _numpy_type(json.dumps(leaf))) is None:
        return given.tolist() if isinstance(given, np.ndarray) else given
    try:
        return np.asarray(given, dtype)[()]
    except ValueError:  # Its items differ in length.
        return [restored(item, spec["feature"]) for item in given]


def is_batch(given: Any, spec: Spec) -> bool:
    """Whether a value has one more axis than its feature."""
    axes = 0
    while is_list(spec):
        axes, spec = axes + 1, spec["feature"]
    if not (is_array(spec) or kind(spec) == "Value"):
        return False
    for _ in range(axes + len(spec.get("shape", ()))):
        if not (_has_items(given) and len(given)):
            return False
        given = given[0]
    return _has_items(given)


def _has_items(given: Any) -> bool:
    return isinstance(given, list) or getattr(given, "ndim", 0) > 0


@lru_cache(256)
def _numpy_type(leaf: str) -> Any:
    arrow_type = Schema({"leaf": json.loads(leaf)}).arrow.field(0).type
    is_number = pa.types.is_primitive(arrow_type) and not pa.types.is_null(arrow_type)
    return arrow_type.to_pandas_dtype() if is_number else None


def _rectangular(array: pa.Array) -> Any:
    """The one item of `array`: a numpy view where it is rectangular, else Python values."""
    whole, shape = array, []
    while is_list_type(array.type) and not array.null_count:
        lengths = array.value_lengths().to_numpy()
        if not len(lengths) or np.any(lengths != lengths[0]):
            break
        shape.append(lengths[0])
        array = array.flatten()
    if array.null_count or not pa.types.is_primitive(array.type):
        return whole[0].as_py()
    return array.to_numpy(zero_copy_only=False).reshape(shape)


def _pixels(image: Any) -> Any:
    if not isinstance(image, Mapping):
        return np.asarray(image)
    try:
        return np.asarray(require("PIL.Image", "images").open(io.BytesIO(image["bytes"])))
    except OSError as error:
        raise HfxError(
            f"A frame cannot be decoded. To read the rest, leave its column out. ({error})"
        ) from error


def _with_tuples(node: Any) -> Any:
    if not isinstance(node, dict) or not node:
        return node
    children = {name: _with_tuples(child) for name, child in node.items()}
    indices = [f"_index_{index}" for index in range(len(children))]
    return tuple(children[name] for name in indices) if set(indices) == set(children) else children

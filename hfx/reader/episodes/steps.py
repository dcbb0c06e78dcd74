"""How many steps episodes have, and where they end."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from hfx.data.arrow.reshape import Integers
from hfx.data.arrow.values import Vector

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

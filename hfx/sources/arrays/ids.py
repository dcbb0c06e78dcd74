"""Keep the ids of episodes apart, across the files of a call and from one append to the next."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

from hfx.common.text import listed
from hfx.reader.episodes.roles import ID
from hfx.sources.arrays.columns import as_json
from hfx.sources.arrays.layouts import Episode, EpisodeLayout


def number_on(layouts: Sequence[EpisodeLayout], earlier: Sequence[Any]) -> None:
    """Episodes without ids of their own follow the highest id before them."""
    first = _after(earlier)
    for layout in layouts:
        if layout.is_counted and first:
            layout.episodes = [
                replace(episode, attributes={**episode.attributes, ID: number})
                for number, episode in enumerate(layout.episodes, first)
            ]
        first = max(first, _after([episode.attributes.get(ID) for episode in layout.episodes]))


def doubts_about_ids(
    split: str, episodes: Sequence[Episode], earlier: Sequence[Any]
) -> Iterator[str]:
    new = [repr(as_json(each.attributes[ID], ID)) for each in episodes if ID in each.attributes]
    counts = Counter([*map(repr, earlier), *new])
    if shared := [each for each in dict.fromkeys(new) if counts[each] > 1]:
        yield (
            f"Several episodes of split {split!r} have the same id: {listed(shared)}. "
            "hfx.episodes.read cannot tell those apart, but hfx.episodes.open goes by position."
        )


def _after(ids: Sequence[Any]) -> int:
    return max((int(each) + 1 for each in ids if isinstance(each, Integral)), default=0)

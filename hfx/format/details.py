"""The topics of a split's details that hfx's writer keeps, and what an append does to all."""

from collections.abc import Mapping
from typing import Any

# The options that its shards were written with, if all had the same.
SETTINGS = "settings"
# The size of its row groups, where its source chose one.
GROUP_BYTES = "group_bytes"
# The features that it was saved with, where it shares wider ones with other splits.
OWN_FEATURES = "own_features"
# The files that its rows were converted from.
INPUTS = "inputs"
# The fields whose strings are JSON text.
JSON_TEXT = "json_text"


def appended(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    """Lists grow, and other topics stay as they were."""
    joined = {**new, **old}
    for topic in old.keys() & new.keys():
        if isinstance(old[topic], list):
            joined[topic] = [*old[topic], *new[topic]]
    return without(joined, SETTINGS, OWN_FEATURES)


def without(details: Mapping[str, Any], *topics: str) -> dict[str, Any]:
    return {topic: given for topic, given in details.items() if topic not in topics}

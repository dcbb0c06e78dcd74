"""Resolve a card's patterns against a listing, the way stock `load_dataset` does."""

import glob
import posixpath
import re
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable

from fsspec.utils import glob_translate

from hfx.data import compat


class PatternResolver:
    """Finds the names that a pattern matches, without trying every name."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = sorted(names)

    def resolve(self, pattern: str) -> list[str]:
        prefix = literal_prefix(pattern)
        start = bisect_left(self._names, prefix)
        if prefix == pattern:
            return [name for name in self._names[start : start + 1] if name == pattern]
        stop = bisect_right(self._names, prefix, start, key=lambda name: name[: len(prefix)])
        word = _longest_word(pattern)
        if not (nearby := [name for name in self._names[start:stop] if word in name]):
            return []
        expression = re.compile(glob_translate(re.sub(r"\*\*(?=[^/])", "**/*", pattern)))
        return [name for name in nearby if expression.match(name) and _is_wanted(name, pattern)]

    def data_files(self, patterns: Iterable[str]) -> list[str]:
        return [name for pattern in patterns for name in self.resolve(pattern) if suffix_of(name)]

    def infer(self, folder: str = "") -> dict[str, list[str]]:
        """The files of each split, where no card names any."""
        base = f"{glob.escape(folder)}/" if folder else ""
        splits = compat.infer_patterns(lambda pattern: self.resolve(base + pattern))
        found = {
            split: list(dict.fromkeys(self.data_files(base + pattern for pattern in patterns)))
            for split, patterns in splits.items()
        }
        return {split: names for split, names in found.items() if names}


def literal_prefix(pattern: str) -> str:
    return re.split(r"[*?\[]", pattern, maxsplit=1)[0]


def pinned(names: Iterable[str]) -> list[str]:
    """Patterns that match these files and no others."""
    return [glob.escape(name) for name in names]


def suffix_of(name: str) -> str | None:
    """The suffix by which stock `load_dataset` picks a reader, if it knows one."""
    if name.endswith(".parquet"):  # Each shard is asked about, several times in a call.
        return ".parquet"
    suffixes = (f".{piece}" for piece in reversed(posixpath.basename(name).split(".")[1:]))
    return next((suffix.lower() for suffix in suffixes if suffix in compat.BUILDER_BY_SUFFIX), None)


def builder_of(name: str) -> str | None:
    return compat.BUILDER_BY_SUFFIX.get(suffix_of(name))


def are_parquet(names: Iterable[str]) -> bool:
    """Whether stock would read these as Parquet. The majority decides, and Parquet wins a tie."""
    counts = Counter(map(suffix_of, names))
    return counts[".parquet"] >= max(counts.values(), default=0)


def _longest_word(pattern: str) -> str:
    """Letters that every match holds, which are far quicker to look for than the pattern."""
    outside_sets = re.sub(r"\[.*\]", "*", pattern, flags=re.DOTALL)
    return max(re.findall(r"\w+", outside_sets), key=len, default="")


def _is_wanted(name: str, pattern: str) -> bool:
    """Hidden files and a few well-known ones match only a pattern that asks for them."""
    base = posixpath.basename(name)
    if base in compat.IGNORED_FILES and base != posixpath.basename(pattern):
        return False
    return _hidden_pieces(name) == _hidden_pieces(pattern)


def _hidden_pieces(path: str) -> int:
    *folders, base = path.split("/")
    return sum(folder.startswith((".", "__")) for folder in folders) + base.startswith(".")

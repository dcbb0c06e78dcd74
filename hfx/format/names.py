"""The names of splits, configs, folders and shards, and the patterns by which stock finds them."""

import glob
import posixpath
import re
import secrets
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from fsspec.utils import glob_translate

from hfx.common.errors import HfxError
from hfx.common.text import fingerprint
from hfx.data import compat

DEFAULT_CONFIG = "default"
DEFAULT_SPLIT = "train"
DEFAULT_FOLDER = "data"
CARD = "README.md"
PRIVATE = ".hfx"
# The files by which `save_to_disk` describes a DatasetDict, and each dataset.
DICT, STATE, INFO = "dataset_dict.json", "state.json", "dataset_info.json"

# A config, and one of its splits.
Key = tuple[str, str]

# The Hub takes 10,000 entries a folder, and old and new shards share one until the commit.
SHARDS_PER_FOLDER = 1000

_TOKEN = r"[0-9a-f]{12}(?:r\d+)?"
_SHARD = re.compile(rf"(?P<stem>[\w.]+)-z*\d{{5,}}[^/]*-(?P<token>{_TOKEN})\.parquet")
_NUMBER = re.compile(r"-z*(\d{5,})")
# The words by which stock finds a file's split where no card tells it.
_SPLIT_WORD = re.compile(
    r"(?<![A-Za-z])(train(ing)?|val(id(ation)?)?|dev|test(ing)?|eval(uation)?)(?![A-Za-z])[-._]?"
)
_PATTERN = re.compile(rf"[^*?\[]*-\*-{_TOKEN}\.parquet")
_MANIFEST = re.compile(rf"((?:.*/)?){re.escape(PRIVATE)}/\w+\.json")
_WINDOWS_DEVICES = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE)


def label(key: Key) -> str:
    """A split as people read it."""
    return key[1] if key[0] == DEFAULT_CONFIG else "/".join(key)


def new_id() -> str:
    return secrets.token_hex(6)


def manifest_of(export_id: str) -> str:
    return f"{PRIVATE}/{export_id}.json"


def exports_in(paths: Iterable[str]) -> list[str]:
    """The folders that hold a manifest."""
    return sorted({match[1].rstrip("/") for path in paths if (match := _MANIFEST.fullmatch(path))})


def intent_of(export_id: str) -> str:
    return f"{PRIVATE}/{export_id}.intent"


def workspace_of(export_id: str) -> str:
    """Drafts and resume notes. Nothing here outlives the export's commit."""
    return f"{PRIVATE}/{export_id}.work"


def lock_of(export_id: str) -> str:
    """The lock that an export holds for as long as it runs."""
    return f"{export_id}.lock"


def writer_of(name: str) -> str | None:
    """The export that wrote a file."""
    if name.startswith(f"{PRIVATE}/"):
        return name.removeprefix(f"{PRIVATE}/")[:12]
    return token_of(name)[:12] or None


def token_of(name: str) -> str:
    match = _SHARD.fullmatch(posixpath.basename(name))
    return match["token"] if match else ""


def staged(name: str) -> str:
    """Where a shard waits for its commit, out of the sight of globs. Other files do not wait."""
    if name.startswith(f"{PRIVATE}/") or not (writer := writer_of(name)):
        return name
    return f"{workspace_of(writer)}/{fingerprint(name)}-{token_of(name)}.staged"


def number_after(shards: Iterable[str]) -> int:
    """The first number with which a shard's name sorts behind these."""
    found = (_NUMBER.search(posixpath.basename(name)) for name in shards)
    return max((int(match[1]) + 1 for match in found if match), default=0)


def harmless_stem(stem: str) -> str:
    """An input's name, without what would make stock load its shard twice or in another split."""
    return file_safe(_SPLIT_WORD.sub("", file_safe(stem, keep="_-")).replace("-of-", "_of_"), "_-")


def is_shard(name: str) -> bool:
    return bool(_SHARD.fullmatch(posixpath.basename(name)))


def is_own_pattern(pattern: str) -> bool:
    return bool(_PATTERN.fullmatch(pattern))


def patterns_for(shards: Iterable[str]) -> list[str]:
    """One pattern for each run of shards that share a folder and a token."""
    patterns = []
    for name in shards:
        folder, base = posixpath.split(name)
        match = _SHARD.fullmatch(base)
        assert match, name
        patterns.append(f"{folder}/{match['stem']}-*-{match['token']}.parquet")
    return list(dict.fromkeys(patterns))


@dataclass(frozen=True)
class ShardNames:
    """Names the shards of one task, without knowing how many the other tasks will write."""

    folder: str
    stem: str
    token: str
    # The task's place among those of its split; None if it is the only one.
    task: int | None = None
    # Set where the store limits the entries of a folder.
    per_folder: int | None = None
    crowded: bool = False
    label: str = ""
    # Set for an append, all of whose shards sort behind the older ones by this one number.
    run: int | None = None

    def shard(self, index: int) -> str:
        numbers = [each for each in (self.run, self.task, index) if each is not None]
        number, folder = _joined(numbers), self.folder
        if self.per_folder:
            place = index if self.task is None else self.task
            if (first := place - place % self.per_folder) or self.crowded:
                start = _joined([each for each in (self.run, first) if each is not None])
                folder = f"{folder}/{self.stem}-{start}-{self.token}"
        label = f"-{self.label}" if self.label else ""
        return f"{folder}/{self.stem}-{number}{label}-{self.token}.parquet"

    def attachment(self, name: str) -> str:
        return f"{PRIVATE}/{self.token}/{self.folder}/{self.stem}/{name}"


def _joined(numbers: list[int]) -> str:
    while len(numbers) > 1 and not numbers[-1]:
        numbers = numbers[:-1]
    return "_".join(map(_sortable, numbers))


def _sortable(number: int) -> str:
    """Text that sorts as the number does: each digit past the fifth adds a leading z."""
    digits = f"{number:05d}"
    return "z" * (len(digits) - 5) + digits


def file_safe(name: str, keep: str = "") -> str:
    """A name that every file system takes and no glob misreads."""
    safe = re.sub(rf"[^A-Za-z0-9.{keep}]+", "_", name)[:80].strip("._-") or "x"
    return f"{safe}_" if _WINDOWS_DEVICES.fullmatch(safe) else safe


def unique(name: str, taken: Collection[str]) -> str:
    """`name`, with a number if another differs from it by letter case at most."""
    folded = {other.casefold() for other in taken}
    numbered = (f"{name}_{number}" for number in range(2, len(folded) + 2))
    return next(each for each in (name, *numbered) if each.casefold() not in folded)


def is_loadable_split(name: str) -> bool:
    return bool(re.fullmatch(r"\w+(\.\w+)*", name)) and name != "all"


def loadable_split(name: str) -> str:
    if is_loadable_split(name):
        return name
    return "all_" if name == "all" else re.sub(r"\W+", "_", name) or "_"


def own_split(name: object) -> str:
    """The split that a dataset says it is, unless that is a slice such as `train[2:6]`."""
    return str(name) if name is not None and is_loadable_split(str(name)) else DEFAULT_SPLIT


def require_config_name(name: str) -> None:
    if not isinstance(name, str) or not name.strip(". ") or re.search(r"[<>:/\\|?*\0-\x1f]", name):
        raise HfxError(
            f"load_dataset cannot open a config named {name!r}. Choose a name without any of "
            "< > : / \\ | ? *"
        )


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
    outside_sets = re.sub(r"\[!?\]?[^]/]*\]", "*", pattern)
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

"""What a file's path tells: its config, its split, and the columns of folders like `lang=de/`."""

import posixpath
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from urllib.parse import unquote

import pyarrow as pa

from hfx.common.errors import HfxError
from hfx.common.text import listed
from hfx.format.names import DEFAULT_CONFIG, DEFAULT_SPLIT, Key

_CORPORA = [
    re.compile(r"(?:(?:.*/)?(?P<config>[^/]+)/)?c4-(?P<split>train|validation)\.\d+-of-\d+\..*"),
    re.compile(r"(?:.*/)?c4-(?P<config>[\w-]+?)(?:-(?P<split>validation))?\.tfrecord-\d+-of-.*"),
    re.compile(r"(?:.*/)?(?P<config>[A-Za-z]{2,5}(?:-[A-Za-z]+)?)_meta(?:_part_\d+)?\.jsonl.*"),
]
SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def by_pattern(pattern: str, paths: Sequence[str]) -> list[Key | None]:
    """None for a path that does not match. The pattern may start at any folder of a path."""
    expression, seen = "", set()
    for piece in re.split(
        r"(\{[^{}]*\}|\*\*/?|[*?])", pattern.replace("\\", "/").removeprefix("./")
    ):
        if piece in ("{config}", "{split}"):
            name = piece[1:-1]
            expression += f"(?P={name})" if name in seen else f"(?P<{name}>[^/]+?)"
            seen.add(name)
        elif piece.startswith("{") and piece.endswith("}"):
            raise HfxError(f"A pattern takes {{config}}, {{split}}, * and ?, but not {piece}.")
        else:
            wildcards = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}
            expression += wildcards.get(piece) or re.escape(piece)
    matcher = re.compile(f"(?:.*/)?{expression}")
    return [_key(match) if (match := matcher.fullmatch(path)) else None for path in paths]


def by_convention(paths: Sequence[str], folder: str, split: str | None) -> list[Key]:
    """Read the names of C4, mC4 and OSCAR, or else words such as train and test."""
    known = [next(filter(None, (corpus.fullmatch(p) for corpus in _CORPORA)), None) for p in paths]
    if all(known):
        return [_key(match) for match in known if match]
    if any(known):
        raise _unclear([path for path, match in zip(paths, known, strict=True) if not match])
    if split:
        return [(DEFAULT_CONFIG, split)] * len(paths)
    words = [_split_word(path) for path in paths]
    if not any(words):
        return [(DEFAULT_CONFIG, SPLIT_WORDS.get(folder.lower(), DEFAULT_SPLIT))] * len(paths)
    if not all(words):
        raise _unclear([path for path, word in zip(paths, words, strict=True) if not word])
    # Files named dev and files named validation are two splits, not one.
    meanings = [SPLIT_WORDS[word] for word in set(words)]
    return [
        (DEFAULT_CONFIG, SPLIT_WORDS[word] if meanings.count(SPLIT_WORDS[word]) == 1 else word)
        for word in words
    ]


def of_media(paths: Sequence[str], folder: str, split: str | None) -> list[Key]:
    """The outermost folder decides, since a class may be named "train" and a file "test"."""
    words = [posixpath.basename(split_folder(path)) for path in paths]
    if any(words):
        if not (all(words) or split):
            raise _unclear([path for path, word in zip(paths, words, strict=True) if not word])
        return by_convention([f"{word}/" for word in words], folder, split)
    with suppress(HfxError):  # Unless all names tell a split, none does.
        return by_convention(paths, folder, split)
    return by_convention([""] * len(paths), folder, split)


def split_folder(path: str) -> str:
    """The path up to the outermost folder that is named for a split, if there is one."""
    folders = path.split("/")[:-1]
    places = (at for at, name in enumerate(folders, 1) if name.lower() in SPLIT_WORDS)
    return "/".join(folders[: next(places, 0)])


def doubts(split: str, paths: Sequence[str]) -> Iterator[str]:
    """Files such as de/a.jsonl and fr/a.jsonl, or test.jsonl and test_hard.jsonl, may be apart."""
    folders = dict.fromkeys(filter(None, map(posixpath.dirname, paths)))
    stems = dict.fromkeys(re.split(r"[-_]?\d|\.", posixpath.basename(path))[0] for path in paths)
    if len(folders) > 1:
        pattern = "{config}/{split}.*" if list(stems) == [split] else "{config}/*"
        yield (
            f"Split {split!r} joins the folders {listed(folders)}. For a config each, pass a "
            f"pattern such as {pattern!r}."
        )
    elif len(stems) > 1 and all(stems):
        yield (
            f"Split {split!r} joins files named {listed(stems)}. For a split each, pass a pattern "
            f"such as {_split_pattern(paths[0])!r}."
        )


def _split_pattern(path: str) -> str:
    """A pattern that takes the split from the name of this file, or else from its folder."""
    base = posixpath.basename(path)
    if match := re.match(r"[^\d.]+?([-_](?=\d)|\.)", base):
        is_generic = "/" in path and re.match("(part|data|shard|chunk)[-_.]", base)
        return "{split}/*" if is_generic else f"{{split}}{match[1]}*"
    return "{split}/*"


def _split_word(path: str) -> str:
    """The innermost folder that is named for a split decides, and else the file's name."""
    folder, base = posixpath.split(path.lower())
    for name in reversed(folder.split("/")):
        if (word := name.removeprefix("split=")) in SPLIT_WORDS:
            return word
    words = {word for word in re.split(r"[-._ 0-9]+", base) if word in SPLIT_WORDS}
    if len(words) > 1:
        raise _unclear([path])
    return words.pop() if words else ""


def _key(match: re.Match[str]) -> Key:
    found = match.groupdict()
    return found.get("config") or DEFAULT_CONFIG, found.get("split") or DEFAULT_SPLIT


def _unclear(paths: Sequence[str]) -> HfxError:
    return HfxError(
        f"The names do not tell which split these files belong to: {listed(paths)}. Pass a "
        f"pattern such as --pattern {_split_pattern(paths[0])!r}, name only the files that you "
        "want, or put all in one split with --split train."
    )


_NULL = "__HIVE_DEFAULT_PARTITION__"
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")


def partitions(paths: Sequence[str], *, split_is_named: bool) -> dict[str, dict[str, pa.Scalar]]:
    """By path. A column is text, unless every value of it is an integer without leading zeros."""
    found = {path: _pairs(path, split_is_named) for path in paths}
    texts = {
        name
        for pairs in found.values()
        for name, text in pairs.items()
        if text is not None and not _INTEGER.fullmatch(text)
    }
    return {
        path: {
            name: pa.scalar(text, pa.string()).cast(pa.string() if name in texts else pa.int64())
            for name, text in pairs.items()
        }
        for path, pairs in found.items()
    }


def _pairs(path: str, split_is_named: bool) -> dict[str, str | None]:
    folders = (folder.partition("=") for folder in path.split("/")[:-1])
    return {
        unquote(name): None if text == _NULL else unquote(text)
        for name, equals, text in folders
        if name and equals
        if not (split_is_named and name.lower() == "split" and text.lower() in SPLIT_WORDS)
    }

"""Choose for each field the one type that holds all its JSON values exactly."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from typing import Any

from hfx.data import chat, compat
from hfx.data.schema import Schema
from hfx.data.spec import (
    JSON,
    NULL,
    Spec,
    is_list,
    is_struct,
    join,
    list_of,
    transform,
    value,
    walk,
)
from hfx.data.widening import widen
from hfx.sources.base import InferredTypes
from hfx.sources.json import facts
from hfx.sources.json.facts import Field

MAX_LEAVES = 5000
# In a recipe: JSON text in a string column. Unlike `Json`, nothing rounds its numbers on reading.
JSON_TEXT: Spec = {**JSON, "as": "string"}

_DTYPES = {"bool": "bool", "string": "string", "float": "float64"}
_DTYPES |= {"int": "int64", facts.UNSIGNED: "uint64"}


@dataclass(frozen=True)
class JsonTypes(InferredTypes):
    """The records that were read, and the fields that the caller wants kept as they are."""

    records: Field = field(default_factory=Field)
    json_fields: tuple[str, ...] = ()
    # The fields that are JSON text in the rows that these are appended to.
    known_text: frozenset[str] = frozenset()

    def __reduce__(self) -> tuple[Any, ...]:
        return JsonTypes, (self.records, self.json_fields, self.known_text)

    @classmethod
    def of(cls, records: list[dict[str, Any]]) -> "JsonTypes":
        return cls(Field.of(records, root=True))

    def merge(self, other: "JsonTypes | None") -> "JsonTypes":
        """Returns itself where `other` adds nothing, so that what it has cached stays."""
        records = self.records.merge(other.records if other else None, root=True)
        return self if records is self.records else replace(self, records=records)

    def ordered_after(self, guess: "JsonTypes") -> "JsonTypes":
        if not guess.records.fields:
            return self
        return replace(self, records=self.records.with_late_keys_sorted(guess.records))

    @property
    def recipe(self) -> Spec:
        return self._choice.recipe

    @cached_property
    def schema(self) -> Schema:  # type: ignore[override]
        return Schema(with_text_as_strings(self.recipe))

    def warnings(self) -> Iterator[tuple[str, str]]:
        yield from self._choice.warnings
        for name in self.json_fields:
            if not self._choice.is_kept(name):
                yield name, "is named in json_fields, but no record has it."

    def notes(self) -> list[tuple[str, str]]:
        return self._choice.notes

    def text_fields(self) -> list[str]:
        return [path for path, node in walk(self.recipe) if node == JSON_TEXT]

    def to_json(self) -> list[Any]:
        return self.records.to_json()

    def from_json(self, content: list[Any]) -> "JsonTypes":
        return replace(self, records=Field.from_json(content))

    @cached_property
    def _choice(self) -> "_Choice":
        return _Choice(self)


class _Choice:
    """The type of each column, and what the caller should know of those types."""

    def __init__(self, types: JsonTypes) -> None:
        self.warnings: list[tuple[str, str]] = []
        self.notes: list[tuple[str, str]] = []
        self._json_fields, self._known_text = set(types.json_fields), types.known_text
        self._as_text: list[str] = []
        self.recipe = self._struct(types.records, "", False)

    def is_kept(self, name: str) -> bool:
        """Whether the field is kept as it is, perhaps as a part of another."""
        return any(f"{_bare(name)}.".startswith(f"{_bare(path)}.") for path in self._as_text)

    def _struct(self, seen: Field, path: str, in_chat: bool) -> Spec:
        return {
            name: self._spec(child, join(path, name), in_chat or chat.holds_tools(name))
            for name, child in seen.fields.items()
        }

    def _spec(self, seen: Field, path: str, in_chat: bool) -> Spec:
        if path in self._known_text:
            self._as_text.append(path)
            return JSON_TEXT
        obstacle, is_varied = _obstacle(seen), facts.VARIED_KEYS in seen.facts
        if self._json_fields & {path, _bare(path)} or (in_chat and (obstacle or is_varied)):
            return self._json(seen, path)
        if obstacle:
            return self._text(path, obstacle)
        if seen.item:
            in_chat = in_chat or chat.is_message(seen.item.fields)
            return list_of(self._spec(seen.item, f"{path}[]", in_chat))
        if not seen.fields:
            dtypes = (value(dtype) for fact, dtype in _DTYPES.items() if fact in seen.facts)
            return reduce(widen, dtypes, NULL)
        told = len(self.warnings), len(self.notes)
        spec = self._struct(seen, path, in_chat)
        if sum(not (is_struct(node) or is_list(node)) for _, node in walk(spec)) > MAX_LEAVES:
            del self.warnings[told[0] :], self.notes[told[1] :]
            return self._text(path, "has thousands of nested keys")
        if is_varied:
            self.notes.append((path, f"{chat.ABSENT_IS_NULL} json_fields keeps a field as it is."))
        return spec

    def _json(self, seen: Field, path: str) -> Spec:
        if not compat.HAS_JSON_FEATURE:
            return self._text(path, "needs the Json feature, which this release of datasets lacks")
        if facts.ANY_HUGE in seen.facts:
            return self._text(path, "holds integers beyond 64 bits, which Json cannot decode")
        self._as_text.append(path)
        self.notes.append((path, chat.AS_JSON))
        if facts.ANY_FLOAT in seen.facts:
            self.notes.append((path, chat.ROUNDED_FLOATS))
        return JSON

    def _text(self, path: str, reason: str) -> Spec:
        self._as_text.append(path)
        self.warnings.append((path, f"{reason}, so it is stored as JSON text, for json.loads."))
        return JSON_TEXT


def with_text_as_strings(recipe: Spec) -> Spec:
    return transform(recipe, lambda node: value("string") if node == JSON_TEXT else node)


def _bare(path: str) -> str:
    return path.replace("[]", "")


def _obstacle(seen: Field) -> str | None:
    """Why no type of Arrow holds the values, if none does."""
    known, kinds = seen.facts, seen.facts & facts.KINDS
    if len(kinds) > 1 and kinds != {"int", "float"}:
        return f"mixes {' and '.join(sorted(kinds))} values"
    if facts.MANY_KEYS in known:
        return f"has more than {facts.MAX_KEYS:,} different keys"
    if kinds == {"object"} and not seen.fields:
        return "holds only empty objects"
    if facts.OVERFLOW in known:
        return "holds numbers beyond the range of a float"
    if facts.HUGE in known or (kinds == {"int"} and {facts.NEGATIVE, facts.UNSIGNED} <= known):
        return "holds integers beyond 64 bits"
    if {"float", facts.INEXACT} <= known:
        return "mixes floats with integers that a float cannot hold"
    return None

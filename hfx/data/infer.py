"""Infer features from rows, where none are given."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

from hfx.data.schema import Schema
from hfx.data.spec import Spec


class InferredTypes(ABC):
    """What the rows that were read have shown of their types, where no features are given.

    It is a value: reading more rows gives a new one.
    """

    # The features that hold those rows.
    schema: Schema

    @property
    def spec(self) -> Spec:
        """Equal for types under which the same rows are stored as the same values."""
        return self.schema.spec

    @abstractmethod
    def merge(self, other: Any) -> "InferredTypes":
        """The types of both sets of rows. Raises ConflictError if there are none."""

    def ordered_after(self, guess: Any) -> "InferredTypes":
        """With what was found since `guess` in an order that does not depend on timing."""
        return self

    def warnings(self) -> Iterable[tuple[str, str]]:
        """The fields that are not stored as one would expect, each with the rest of a sentence."""
        return ()

    def notes(self) -> Iterable[tuple[str, str]]:
        """The fields of which there is something to know, each with what that is."""
        return ()

    def text_fields(self) -> Sequence[str]:
        """The fields that are stored as JSON text, since no other type holds their values."""
        return ()

    def to_json(self) -> Any:  # noqa: B027
        """What a later run can start from. None if it must read the rows again anyway."""

    def from_json(self, content: Any) -> "InferredTypes":
        return self


def is_outgrown(guess: InferredTypes | None, seen: InferredTypes | None) -> bool:
    """Whether rows that were written by `guess` have to be written again."""
    return bool(guess and seen and guess.spec != seen.spec)

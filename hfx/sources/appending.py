"""Leave out the inputs whose rows the destination has already."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from hfx.common.text import counted, listed
from hfx.format.inputs import InputFiles, known_among
from hfx.format.names import Key
from hfx.format.snapshot import Snapshot
from hfx.sources.base import Source


class KnownInputs:
    """The inputs of a call that earlier calls have converted. Without an append, none are."""

    def __init__(self, inputs: Mapping[Key, Sequence[InputFiles]], dest: Snapshot | None) -> None:
        self._is_append = dest is not None
        self._records = {
            (split.key, name): record
            for split in (dest.splits if dest else ())
            for name, record in known_among(inputs.get(split.key, ()), split).items()
        }

    def has(self, key: Key, name: str) -> bool:
        return (key, name) in self._records

    def appended(self, source: Source) -> Source:
        """The source of the other inputs, as the call is to write it."""
        if not self._is_append:
            return source
        notes, warnings = list(source.notes), list(source.warnings)
        if self._records:
            notes.append(f"Skipped {counted(len(self._records), 'file')} that the export has.")
        if unchecked := [name for (_, name), each in self._records.items() if not each.place]:
            warnings.append(
                f"The export knows only the names of {listed(unchecked, 3)}, so they were skipped "
                "even if they have changed. Convert all files once without append to record more."
            )
        splits = [replace(split, append=True) for split in source.splits]
        return replace(source, splits=splits, notes=notes, warnings=warnings)

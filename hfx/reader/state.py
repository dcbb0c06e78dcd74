"""What `save_to_disk` keeps besides rows and features: the kind, split, format and info."""

import json
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import datasets

from hfx.common.errors import HfxError
from hfx.data.schema import Schema
from hfx.format.manifest import Details
from hfx.reader import compat

_FORMAT_KEYS = {
    "type": "_format_type",
    "format_kwargs": "_format_kwargs",
    "columns": "_format_columns",
    "output_all_columns": "_output_all_columns",
}
# The card has the features, and the checksums name the author's local paths.
_LEFT_OUT = ("features", "post_processed", "download_checksums")


@dataclass(frozen=True)
class SavedState:
    """The same whether a dataset is saved, or migrated after `save_to_disk`."""

    # Whether it was a member of a DatasetDict.
    in_dict: bool = True
    # `Dataset.split`, which need not be its name in the export.
    split: str | None = None
    # The arguments of `set_format`.
    format: dict[str, Any] = field(default_factory=dict)
    info: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of_files(
        cls, state: Mapping[str, Any], info: Mapping[str, Any], in_dict: bool
    ) -> "SavedState":
        """From the contents of `state.json` and `dataset_info.json`."""
        given = {name: state.get(key) for name, key in _FORMAT_KEYS.items()}
        format = {name: each for name, each in given.items() if each not in (None, False, {})}
        kept = {key: each for key, each in info.items() if each and key not in _LEFT_OUT}
        return cls(in_dict, state.get("_split"), format if _is_json(format) else {}, kept)

    @classmethod
    def of_dataset(cls, dataset: Any, in_dict: bool) -> "SavedState":
        return cls.of_files(compat.state_of(dataset), compat.info_as_json(dataset.info), in_dict)

    @classmethod
    def from_details(cls, details: Details, unrecorded: "SavedState") -> "SavedState":
        if not (recorded := details.saved):
            return unrecorded
        return cls(**{key: recorded[key] for key in vars(unrecorded) if key in recorded})

    @property
    def details(self) -> Details:
        return Details(saved=json.loads(json.dumps(vars(self), sort_keys=True)))

    def dataset_info(self, schema: Schema) -> Any:
        try:
            info = compat.info_from_json(self.info)
        except (TypeError, ValueError, AttributeError, KeyError) as error:
            raise HfxError(f"The info that was saved with it is invalid. ({error})") from error
        info.features = schema.features
        return info

    @property
    def named_split(self) -> Any:
        with suppress(ValueError):  # `datasets` has no object for a name such as "test-2".
            return None if self.split is None else datasets.Split(self.split)
        return None

    def set_format(self, dataset: Any) -> None:
        arguments = dict(self.format)
        if "columns" in arguments:
            arguments["columns"] = [c for c in arguments["columns"] if c in dataset.column_names]
        try:
            if arguments:
                dataset.set_format(**arguments)
        except ValueError as error:  # Its library is not installed.
            message = f"The saved format {arguments.get('type')!r} was not set. {error}"
            warnings.warn(message, UserWarning, stacklevel=2)


def _is_json(value: object) -> bool:
    try:
        json.dumps(value)
    except (TypeError, ValueError):  # Such as a transform, which `save_to_disk` refuses.
        return False
    return True

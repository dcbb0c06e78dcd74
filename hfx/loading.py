"""`hfx.load`: stock `load_dataset`, and then what stock cannot express put back."""

import copy
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import datasets

from hfx import compat, stock
from hfx.errors import HfxError
from hfx.features.schema import Schema
from hfx.format import names
from hfx.format.arrange import difference_to_stock
from hfx.format.layout import Layout
from hfx.format.manifest import SplitRecord
from hfx.targets.base import Target
from hfx.targets.local import LocalTarget
from hfx.targets.remote import FsspecTarget
from hfx.text import fingerprint, listed


def load(
    target: Target, name: str | None, split: Any, streaming: bool, arguments: dict[str, Any]
) -> Any:
    layout = Layout.read(target)
    _require_export(layout)
    config = name or _default_config(layout)
    members = [each for each in layout.splits if each.config == config] or [
        replace(each, config=each.card_config, name=each.card_name)
        for each in layout.splits
        if each.card_config == config
    ]
    if not members:
        known = sorted({each.config for each in layout.splits})
        raise HfxError(f"{target} has no config {config!r}. It has: {listed(known)}.")
    loader = _Loader(layout, {**arguments, "streaming": streaming})
    if not any(map(difference_to_stock, members)):
        return loader.stock(config, split)
    if split is None:
        whole = datasets.IterableDatasetDict if streaming else datasets.DatasetDict
        return whole({each.name: loader.restored(members, each.name) for each in members})
    if isinstance(split, list):
        return [loader.restored(members, str(one)) for one in split]
    return loader.restored(members, str(split))


class _Loader:
    def __init__(self, layout: Layout, arguments: dict[str, Any]) -> None:
        self._layout, self._arguments = layout, arguments

    def stock(self, config: str, split: Any) -> Any:
        layout, target = self._layout, self._layout.target
        arguments = {**self._arguments, "split": split}
        members = [each for each in layout.splits if each.card_config == config and each.patterns]
        if isinstance(target, FsspecTarget):  # Stock adds keys to the options that it is given.
            arguments["storage_options"] = copy.deepcopy(target.options)
        if any(each.foreign for each in members) and not target.deduplicates:
            # Other tools reuse file names, and stock's caches go by names alone.
            arguments.setdefault("download_mode", "force_redownload")
        if arguments.get("filters") is not None:  # Stock would compare with the card's row counts.
            arguments.setdefault("verification_mode", "no_checks")
        call = stock.folder_call(target)
        if call and names.STATE not in layout.files:
            return datasets.load_dataset(call[0], config, **{**call[1], **arguments})
        arguments.setdefault("features", Schema(layout.features_of(members[0])).features)
        files = stock.data_files(_plainly_named(target), members)
        return datasets.load_dataset("parquet", data_files=files, **arguments)

    def restored(self, members: Sequence[SplitRecord], wanted: str) -> Any:
        """One split by its saved name, which may be sliced or summed as stock allows."""
        by_name = {each.name: each for each in members}
        match = re.fullmatch(r"(.*?)(\[[^\[\]]*\])", wanted)
        name, rows = match.groups() if match and wanted not in by_name else (wanted, "")
        if name not in by_name:
            terms = list(by_name) if wanted == "all" else wanted.split("+")
            if terms == [wanted]:
                raise HfxError(f"There is no split {wanted!r}. There are: {listed(by_name)}.")
            return datasets.concatenate_datasets([self.restored(members, t.strip()) for t in terms])
        split = by_name[name]
        if split.patterns:
            return self.stock(split.card_config, split.card_name + rows)
        features = self._arguments.get("features") or Schema(split.features or {}).features
        if self._arguments["streaming"]:
            return datasets.IterableDataset.from_generator(_no_rows, features=features)
        nothing = Schema(compat.spec_of(features)).arrow.empty_table()
        return datasets.Dataset(nothing, info=datasets.DatasetInfo(features=features))


def _no_rows() -> Iterator[dict[str, Any]]:
    yield from ()


def _require_export(layout: Layout) -> None:
    target, manifest = layout.target, layout.manifest
    migrated = manifest and any(each.applies_to(layout.files) for each in manifest.migrated[:1])
    if not migrated and layout.looks_saved:
        raise HfxError(f"{target} holds a save_to_disk directory. Run `hfx migrate` on it first.")
    if not layout.files:
        raise HfxError(
            f"There is nothing at {target}. A Hub repository is written hf://datasets/user/name."
        )
    if not layout.splits or not all(map(layout.is_parquet, layout.splits)):
        raise HfxError(f"{target} holds no finished Parquet export. `hfx inspect` says what it is.")


def _default_config(layout: Layout) -> str:
    configs = list(dict.fromkeys(split.config for split in layout.splits))
    marked = [name for name, entry in layout.configs.items() if entry.get("default")]
    if names.DEFAULT_CONFIG in configs:
        return names.DEFAULT_CONFIG
    if marked or len(configs) == 1:
        return (marked or configs)[0]
    raise HfxError(f"{layout.target} has several configs. Name one of: {listed(configs)}.")


def _plainly_named(target: Target) -> Target:
    """Stock splits a path at "::", and nothing escapes that, so such a folder gets a link."""
    if not target.local_path("") or "::" not in target.url:
        return target
    link = Path(datasets.config.HF_DATASETS_CACHE, "hfx-links", fingerprint(target.address))
    link.parent.mkdir(parents=True, exist_ok=True)
    if not link.is_symlink():
        os.symlink(target.address, link, target_is_directory=True)
    return LocalTarget(link)

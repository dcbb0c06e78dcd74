"""`hfx.load`: stock `load_dataset`, and then what stock cannot express put back."""

import os
import re
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import datasets
from datasets import Dataset, DatasetDict, IterableDataset, IterableDatasetDict, Split

from hfx.api import stock
from hfx.common.errors import HfxError, OutageError
from hfx.common.options import Access, PathLike
from hfx.common.text import fingerprint, listed
from hfx.data import compat
from hfx.data.schema import Schema
from hfx.format import names
from hfx.format.manifest import SplitRecord
from hfx.format.operations import difference_to_stock
from hfx.format.snapshot import Snapshot
from hfx.stores import open_store
from hfx.stores.base import Store
from hfx.stores.local import LocalStore
from hfx.stores.repository import RepositoryStore

# Calls stock `load_dataset` for a config and a split.
Loader = Callable[[str, Any], Any]


def load(
    path: PathLike,
    name: str | None = None,
    *,
    split: str | Split | list[str] | None = None,
    streaming: bool = False,
    **kwargs: Any,
) -> Dataset | DatasetDict | IterableDataset | IterableDatasetDict:
    """Load an export through stock `load_dataset`, and return what that returns.

    Unlike stock, it takes "s3://" folders and restores empty splits, rejected split names and
    splits with features of their own. `kwargs` go to `load_dataset`.
    """
    options, token = kwargs.pop("storage_options", None), kwargs.get("token")
    access = Access(options, token, revision=kwargs.get("revision"))
    store, arguments = open_store(path, access), {**kwargs, "streaming": streaming}
    if streaming and "host" in store.fsspec_options():
        raise HfxError(
            f"load_dataset cannot stream from {store}, as it loses the host from the URL. Use "
            "hfx.load_from_disk, which also reads on demand, or leave out streaming=True."
        )
    repository = store if isinstance(store, RepositoryStore) and not streaming else None
    try:
        snapshot = Snapshot.read(store)
    except OutageError as outage:
        if not (repository and (cached := repository.cached(names.CARD))):
            raise
        snapshot = Snapshot.read(cached)
        try:
            return _load_offline(repository, snapshot, name, split, arguments)
        except HfxError as error:
            raise OutageError(f"{outage} {error}") from None
    _require_export(snapshot)
    if repository and snapshot.manifest_path:
        repository.keep_in_cache(snapshot.manifest_path)
    return _load(snapshot, name, split, arguments, partial(_by_stock, snapshot, arguments))


def _load(
    snapshot: Snapshot, name: str | None, split: Any, arguments: dict[str, Any], loader: Loader
) -> Any:
    members = [
        replace(each, config=name, name=key) if name and name != each.config else each
        for key, each in snapshot.members(name).items()
    ]
    if not any(map(difference_to_stock, members)):
        return loader(members[0].config, split)
    by_name = {each.name: each for each in members}
    restored = partial(_restored, by_name, arguments, loader)
    if split is None:
        whole = IterableDatasetDict if arguments["streaming"] else DatasetDict
        return whole({each: restored(each) for each in by_name})
    if isinstance(split, list):
        return [restored(str(each)) for each in split]
    return restored(str(split))


def _restored(
    splits: dict[str, SplitRecord], arguments: dict[str, Any], loader: Loader, wanted: str
) -> Any:
    """One split by its saved name, which may be sliced or summed as stock allows."""
    match = re.fullmatch(r"(.*?)(\[[^\[\]]*\])", wanted)
    name, rows = match.groups() if match and wanted not in splits else (wanted, "")
    if name not in splits:
        terms = list(splits) if wanted == "all" else wanted.split("+")
        if terms == [wanted]:
            raise HfxError(f"There is no split {wanted!r}. There are: {listed(splits)}.")
        pieces = [_restored(splits, arguments, loader, term.strip()) for term in terms]
        return datasets.concatenate_datasets(pieces)
    split = splits[name]
    if split.patterns:
        return loader(split.card_config, split.card_name + rows)
    features = arguments.get("features") or Schema(split.features or {}).features
    if arguments["streaming"]:
        return IterableDataset.from_generator(_no_rows, features=features)
    nothing = Schema(compat.spec_of(features)).empty_table()
    return Dataset(nothing, info=datasets.DatasetInfo(features=features))


def _by_stock(snapshot: Snapshot, given: dict[str, Any], config: str, split: Any) -> Any:
    store, arguments = snapshot.store, {**given, "split": split}
    members = [each for each in snapshot.splits if each.card_config == config and each.patterns]
    if options := store.fsspec_options():
        arguments["storage_options"] = options
    if any(each.foreign for each in members) and not store.has_history:
        # Other tools reuse file names, and stock's caches go by names alone.
        arguments.setdefault("download_mode", "force_redownload")
    if arguments.get("filters") is not None:  # Stock would compare with the card's row counts.
        arguments.setdefault("verification_mode", "no_checks")
    # Where stock reads the card, it lists the files without the storage options.
    call = None if options else stock.folder_call(store)
    if call and names.STATE not in snapshot.files:
        return _load_dataset(call[0], config, **{**call[1], **arguments})
    arguments.setdefault("features", Schema(snapshot.features_of(members[0])).features)
    files = stock.data_files(_plainly_named(store), members)
    return _load_dataset("parquet", data_files=files, **arguments)


def _load_offline(
    store: RepositoryStore, cached: Snapshot, name: str | None, split: Any, given: dict[str, Any]
) -> Any:
    """Take a repository from stock's cache, provided that it is of the cached card's commit."""

    def loader(config: str | None, split: Any) -> Any:
        try:
            loaded = _load_dataset(store.repo_id, config, split=split, **given)
        except (OSError, ValueError) as error:
            raise HfxError(f"The cache does not have what was asked for. ({error})") from None
        # Stock takes the version that it unpacked last, whichever revision is asked for.
        commit = Path(cached.store.url).name
        for part in _datasets_in(loaded):
            if any(Path(file["filename"]).parent.name != commit for file in part.cache_files):
                raise HfxError(f"Stock would take another version than {commit} from its cache.")
        return loaded

    if cached.manifest:
        return _load(cached, name, split, given, loader)
    if cached.marker:
        warnings.warn(
            f"Only load_dataset has cached {store}, so this gives what load_dataset gives. Splits "
            "that are empty, renamed or in a config of their own need one hfx.load online.",
            stacklevel=3,
        )
    return loader(name, split)


def _load_dataset(*arguments: Any, **options: Any) -> Any:
    """Stock's result, with `Json` columns that give back every number exactly."""
    loaded = datasets.load_dataset(*arguments, **options)
    for part in _datasets_in(loaded):
        if part.info.features is not None:
            part.info.features = compat.with_exact_json(part.info.features)
    return loaded


def _datasets_in(loaded: Any) -> list[Any]:
    if isinstance(loaded, dict):
        return list(loaded.values())
    return loaded if isinstance(loaded, list) else [loaded]


def _no_rows() -> Iterator[dict[str, Any]]:
    yield from ()


def _require_export(snapshot: Snapshot) -> None:
    store = snapshot.store
    if snapshot.looks_saved and not snapshot.is_migrated:
        raise HfxError(f"{store} holds a save_to_disk directory. Run `hfx migrate` on it first.")
    if not snapshot.files:
        raise HfxError(
            f"There is nothing at {store}. A Hub repository is written hf://datasets/user/name."
        )
    if not snapshot.splits or not all(map(snapshot.is_parquet, snapshot.splits)):
        raise HfxError(f"{store} holds no finished Parquet export. `hfx inspect` says what it is.")


def _plainly_named(store: Store) -> Store:
    """Stock splits a path at "::", and nothing escapes that, so such a folder gets a link."""
    if not store.is_local or "::" not in store.url:
        return store
    link = Path(datasets.config.HF_DATASETS_CACHE, "hfx-links", fingerprint(store.address))
    link.parent.mkdir(parents=True, exist_ok=True)
    if not link.is_symlink():
        os.symlink(store.address, link, target_is_directory=True)
    return LocalStore(link)

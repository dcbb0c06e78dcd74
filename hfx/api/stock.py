"""The call of stock `load_dataset` that reads an export, to print it or to make it."""

import glob
import json
import posixpath
import re
from collections.abc import Iterator, Sequence
from typing import Any

from hfx.data import compat
from hfx.data.schema import Schema
from hfx.format import names
from hfx.format.manifest import SplitRecord
from hfx.stores.base import Store
from hfx.stores.local import LocalStore
from hfx.stores.remote import FsspecStore
from hfx.stores.repository import RepositoryStore

_GLOB = re.compile(r"[*?\[]")


def folder_call(store: Store) -> tuple[str, dict[str, Any]] | None:
    """The path and arguments with which stock reads the card; None where it cannot."""
    if isinstance(store, RepositoryStore):
        revision = {} if store.revision == "main" else {"revision": store.revision}
        return None if store.folder else (store.repo_id, revision)
    if store.url.startswith("hf://buckets/"):
        return store.url, {}
    return None if not store.is_local or _path_problem(store) else (store.url, {})


def data_files(store: Store, splits: Sequence[SplitRecord]) -> dict[str, list[str]]:
    """For the `parquet` builder, which ignores the card."""
    root = glob.escape(store.url.rstrip("/"))
    return {
        split.card_name: [f"{root}/{pattern}" for pattern in split.patterns] for split in splits
    }


def call_for(store: Store, splits: Sequence[SplitRecord]) -> str:
    """Python source that loads the config of the first of `splits`."""
    loadable = [split for split in splits if split.patterns]
    config = (loadable or splits)[0].card_config if splits else names.DEFAULT_CONFIG
    named = [] if config == names.DEFAULT_CONFIG else [config]
    if not loadable or (store.is_local and "::" in store.address):
        return _source("hfx.load", [store.url, *named], {})
    if call := folder_call(store):
        return _source("load_dataset", [call[0], *named], call[1])
    members = [split for split in loadable if split.card_config == config]
    files = {
        name: patterns[0] if len(patterns) == 1 else patterns
        for name, patterns in data_files(store, members).items()
    }
    rest = []
    if (spec := members[0].features) and Schema(spec).stored_spec != spec:
        rest.append(f"features=Features.from_dict({compat.readable(spec)!r})")
    if isinstance(store, FsspecStore) and store.login:
        own = " | storage_options" if store.given_options else ""
        rest.append(f"storage_options={json.dumps(store.login)}{own}")
    elif store.given_options:
        rest.append("storage_options=storage_options")
    return _source("load_dataset", ["parquet"], {"data_files": files}, rest)


def open_call_for(store: Store, splits: Sequence[SplitRecord]) -> str:
    """Python source that opens the config of the first of `splits` with hfx."""
    config = splits[0].config if splits else names.DEFAULT_CONFIG
    named = {} if config == names.DEFAULT_CONFIG else {"name": config}
    rest = ["storage_options=storage_options"] if store.given_options else []
    return _source("hfx.load_from_disk", [store.url], named, rest)


def path_warnings(store: Store) -> Iterator[str]:
    if isinstance(store, LocalStore) and store.given in compat.BUILDER_NAMES:
        yield f"load_dataset takes {store.given!r} for a builder. Write './{store.given}' there."
    if store.is_local and (problem := _path_problem(store)):
        yield (
            f"load_dataset misreads the path {store.url}, because {problem}. Rename the folder, "
            "or use hfx.load or the call in the summary."
        )


def _path_problem(store: Store) -> str | None:
    if match := _GLOB.search(store.address) or re.search("::", store.address):
        return f"it holds {match[0]!r}"
    script = posixpath.basename(store.url.replace("\\", "/"))
    if script.endswith(".py") or store.info(f"{script}.py"):
        return "it takes a file named like the folder and ending in .py for a loading script"
    return None


def _source(
    function: str, given: list[str], named: dict[str, Any], rest: Sequence[str] = ()
) -> str:
    def literal(value: Any) -> str:
        return json.dumps(value, ensure_ascii=False)

    keywords = [f"{name}={literal(value)}" for name, value in named.items()]
    return f"{function}({', '.join([*map(literal, given), *keywords, *rest])})"

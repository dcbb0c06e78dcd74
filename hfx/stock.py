"""The call of stock `load_dataset` that reads an export, to print it or to make it."""

import glob
import json
import posixpath
import re
from collections.abc import Iterator, Sequence
from typing import Any

from hfx import compat
from hfx.features.schema import Schema
from hfx.format import names
from hfx.format.manifest import SplitRecord
from hfx.targets.base import Target
from hfx.targets.hub_reader import HubReader
from hfx.targets.local import LocalTarget
from hfx.targets.remote import FsspecTarget

_GLOB = re.compile(r"[*?\[]")


def folder_call(target: Target) -> tuple[str, dict[str, Any]] | None:
    """The path and arguments with which stock reads the card; None where it cannot."""
    if isinstance(target, HubReader):
        revision = {} if target.revision == "main" else {"revision": target.revision}
        return None if target.folder else (target.repo_id, revision)
    if target.url.startswith("hf://buckets/"):
        return target.url, {}
    return None if not target.local_path("") or _path_problem(target) else (target.url, {})


def data_files(target: Target, splits: Sequence[SplitRecord]) -> dict[str, list[str]]:
    """For the `parquet` builder, which ignores the card."""
    root = glob.escape(target.url.rstrip("/"))
    return {
        split.card_name: [f"{root}/{pattern}" for pattern in split.patterns] for split in splits
    }


def call_for(target: Target, splits: Sequence[SplitRecord]) -> str:
    """Python source that loads the config of the first of `splits`."""
    loadable = [split for split in splits if split.patterns]
    config = (loadable or splits)[0].card_config if splits else names.DEFAULT_CONFIG
    named = [] if config == names.DEFAULT_CONFIG else [config]
    if not loadable or (target.local_path("") and "::" in target.address):
        return _source("hfx.load", [target.url, *named], {})
    if call := folder_call(target):
        return _source("load_dataset", [call[0], *named], call[1])
    members = [split for split in loadable if split.card_config == config]
    files = {
        name: patterns[0] if len(patterns) == 1 else patterns
        for name, patterns in data_files(target, members).items()
    }
    rest = []
    if (spec := members[0].features) and Schema(spec).stored_spec != spec:
        rest.append(f"features=Features.from_dict({compat.readable(spec)!r})")
    if isinstance(target, FsspecTarget) and target.given_options:
        rest.append("storage_options=storage_options")
    return _source("load_dataset", ["parquet"], {"data_files": files}, rest)


def path_warnings(target: Target) -> Iterator[str]:
    if isinstance(target, LocalTarget) and target.given in compat.BUILDER_NAMES:
        yield f"load_dataset takes {target.given!r} for a builder. Write './{target.given}' there."
    if target.local_path("") and (problem := _path_problem(target)):
        yield (
            f"load_dataset misreads the path {target.url}, because {problem}. Rename the folder, "
            "or use hfx.load or the call in the summary."
        )


def _path_problem(target: Target) -> str | None:
    if match := _GLOB.search(target.address) or re.search("::", target.address):
        return f"it holds {match[0]!r}"
    script = posixpath.basename(target.url.replace("\\", "/"))
    if script.endswith(".py") or target.info(f"{script}.py"):
        return "it takes a file named like the folder and ending in .py for a loading script"
    return None


def _source(
    function: str, given: list[str], named: dict[str, Any], rest: Sequence[str] = ()
) -> str:
    def literal(value: Any) -> str:
        return json.dumps(value, ensure_ascii=False)

    keywords = [f"{name}={literal(value)}" for name, value in named.items()]
    return f"{function}({', '.join([*map(literal, given), *keywords, *rest])})"

"""The flags that several commands share, and how their text becomes keyword arguments."""

import json
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import reduce
from typing import Any

import click

from hfx.common.options import CODEC_LEVELS

Decorator = Callable[[Any], Any]
_ALWAYS_TEXT = ("key", "secret", "token", "username", "password", "profile")


def flag(usage: str, help: str, **settings: Any) -> Decorator:
    """An option, from how it is written: "-r --recursive", "--to DEST" or "--rows episode|step"."""
    *names, value = usage.split()
    if "|" in value:
        return click.option(*names, help=help, type=click.Choice(value.split("|"), False))
    if value.isupper():
        return click.option(*names, help=help, metavar=value, **settings)
    return click.option(*names, value, help=help, is_flag=True, **settings)


def _together(*decorators: Decorator) -> Decorator:
    return lambda command: reduce(lambda inner, each: each(inner), reversed(decorators), command)


def _storage_options(_: Any, __: Any, pairs: Sequence[str]) -> dict[str, Any] | None:
    options: dict[str, Any] = {}
    for pair in pairs:
        path, equals, text = pair.partition("=")
        if not (path and equals):  # The text is not repeated: it may be a secret.
            raise click.BadParameter("write it as KEY=VALUE.")
        *groups, name = path.split(".")
        given: Any = text
        if name not in _ALWAYS_TEXT:
            with suppress(ValueError):
                given = json.loads({"True": "true", "False": "false"}.get(text, text))
        node = options
        for group in groups:
            if not isinstance(node := node.setdefault(group, {}), dict):
                raise click.BadParameter(f"{group!r} is given a value, and also keys of its own.")
        if isinstance(node.get(name), dict):
            raise click.BadParameter(f"{name!r} is given a value, and also keys of its own.")
        node[name] = given
    return options or None


def _csv_options(_: Any, __: Any, pairs: Sequence[str]) -> dict[str, Any] | None:
    options: dict[str, Any] = {}
    for name, equals, text in (pair.partition("=") for pair in pairs):
        if not (name and equals):
            raise click.BadParameter("write it as KEY=VALUE.")
        is_list = name in ("column_names", "na_values")
        given: Any = text.split(",") if is_list else {"\\t": "\t", "None": None}.get(text, text)
        if text.startswith("[") or not (is_list or name == "delimiter"):
            with suppress(ValueError):
                given = json.loads(text)
        is_more = is_list and isinstance(given, list)
        options[name] = options.get(name, []) + given if is_more else given
    return options or None


def _num_shards(_: Any, __: Any, text: str | None) -> int | dict[str, int] | None:
    try:
        if text is None or "=" not in text:
            return None if text is None else int(text)
        pairs = (pair.rpartition("=") for pair in text.split(","))
        return {split: int(count) for split, _, count in pairs}
    except ValueError:
        raise click.BadParameter("write it as 8, or as train=8,test=1.") from None


def _show_log(_: Any, __: Any, wanted: bool) -> None:
    if wanted:
        logging.basicConfig(format="%(name)s: %(message)s")
        logging.getLogger("hfx").setLevel(logging.INFO)


verbose = flag("-v --verbose", "Log what hfx decides.", expose_value=False, callback=_show_log)

access = _together(
    flag(
        "--storage-option storage_options KEY=VALUE",
        "A setting for S3 or another fsspec store, such as endpoint_url=URL. Repeatable.",
        multiple=True,
        callback=_storage_options,
    ),
    flag("--token TOKEN", "The Hub token. Default: HF_TOKEN or the login."),
    flag("--json as_json", "Print the result as JSON, for scripts."),
    verbose,
)

reading = _together(
    flag("--format NAME", "Such as json, csv or hdf5. Default: by file name."),
    flag("--pattern TEXT", "Where names give config and split: '{config}/{split}-*.jsonl'."),
    flag("--rows episode|step", "For arrays: what a row is."),
    flag("--arrays GLOB", "Of arrays of unequal length, the rows. Repeatable.", multiple=True),
    flag("--field KEY", "For JSON: the key under which a file's records are."),
    flag("--json-fields NAME", "For JSON: a field to keep as it is. Repeatable.", multiple=True),
    flag("--encoding NAME", "For JSON, CSV and text, such as cp1252. Default: UTF-8."),
    flag(
        "--csv-option csv_options KEY=VALUE",
        "For CSV: column_names=a,b, header, delimiter, quoting, skiprows, skipfooter, na_values, "
        "decimal or thousands. Repeatable.",
        multiple=True,
        callback=_csv_options,
    ),
)

columns = flag("--columns NAME", "A column to keep. Repeatable. Default: all.", multiple=True)

storing = _together(
    flag("--max-shard-size SIZE", "The most bytes on disk. Default: 500MB."),
    flag("--num-shards N", "Or the number of shards: 8, or train=8,test=1.", callback=_num_shards),
    flag(f"--compression {'|'.join(CODEC_LEVELS)}", "The codec. Default: zstd."),
    flag("--compression-level N", "Default: 1 for zstd.", type=int),
    flag("--num-proc N", "The cores to use. Default: all.", type=int),
    flag("--scheduler ADDRESS", "Run on this Dask scheduler's cluster."),
    flag("--dry-run", "Write nothing; show the plan and its sizes."),
    flag("--revision BRANCH", "The Hub branch, created if needed."),
    flag("--commit-message TEXT", "The title of the Hub commits."),
    flag("--create-pr", "Open a pull request on the Hub."),
)

writing = _together(
    flag("--split NAME", "The split to write. Default: the source's own."),
    flag("--config-name NAME", "The config to write."),
    flag("--overwrite", "Go on even if rows or files would be lost."),
    flag("--verify", "Compare with the source before the commit."),
    storing,
    flag("--private/--no-private", "For the Hub. Default: new ones are private.", default=None),
)


def given(flags: dict[str, Any]) -> dict[str, Any]:
    """Only the flags that were set, so that the defaults stay those of the functions."""
    return {name: value for name, value in flags.items() if value not in (None, ())}

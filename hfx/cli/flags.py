"""The flags that several commands share, and how their text becomes keyword arguments."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import click

from hfx.options import CODEC_LEVELS

Decorator = Callable[[Any], Any]
_ALWAYS_TEXT = ("key", "secret", "token", "username", "password", "profile")


def _together(*decorators: Decorator) -> Decorator:
    def apply(command: Any) -> Any:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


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
            node = node.setdefault(group, {})
        node[name] = given
    return options or None


def _num_shards(_: Any, __: Any, text: str | None) -> int | dict[str, int] | None:
    try:
        if text is None or "=" not in text:
            return None if text is None else int(text)
        pairs = (pair.rpartition("=") for pair in text.split(","))
        return {split: int(count) for split, _, count in pairs}
    except ValueError:
        raise click.BadParameter("write it as 8, or as train=8,test=1.") from None


access = _together(
    click.option(
        "--storage-option",
        "storage_options",
        multiple=True,
        metavar="KEY=VALUE",
        callback=_storage_options,
        help="A setting for S3 or another fsspec store, such as endpoint_url=URL. Repeatable.",
    ),
    click.option("--token", metavar="TOKEN", help="The Hub token. Default: HF_TOKEN or the login."),
    click.option("--json", "as_json", is_flag=True, help="Print the result as JSON, for scripts."),
)

reading = _together(
    click.option(
        "--format",
        metavar="NAME",
        help="json, parquet, hdf5, zarr, safetensors, npz or minari. Default: by file name.",
    ),
    click.option(
        "--pattern", help="Where names give config and split: '{config}/{split}-*.jsonl'."
    ),
    click.option(
        "--rows", type=click.Choice(["episode", "step"]), help="For arrays: what a row is."
    ),
    click.option(
        "--arrays",
        multiple=True,
        metavar="GLOB",
        help="For arrays of unequal length: those that are the rows. Repeatable.",
    ),
)

writing = _together(
    click.option("--split", metavar="NAME", help="The split to write. Default: the source's own."),
    click.option("--config-name", metavar="NAME", help="The config to write."),
    click.option(
        "--max-shard-size", metavar="SIZE", help="The most bytes on disk. Default: 500MB."
    ),
    click.option(
        "--num-shards",
        metavar="N",
        callback=_num_shards,
        help="The number of shards instead: 8, or train=8,test=1.",
    ),
    click.option(
        "--compression",
        type=click.Choice(list(CODEC_LEVELS), case_sensitive=False),
        help="The codec. Default: zstd.",
    ),
    click.option("--compression-level", type=int, metavar="N", help="Default: 1 for zstd."),
    click.option("--num-proc", type=int, metavar="N", help="The cores to use. Default: all."),
    click.option("--scheduler", metavar="ADDRESS", help="Run on this Dask scheduler's cluster."),
    click.option("--verify", is_flag=True, help="Compare with the source before the commit."),
    click.option("--dry-run", is_flag=True, help="Write nothing; show the plan and its sizes."),
    click.option("--private", is_flag=True, help="Make a new Hub repository private."),
    click.option("--revision", metavar="BRANCH", help="The Hub branch, created if needed."),
    click.option("--commit-message", metavar="TEXT", help="The title of the Hub commits."),
    click.option("--create-pr", is_flag=True, help="Open a pull request on the Hub."),
)


def given(flags: dict[str, Any]) -> dict[str, Any]:
    """Only the flags that were set, so that the defaults stay those of the functions."""
    return {
        name: flag
        for name, flag in flags.items()
        if not (flag is None or flag is False or flag == ())
    }

"""The `hfx` command: each subcommand calls a public function and prints its result.

Each imports what it needs when it runs, so that `--help` is quick.
"""

import json
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import hfx
from hfx.api.export import ALREADY_MIGRATED
from hfx.cli import flags
from hfx.cli.flags import flag
from hfx.common.errors import HfxError, require
from hfx.common.options import Access, Options
from hfx.common.text import counted, printable, size, table

if TYPE_CHECKING:
    from hfx.api.inspect import Projection
    from hfx.cli.migrating import MigrationItem

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_FAILED, _INTERRUPTED = 1, 130
_EXIT_CODES = "Exit codes: 0 success, 1 refused or failed, 2 wrong usage, 130 interrupted."


def _examples(*commands: str) -> str:
    return "\n  ".join(["\b\nExamples:", *commands]) + f"\n\n{_EXIT_CODES}"


@click.group(
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog=_examples("hfx inspect my_data", "hfx migrate my_data", "hfx convert corpus/ out/"),
)
@click.version_option(hfx.__version__, message="hfx %(version)s")
@flags.verbose
def main() -> None:
    """Turn datasets into sharded Parquet that stock load_dataset reads."""


@main.command(
    epilog=_examples(
        "hfx migrate my_data",
        "hfx migrate --recursive --dry-run datasets/",
        "hfx migrate my_data --to s3://bucket/my_data",
    )
)
@click.argument("paths", nargs=-1, required=True, metavar="PATH...")
@flag("--to DEST", "Write there, and leave the source alone.")
@flag("-r --recursive", "Migrate every saved dataset under PATH.")
@flag("--keep-source", "Move the old files to .save_to_disk/.")
@flag("--remove-cache", "Also remove cache-*.arrow leftovers.")
@flags.writing
@flags.access
def migrate(
    paths: Sequence[str], to: str | None, recursive: bool, as_json: bool, **rest: Any
) -> None:
    """Convert save_to_disk directories, in place by default.

    The old files are removed only after the new ones were read back and compared with them.
    """
    with _reporting(as_json), _arguments(rest) as arguments:
        if len(paths) == 1 and not recursive:
            _show_export(hfx.migrate(paths[0], to, **arguments), as_json)
            return
        from hfx.cli.migrating import items_for

        items = items_for(paths, to, recursive, Access(rest["storage_options"], rest["token"]))
        results = [_migrate_one(item, arguments, as_json) for item in items]
        failed = sum("error" in result for result in results)
        if as_json:
            _show_json({"results": results, "failed": failed})
        else:
            _show_totals(results, "planned" if arguments.get("dry_run") else "migrated")
        if failed:
            sys.exit(_FAILED)


def _migrate_one(item: "MigrationItem", arguments: dict[str, Any], as_json: bool) -> dict[str, Any]:
    try:
        if item.problem:
            raise item.problem
        if not arguments.get("dry_run"):
            item.check()
        export = hfx.migrate(item.path, item.dest, **arguments)
    except HfxError as error:
        _show_error(error)
        return {"source": item.shown, "error": str(error)}
    if not as_json:
        _show(f"{export}\n")
    return {"source": item.shown, **export.to_dict()}


@main.command(
    epilog=_examples(
        "hfx convert oscar/ oscar-parquet/",
        "hfx convert 'raw/*.jsonl.zst' s3://bucket/corpus --one-to-one",
        "hfx convert ~/.minari/datasets/door-v2 door/",
    )
)
@click.argument("sources", nargs=-1, required=True, metavar="SOURCE...")
@click.argument("dest")
@flags.reading
@flag("--features FILE", "A JSON file of Features.to_dict(), to set the schema.", type=_FILE)
@flags.columns
@flag("--media-root FOLDER", "Where else rows may name media.")
@flag("--append", "Add the files that DEST does not have yet, and skip the others.")
@flag("--one-to-one", "Write one shard for each input file.")
@flag("--on-error raise|skip", "With skip, bad lines go to a rejects file. Default: raise.")
@flags.writing
@flags.access
def convert(sources: Sequence[str], dest: str, as_json: bool, **rest: Any) -> None:
    """Convert JSON, CSV, text, Parquet, Arrow, arrays, media folders or WebDataset.

    A SOURCE is a file, a folder or a glob, local or remote. It is never changed.
    """
    with _reporting(as_json), _arguments(rest) as arguments:
        if file := arguments.get("features"):
            try:
                arguments["features"] = json.loads(file.read_bytes())
            except ValueError as error:
                raise HfxError(f"{file} is not valid JSON. ({error})") from error
        _show_export(hfx.convert(sources, dest, **arguments), as_json)


@main.command(
    epilog=_examples("hfx compact my_data", "hfx compact s3://bucket/my_data --compression-level 9")
)
@click.argument("path")
@flag("--config-name name NAME", "The config to rewrite. Default: all.")
@flag("--split NAME", "The split to rewrite. Default: all.")
@flags.storing
@flags.access
def compact(path: str, as_json: bool, **rest: Any) -> None:
    """Rewrite an export in place, to merge small shards or change the codec.

    The old shards are removed only after the new ones were read back and compared with them.
    """
    with _reporting(as_json), _arguments(rest) as arguments:
        _show_export(hfx.compact(path, **arguments), as_json)


@main.command(epilog=_examples("hfx verify my_data", "hfx verify s3://bucket/my_data --json"))
@click.argument("path")
@flags.access
def verify(path: str, as_json: bool, **rest: Any) -> None:
    """Check every shard of an export against its manifest."""
    with _reporting(as_json):
        _show_export(hfx.verify(path, **flags.given(rest)), as_json)


@main.command(epilog=_examples("hfx inspect my_data", "hfx inspect oscar/ --compare-compression"))
@click.argument("path")
@flag("--compare-compression", "Project the size, write time and read time of several codecs.")
@flags.reading
@flag("--split NAME", "Take all files for this one split.")
@flags.access
def inspect(path: str, compare_compression: bool, as_json: bool, **rest: Any) -> None:
    """Say what a path is, and what to run next.

    It shows the splits, features and sizes, and whether stock load_dataset reads them correctly.
    """
    with _reporting(as_json):
        from hfx.api.inspect import compare_compression as compare
        from hfx.api.inspect import examine
        from hfx.sources.formats import Request

        access = Access(rest.pop("storage_options"), rest.pop("token"))
        request = Request(rest.pop("format"), rest.pop("pattern"), rest.pop("split"), None, rest)
        report, source = examine(path, request, access)
        if compare_compression and source is None:
            raise HfxError(f"There is nothing to sample in this {report.kind}.")
        if not as_json:
            _show(report)
        cores = Options().cores
        projections = compare(source, cores) if source and compare_compression else []
        if as_json:
            _show_json({**report.to_dict(), "compression": list(map(asdict, projections))})
        elif projections:
            _show_projections(projections, cores)


@main.command(epilog=_examples("hfx head my_data", "hfx head s3://bucket/my_data -n 2 --json"))
@click.argument("path")
@flag("-n count N", "How many rows of each split. Default: 5.", type=click.IntRange(0))
@flag("--split NAME", "Only this split. It may be sliced: 'train[-3:]'.")
@flag("--config-name name NAME", "The config to read.")
@flags.columns
@flag("--revision BRANCH", "The Hub branch, tag or commit.")
@flags.access
def head(path: str, as_json: bool, **rest: Any) -> None:
    """Show the first rows of an export, a saved directory or any Parquet.

    Long values and media are shortened.
    """
    with _reporting(as_json):
        from hfx.api import head as heads

        found = heads.head(path, **flags.given(rest))
        if as_json:
            _show_json(found)
        else:
            _show(heads.as_text(found))


@contextmanager
def _arguments(given: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The flags as keyword arguments, with a client for --scheduler."""
    arguments = flags.given(given)
    if not (address := arguments.pop("scheduler", None)):
        yield arguments
        return
    try:
        client = require("distributed", "dask").Client(address, timeout=10, set_as_default=False)
    except (OSError, ValueError) as error:
        raise HfxError(f"No Dask scheduler answers at {address}. ({error})") from error
    with client:
        yield {**arguments, "executor": client}


@contextmanager
def _reporting(as_json: bool) -> Iterator[None]:
    """Quiet the libraries, and turn a refusal into one message and an exit code."""
    try:
        if not sys.stderr.isatty():
            os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        for stream in (sys.stdout, sys.stderr):
            if hasattr(stream, "reconfigure"):  # A console may not have every character.
                stream.reconfigure(errors="backslashreplace")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # The summary holds them.
            yield
    except HfxError as error:
        _show_error(error)
        if as_json:
            _show_json({"error": str(error)})
        sys.exit(_FAILED)
    except KeyboardInterrupt:
        click.echo("\nInterrupted. Nothing is lost; run the same command again to go on.", err=True)
        sys.stdout.flush()
        os._exit(_INTERRUPTED)  # Exiting normally would wait for threads that wait for a network.


def _show(text: object) -> None:
    click.echo(printable(str(text)))


def _show_export(export: hfx.Export, as_json: bool) -> None:
    if as_json:
        _show_json(export.to_dict())
    else:
        _show(export)


def _show_error(error: HfxError) -> None:
    click.echo(f"{click.style('Error:', fg='red', bold=True)} {printable(str(error))}", err=True)


def _show_json(content: Any) -> None:
    click.echo(json.dumps(content, indent=2))


def _show_totals(results: Sequence[dict[str, Any]], verb: str) -> None:
    failed = [result["source"] for result in results if "error" in result]
    done = [result for result in results if "error" not in result]
    fresh = [result for result in done if ALREADY_MIGRATED not in result["notes"]]
    total = size(sum(result["bytes"] for result in fresh))
    counts = [f"{counted(len(fresh), 'dataset')} {verb} ({total})", f"{len(failed):,} failed."]
    if len(fresh) < len(done):
        counts.insert(1, f"{len(done) - len(fresh):,} already migrated")
    _show("\n  ".join([", ".join(counts), *failed]))


def _show_projections(projections: Sequence["Projection"], cores: int) -> None:
    _show(f"\nProjected from samples, for the whole source on {cores} cores:")
    rows = [
        [
            f"{each.compression} {each.compression_level or ''}",
            size(each.bytes),
            _duration(each.write_seconds),
            _duration(each.read_seconds),
        ]
        for each in projections
    ]
    _show("\n".join(table([["compression", "size", "write time", "read time"], *rows])))


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"

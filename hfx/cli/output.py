"""Results go to standard output; progress, warnings of libraries and errors to standard error."""

import json
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import click

from hfx.api.export import ALREADY_MIGRATED
from hfx.common.errors import HfxError
from hfx.common.text import counted, printable, size, table

if TYPE_CHECKING:
    from hfx.api.inspect import Projection

FAILED, INTERRUPTED = 1, 130


@contextmanager
def reporting(as_json: bool) -> Iterator[None]:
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
        show_error(error)
        if as_json:
            show_json({"error": str(error)})
        sys.exit(FAILED)
    except KeyboardInterrupt:
        click.echo("\nInterrupted. Nothing is lost; run the same command again to go on.", err=True)
        sys.stdout.flush()
        os._exit(INTERRUPTED)  # Exiting normally would wait for threads that wait for a network.


def show(text: object) -> None:
    click.echo(printable(str(text)))


def show_error(error: HfxError) -> None:
    click.echo(f"{click.style('Error:', fg='red', bold=True)} {printable(str(error))}", err=True)


def show_json(content: Any) -> None:
    click.echo(json.dumps(content, indent=2))


def show_totals(results: Sequence[dict[str, Any]], verb: str) -> None:
    failed = [result["source"] for result in results if "error" in result]
    done = [result for result in results if "error" not in result]
    fresh = [result for result in done if ALREADY_MIGRATED not in result["notes"]]
    total = size(sum(result["bytes"] for result in fresh))
    counts = [f"{counted(len(fresh), 'dataset')} {verb} ({total})", f"{len(failed):,} failed."]
    if len(fresh) < len(done):
        counts.insert(1, f"{len(done) - len(fresh):,} already migrated")
    show("\n  ".join([", ".join(counts), *failed]))


def show_projections(projections: Sequence["Projection"], cores: int) -> None:
    show(f"\nProjected from samples, for the whole source on {cores} cores:")
    rows = [
        [
            f"{each.compression} {each.compression_level or ''}",
            size(each.bytes),
            _duration(each.write_seconds),
            _duration(each.read_seconds),
        ]
        for each in projections
    ]
    show("\n".join(table([["compression", "size", "write time", "read time"], *rows])))


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"

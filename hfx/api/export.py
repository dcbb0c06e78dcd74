"""`Export`, which the public functions return, and how it shows in a terminal and a notebook."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from html import escape
from typing import Any

from hfx.common.text import counted, printable, shortened, size, table

ALREADY_MIGRATED = "Already migrated."
_CHART_WIDTH, _CHART_HEIGHT, _MOST_BARS = 168, 22, 56
# Colours that read on light and dark backgrounds. Text takes the notebook's own colour.
_BAR, _WARNING, _TINT = "#4c8bf5", "#d98a00", "rgba(128,128,128,.14)"


@dataclass(frozen=True)
class SplitSummary:
    """The size of one split."""

    config: str
    name: str
    # None only in a dry run, for a stream.
    rows: int | None
    shard_bytes: tuple[int, ...]
    # The rows that the split had before, if the call replaced it or appended to it.
    previous_rows: int | None = None

    @property
    def bytes(self) -> int:
        return sum(self.shard_bytes)

    @property
    def shards(self) -> int:
        return len(self.shard_bytes)


@dataclass(frozen=True, repr=False)
class Export:
    """The splits that a call wrote or checked, and how to load them.

    `splits` is keyed by the split's name, or by "config/name" outside the default config.
    In a dry run, sizes and some row counts are estimates.
    """

    path: str
    splits: dict[str, SplitSummary]
    # The call of stock `datasets` that loads the result, as Python source.
    load_call: str
    source_bytes: int | None = None
    skipped_lines: int = 0
    dry_run: bool = False
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # The call of `hfx.load_from_disk` that opens it without unpacking.
    open_call: str = ""
    # Changes with the rows or features of any split of the export. None in a dry run.
    version: str | None = None

    @property
    def rows(self) -> int:
        return sum(split.rows or 0 for split in self.splits.values())

    @property
    def bytes(self) -> int:
        return sum(split.bytes for split in self.splits.values())

    @property
    def shards(self) -> int:
        return sum(split.shards for split in self.splits.values())

    def to_dict(self) -> dict[str, Any]:
        """What the command line prints with --json."""
        splits = {
            key: {**vars(split), "bytes": split.bytes, "shards": split.shards}
            for key, split in self.splits.items()
        }
        totals = {"rows": self.rows, "bytes": self.bytes, "shards": self.shards}
        return {**vars(self), **totals, "splits": splits}

    def __repr__(self) -> str:
        return _as_text(self)

    def _repr_html_(self) -> str:
        return _as_html(self)


def _as_text(export: Export) -> str:
    lines = [f"{export.path}: {_headline(export)}", *table(_rows(export))]
    lines += [f"Warning: {warning}" for warning in export.warnings]
    lines += export.notes
    lines += [f"{title}: {call}" for title, call in _calls(export)]
    return printable("\n".join(lines))


def _as_html(export: Export) -> str:
    header, *rows = _rows(export)
    splits = list(export.splits.values())
    largest = max((size for split in splits for size in split.shard_bytes), default=1) or 1
    pairs = zip(rows, splits, strict=False)
    body = "".join(_tr("td", row, row[1] and _chart(split, largest)) for row, split in pairs)
    box = f"margin:6px 0;padding:4px 10px;background:{_TINT};overflow-wrap:anywhere"
    return "".join(
        [
            # The class names keep MathJax away from dollar signs in names.
            '<div class="tex2jax_ignore mathjax_ignore" style="line-height:1.5;max-width:60em">',
            f"<div><b>{_html(export.path)}</b></div><div>{_html(_headline(export))}</div>",
            '<table style="border-collapse:collapse;margin:6px 0;color:inherit;table-layout:auto">',
            f"<thead>{_tr('th', header, 'shard sizes')}</thead><tbody>{body}</tbody></table>",
            *(
                f'<div style="{box};border-left:3px solid {_WARNING}">{_html(warning)}</div>'
                for warning in export.warnings
            ),
            *(f'<div style="opacity:.8">{_html(note)}</div>' for note in export.notes),
            *(
                f'<div style="{box}">{title}: <code style="background:none;color:inherit;'
                f'white-space:pre-wrap">{_html(call)}</code></div>'
                for title, call in _calls(export)
            ),
            "</div>",
        ]
    )


def _headline(export: Export) -> str:
    before = f"{size(export.source_bytes)} -> " if export.source_bytes else ""
    text = f"{counted(export.rows, 'row')} in {counted(export.shards, 'shard')}, "
    text += f"{before}{size(export.bytes)}"
    return f"dry run, nothing written. Estimated: {text}" if export.dry_run else text


def _calls(export: Export) -> list[tuple[str, str]]:
    title = "It would load with" if export.dry_run else "Load it with"
    calls = (title, export.load_call), ("Or, without unpacking it", export.open_call)
    return [each for each in calls if each[1]]


def _rows(export: Export) -> list[list[str]]:
    def rows(split: SplitSummary) -> str:
        before = "" if split.previous_rows is None else f"{split.previous_rows:,} -> "
        return before + ("unknown" if split.rows is None else f"{split.rows:,}")

    shown = [
        [key, rows(split), f"{split.shards:,}", size(split.bytes)]
        for key, split in export.splits.items()
    ]
    return [["split", "rows", "shards", "size"], *shortened(shown)]


def _tr(tag: str, cells: Sequence[str], last: str) -> str:
    contents = [*map(_html, cells), last]
    sides = ["left", *["right"] * (len(cells) - 1), "left"]
    style = f"padding:2px 10px;border-bottom:1px solid {_TINT}"
    tagged = "".join(
        f'<{tag} style="{style};text-align:{side}">{content}</{tag}>'
        for content, side in zip(contents, sides, strict=True)
    )
    return f"<tr>{tagged}</tr>"


def _chart(split: SplitSummary, largest: int) -> str:
    if not split.shards:
        return ""
    sizes = split.shard_bytes[:: -(-split.shards // _MOST_BARS)]
    step = min(12, _CHART_WIDTH / len(sizes))
    bars = []
    for index, count in enumerate(sizes):
        height = max(1, _CHART_HEIGHT * count / largest)
        bars.append(
            f'<rect x="{index * step:.1f}" y="{_CHART_HEIGHT - height:.1f}" width="{step - 1:.1f}" '
            f'height="{height:.1f}" fill="{_BAR}"><title>{size(count)}</title></rect>'
        )
    label = f"Shards from {size(min(split.shard_bytes))} to {size(max(split.shard_bytes))}"
    return (
        f'<svg role="img" aria-label="{label}" width="{_CHART_WIDTH}" height="{_CHART_HEIGHT}" '
        f'style="display:block">{"".join(bars)}</svg>'
    )


def _html(text: str) -> str:
    return escape(printable(text))

"""Show an `Export` in a terminal and in a notebook. Users' text stays text in both."""

from collections.abc import Sequence
from html import escape
from typing import Any

from hfx.common.text import counted, printable, shortened, size, table

# What `Export.to_dict` gives, or one of its splits.
Summary = dict[str, Any]

_CHART_WIDTH, _CHART_HEIGHT, _MOST_BARS = 168, 22, 56
# Colours that read on light and dark backgrounds. Text takes the notebook's own colour.
_BAR, _WARNING, _TINT = "#4c8bf5", "#d98a00", "rgba(128,128,128,.14)"


def as_text(export: Summary) -> str:
    lines = [f"{export['path']}: {_headline(export)}", *table(_rows(export))]
    lines += [f"Warning: {warning}" for warning in export["warnings"]]
    lines += export["notes"]
    lines += [f"{title}: {call}" for title, call in _calls(export)]
    return printable("\n".join(lines))


def as_html(export: Summary) -> str:
    header, *rows = _rows(export)
    splits = list(export["splits"].values())
    largest = max((size for split in splits for size in split["shard_bytes"]), default=1) or 1
    pairs = zip(rows, splits, strict=False)
    body = "".join(_tr("td", row, row[1] and _chart(split, largest)) for row, split in pairs)
    box = f"margin:6px 0;padding:4px 10px;background:{_TINT};overflow-wrap:anywhere"
    return "".join(
        [
            # The class names keep MathJax away from dollar signs in names.
            '<div class="tex2jax_ignore mathjax_ignore" style="line-height:1.5;max-width:60em">',
            f"<div><b>{_html(export['path'])}</b></div><div>{_html(_headline(export))}</div>",
            '<table style="border-collapse:collapse;margin:6px 0;color:inherit;table-layout:auto">',
            f"<thead>{_tr('th', header, 'shard sizes')}</thead><tbody>{body}</tbody></table>",
            *(
                f'<div style="{box};border-left:3px solid {_WARNING}">{_html(warning)}</div>'
                for warning in export["warnings"]
            ),
            *(f'<div style="opacity:.8">{_html(note)}</div>' for note in export["notes"]),
            *(
                f'<div style="{box}">{title}: <code style="background:none;color:inherit;'
                f'white-space:pre-wrap">{_html(call)}</code></div>'
                for title, call in _calls(export)
            ),
            "</div>",
        ]
    )


def _headline(export: Summary) -> str:
    before = f"{size(export['source_bytes'])} -> " if export["source_bytes"] else ""
    text = f"{counted(export['rows'], 'row')} in {counted(export['shards'], 'shard')}, "
    text += f"{before}{size(export['bytes'])}"
    return f"dry run, nothing written. Estimated: {text}" if export["dry_run"] else text


def _calls(export: Summary) -> list[tuple[str, str]]:
    title = "It would load with" if export["dry_run"] else "Load it with"
    calls = (title, export["load_call"]), ("Or, without unpacking it", export["open_call"])
    return [each for each in calls if each[1]]


def _rows(export: Summary) -> list[list[str]]:
    def rows(split: Summary) -> str:
        before = "" if split["previous_rows"] is None else f"{split['previous_rows']:,} -> "
        return before + ("unknown" if split["rows"] is None else f"{split['rows']:,}")

    shown = [
        [key, rows(split), f"{split['shards']:,}", size(split["bytes"])]
        for key, split in export["splits"].items()
    ]
    return [["split", "rows", "shards", "size"], *shortened(shown)]


def _tr(tag: str, cells: Sequence[str], last: str) -> str:
    contents = [*map(_html, cells), last]
    sides = ["left", *["right"] * (len(cells) - 1), "left"]
    style = f"padding:2px 10px;border-bottom:1px solid {_TINT}"
    return "<tr>{}</tr>".format(
        "".join(
            f'<{tag} style="{style};text-align:{side}">{content}</{tag}>'
            for content, side in zip(contents, sides, strict=True)
        )
    )


def _chart(split: Summary, largest: int) -> str:
    if not split["shards"]:
        return ""
    sizes = split["shard_bytes"][:: -(-split["shards"] // _MOST_BARS)]
    step = min(12, _CHART_WIDTH / len(sizes))
    bars = []
    for index, count in enumerate(sizes):
        height = max(1, _CHART_HEIGHT * count / largest)
        bars.append(
            f'<rect x="{index * step:.1f}" y="{_CHART_HEIGHT - height:.1f}" width="{step - 1:.1f}" '
            f'height="{height:.1f}" fill="{_BAR}"><title>{size(count)}</title></rect>'
        )
    label = f"Shards from {size(min(split['shard_bytes']))} to {size(max(split['shard_bytes']))}"
    return (
        f'<svg role="img" aria-label="{label}" width="{_CHART_WIDTH}" height="{_CHART_HEIGHT}" '
        f'style="display:block">{"".join(bars)}</svg>'
    )


def _html(text: str) -> str:
    return escape(printable(text))

"""`hfx.verify`: check an export against its manifest."""

from collections.abc import Iterator
from contextlib import closing

from hfx import compat, summary
from hfx.errors import HfxError
from hfx.export import Export
from hfx.format.layout import Layout
from hfx.format.manifest import Manifest, SplitRecord
from hfx.options import Options
from hfx.progress import progress
from hfx.runner import Runner
from hfx.stages.verify import check_file
from hfx.targets.base import Target

_MOST_PROBLEMS = 20


def check(target: Target) -> Export:
    layout = Layout.read(target)
    manifest = _manifest(layout)
    problems = list(disagreements(layout, manifest))
    stored = [
        file for split in manifest.splits for file in split.files if file.path in layout.files
    ]
    runner = Runner(Options())
    with closing(runner), progress("Verifying", sum(file.bytes for file in stored)) as advance:
        jobs = [(layout.file(file.path), file) for file in stored]
        problems += filter(
            None, runner.run(check_file, jobs, context=lambda _: {"advance": advance})
        )
    if problems:
        more = [f"and {len(problems) - _MOST_PROBLEMS:,} more"] * (len(problems) > _MOST_PROBLEMS)
        lines = "\n  ".join(["", *problems[:_MOST_PROBLEMS], *more])
        raise HfxError(f"{target} differs from its manifest. Restore it, or export again.{lines}")
    warnings = [
        f"Split {summary.label(split.key)!r} is foreign: hfx neither wrote nor checked it."
        for split in layout.splits
        if split.foreign
    ]
    if layout.looks_saved:
        warnings.append("A save_to_disk directory lies beside the export. Run `hfx migrate`.")
    return summary.of_layout(layout, ["Every shard matches the manifest."], warnings)


def disagreements(layout: Layout, manifest: Manifest) -> Iterator[str]:
    """What differs from the manifest, as far as the listing and the card show it."""
    current = {split.key: split for split in layout.splits}
    for split in manifest.splits:
        if current.get(split.key) != split:
            yield (
                f"split {summary.label(split.key)!r} is foreign: the card no longer names the "
                "shards that hfx wrote for it"
            )
        else:
            yield from _split_disagreements(layout, split)


def _split_disagreements(layout: Layout, split: SplitRecord) -> Iterator[str]:
    name, locate = summary.label(split.key), layout.target.locate
    yield from (f"{locate(f.path)} is missing" for f in split.files if f.path not in layout.files)
    extra = set(layout.resolver.data_files(split.patterns)) - {file.path for file in split.files}
    for path in sorted(extra):
        yield f"{locate(path)} would be loaded with split {name!r}, but is not part of it"
    if not split.shards:
        return
    if layout.card_features(split.card_config) != compat.canonical(split.features or {}):
        yield f"the card gives split {name!r} other features than it was saved with"
    if layout.card_sizes(split).get("num_examples", rows := layout.rows_of(split)) != rows:
        yield f"the card gives split {name!r} another number of rows than its {rows:,}"


def _manifest(layout: Layout) -> Manifest:
    if layout.manifest:
        return layout.manifest
    if layout.manifest_path:
        raise HfxError(f"The manifest {layout.target.locate(layout.manifest_path)} is missing.")
    if layout.looks_saved:
        raise HfxError(f"{layout.target} is a save_to_disk directory. Run `hfx migrate` on it.")
    if not layout.files:
        raise HfxError(f"There is nothing at {layout.target}.")
    raise HfxError(
        f"{layout.target} holds no finished hfx export: no card there names a manifest, so any "
        "splits in it are foreign. `hfx inspect` says what it is."
    )

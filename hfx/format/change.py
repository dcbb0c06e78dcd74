"""Work out the cards of an export, and the one change to a store that commits it."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import yaml

from hfx.common.errors import HfxError
from hfx.common.text import listed
from hfx.data.spec import for_card
from hfx.data.widening import Widening
from hfx.format import cleanup, names
from hfx.format.manifest import FORMAT, Manifest, SplitRecord, StoredFile
from hfx.format.names import PatternResolver, literal_prefix, pinned
from hfx.format.operations import Commit, Layout
from hfx.format.snapshot import NOTHING, Entry, Snapshot
from hfx.format.writers import OtherWriters, Scope
from hfx.parquet.read import open_parquet
from hfx.stores.base import Change, File, Swap, UploadReceipt

_OVERRIDING_FILE = ".huggingface.yaml"
# Options for the reader describe the old files, and would misread or hide the new ones.
_LASTING_CONFIG_KEYS = ("default", "description", "version")
# The Hub rejects a card whose top-level licence it does not know.
_HUB_LICENSES = {
    *("afl-3.0", "agpl-3.0", "apache-2.0", "bsd-2-clause", "bsd-3-clause", "cc0-1.0", "gpl-2.0"),
    *("gpl-3.0", "lgpl-3.0", "mit", "mpl-2.0", "odbl", "odc-by", "pddl", "unlicense"),
    *("cc-by-4.0", "cc-by-sa-3.0", "cc-by-sa-4.0", "cc-by-nc-4.0", "cc-by-nc-sa-4.0"),
}


def change_for(
    snapshot: Snapshot,
    commit: Commit,
    layout: Layout,
    scope: Scope,
    resumed: Collection[str],
    spared: Collection[str],
    uploads: Mapping[str, UploadReceipt],
) -> Change:
    """`resumed` are the exports whose shards it has taken over, and `spared` files that stay."""
    splits = layout.splits
    shards = [shard.path for operation in commit.operations for shard in operation.shards]
    moves = {draft: path for path in shards if (draft := names.staged(path)) in snapshot.files}
    if not uploads:  # Those join in the same step, so nothing can have changed them.
        _require_as_written(snapshot, commit, moves)
    _require_exact(snapshot, commit, layout)

    others = OtherWriters(snapshot, commit.id)
    ended = [other.id for other in others.ended_by(splits, scope, resumed)]
    over = {*ended, *(snapshot.manifest.ended if snapshot.manifest else ())} & set(others.ids)
    inherited = [removal for group in cleanup.pending(snapshot) for removal in group]
    replaced = cleanup.replaced_files(snapshot, splits, commit.protected)
    own = [split for split in splits if not split.foreign]
    manifest = Manifest(commit.id, own, inherited + replaced, list(commit.retired), sorted(over))

    needed = {file.path for split in splits for file in split.files}
    needed |= {names.manifest_of(commit.id), *moves, *spared}
    return Change(
        "Save the dataset",
        {names.manifest_of(commit.id): manifest.dump()},
        Swap(names.CARD, snapshot.card.raw, _final_card(snapshot, commit, splits)),
        cleanup.after_commit(snapshot, manifest, needed)
        + cleanup.of_exports(snapshot, [*ended, commit.id], needed),
        abandoned=[*ended, commit.id],
        moves=moves,
        uploads=uploads,
    )


def _require_as_written(snapshot: Snapshot, commit: Commit, moves: dict[str, str]) -> None:
    """Each pattern must match exactly its shards, and the source must be the one that was read."""
    sizes = {moves.get(path, path): info.size for path, info in snapshot.files.items()}
    resolver = PatternResolver(sizes)
    for operation in commit.operations:
        found = [(path, sizes[path]) for path in resolver.data_files(operation.patterns)]
        expected = [(shard.path, shard.bytes) for shard in operation.shards]
        if found != expected:
            odd = sorted({path for path, _ in {*found} ^ {*expected}})
            raise HfxError(
                f"Something else changed the new shards in {snapshot.store}, so nothing was "
                f"committed: {listed(odd)}. Run again."
            )
    for removal in commit.retired:
        if not removal.applies_to(snapshot.files):
            raise HfxError(
                f"{snapshot.store.locate(removal.path)} changed while it was being migrated, so "
                "nothing was committed. Run again."
            )


def _require_exact(snapshot: Snapshot, commit: Commit, layout: Layout) -> None:
    """Wider features must hold every value of the shards that are narrower than the card."""
    for widening, shards in _narrower(snapshot, commit, layout):
        if widening.needs_rewrite:
            raise HfxError(
                f"Another writer changed the features in {snapshot.store} while this export ran, "
                "so nothing was committed. Run again."
            )
        for shard in shards if widening.doubtful_columns else ():
            path = draft if (draft := names.staged(shard.path)) in snapshot.files else shard.path
            _require_held(snapshot.file(path), widening)


def _narrower(
    snapshot: Snapshot, commit: Commit, layout: Layout
) -> Iterator[tuple[Widening, Sequence[StoredFile]]]:
    for operation, features in zip(commit.operations, layout.features, strict=True):
        if operation.shards and operation.features and features:
            yield Widening(operation.features, features), operation.shards
    for split in layout.splits:
        if widening := layout.widened.get(split.card_config):
            yield widening, [shard for shard in split.shards if shard.path in snapshot.in_use]


def _require_held(file: File, widening: Widening) -> None:
    with open_parquet(file) as parquet:
        columns = [name for name in widening.doubtful_columns if name in parquet.schema_arrow.names]
        for index in range(parquet.num_row_groups if columns else 0):
            table = parquet.read_row_group(index, columns)
            try:
                widening.require_exact(table)
            except HfxError as error:
                raise HfxError(
                    f"The new rows need wider features, which do not hold the values in {file}, "
                    f"so nothing was committed. {error}"
                ) from error


# The cards: a draft to check, one that hides an export, and one that commits it


def require_card_in_charge(snapshot: Snapshot) -> None:
    if _OVERRIDING_FILE not in snapshot.files:
        return
    try:
        overrides = yaml.safe_load(snapshot.store.read(_OVERRIDING_FILE) or b"") or {}
    except yaml.YAMLError:
        overrides = {"configs": None}
    if "configs" in overrides or "dataset_info" in overrides:
        raise HfxError(
            f"{snapshot.store.locate(_OVERRIDING_FILE)} overrides the card, so load_dataset would "
            f"not see the export. Move its settings to {names.CARD}."
        )


def guard_card(snapshot: Snapshot, prefixes: Collection[str]) -> bytes | None:
    """A card that gives what the present one gives, and matches no new name under `prefixes`.

    None if the present card does that already.
    """
    configs = dict(snapshot.configs)
    for config, splits in _by_card_config(snapshot.splits).items():
        safe = [_pinned(snapshot, split, prefixes) for split in splits]
        if safe != splits or "data_files" not in configs.get(config, {}):
            configs[config] = _config_entry(config, configs.get(config, {}), safe)
    if snapshot.marker and configs == snapshot.configs and not snapshot.is_inferred:
        return None
    values: dict[str, Any] = {"hfx": _marker(snapshot, snapshot.manifest_path)}
    if configs != snapshot.configs or snapshot.is_inferred:
        values["configs"] = _config_list(configs)
    return snapshot.card.edited(values)


def draft_card(snapshot: Snapshot, planned: Commit) -> bytes:
    """What is known of the final card before any row is written: its metadata and features."""
    infos = snapshot.infos | {
        each.config: {"config_name": each.config, "features": for_card(each.features or {})}
        for each in planned.operations
    }
    values = {"configs": None, "dataset_info": list(infos.values())}
    return snapshot.card.inheriting(planned.card).edited(values)


def _final_card(snapshot: Snapshot, commit: Commit, splits: Sequence[SplitRecord]) -> bytes:
    """The card for `splits`. Only the entries of configs that change are written anew."""
    before = {split.key: split for split in snapshot.splits}
    after = {split.key: split for split in splits}
    changed = (s for s in (*before.values(), *splits) if before.get(s.key) is not after.get(s.key))
    touched, grouped = {split.card_config for split in changed}, _by_card_config(splits)
    configs, infos = dict(snapshot.configs), dict(snapshot.infos)
    for config in touched - grouped.keys():
        configs.pop(config, None)
        infos.pop(config, None)
    for config, members in grouped.items():
        if config in touched:
            fresh = all(split.export == commit.id for split in members)
            entry = configs.get(config, {})
            entry = {key: entry[key] for key in entry if not fresh or key in _LASTING_CONFIG_KEYS}
            entry.pop("features", None)  # They would override those of `dataset_info`.
            configs[config] = _config_entry(config, entry, members)
            infos[config] = _info_entry(snapshot, commit, config, members)
    _settle_default(configs, splits)
    described = list(infos.values())
    values: dict[str, Any] = {
        "configs": _config_list(configs),
        "dataset_info": described[0] if len(described) == 1 else described or None,
        "hfx": _marker(snapshot, names.manifest_of(commit.id)),
    }
    about = next(filter(None, commit.about.values()), {})
    card = snapshot.card.inheriting(commit.card)
    licence = about.get("license", "").strip().lower()
    if licence in _HUB_LICENSES and "license" not in card.data:
        values["license"] = licence
    return card.edited(values, about)


def _by_card_config(splits: Sequence[SplitRecord]) -> dict[str, list[SplitRecord]]:
    grouped: dict[str, list[SplitRecord]] = {}
    for split in splits:
        if split.patterns:
            grouped.setdefault(split.card_config, []).append(split)
    return grouped


def _pinned(snapshot: Snapshot, split: SplitRecord, prefixes: Collection[str]) -> SplitRecord:
    def could_match(pattern: str) -> bool:
        start = literal_prefix(pattern)
        if start == pattern or names.is_own_pattern(pattern) or not split.foreign:
            return False
        return any(start.startswith(prefix) or prefix.startswith(start) for prefix in prefixes)

    patterns = []
    for each in split.patterns:
        patterns += pinned(snapshot.resolver.data_files([each])) if could_match(each) else [each]
    return replace(split, patterns=patterns or [NOTHING])


def _marker(snapshot: Snapshot, manifest: str | None) -> Entry:
    marker: Entry = {"format": FORMAT}
    if manifest:
        marker["manifest"] = manifest
    if snapshot.marker.get("inferred") or (snapshot.is_inferred and snapshot.splits):
        marker["inferred"] = True
    return marker


def _config_list(configs: Mapping[str, Entry]) -> list[Entry]:
    return list(configs.values()) or [{"config_name": names.DEFAULT_CONFIG, "data_files": NOTHING}]


def _config_entry(config: str, old: Entry, splits: Sequence[SplitRecord]) -> Entry:
    files = [
        {"split": split.card_name, "path": one[0] if len(one := split.patterns) == 1 else one}
        for split in splits
    ]
    # The patterns already hold the folder that `data_dir` gave.
    kept = {key: given for key, given in old.items() if key != "data_dir"}
    return {"config_name": config, **kept, "data_files": files}


def _info_entry(
    snapshot: Snapshot, commit: Commit, config: str, splits: Sequence[SplitRecord]
) -> Entry:
    sizes = [
        {
            "name": split.card_name,
            "num_bytes": sum(shard.arrow_bytes for shard in split.shards)
            or snapshot.card_sizes(split).get("num_bytes", 0),
            "num_examples": snapshot.rows_of(split),
        }
        for split in splits
    ]
    written = next((split for split in splits if split.export == commit.id), None)
    features = written.features if written else snapshot.features_of(splits[0])
    return {
        **snapshot.infos.get(config, {}),
        "config_name": config,
        **commit.about.get(splits[0].config, {}),
        "features": for_card(features or {}),
        "splits": sizes,
        "download_size": sum(shard.bytes for split in splits for shard in split.shards),
        "dataset_size": sum(entry["num_bytes"] for entry in sizes),
    }


def _settle_default(configs: dict[str, Entry], splits: Sequence[SplitRecord]) -> None:
    """Stock fails on two defaults, and on none where one config was spread over several."""
    if names.DEFAULT_CONFIG in configs:
        for name, entry in configs.items():
            if name != names.DEFAULT_CONFIG and entry.get("default"):
                configs[name] = {key: given for key, given in entry.items() if key != "default"}
    elif len(configs) > 1 and len(owners := {split.config for split in splits}) == 1:
        (main,) = owners
        if main in configs and not any(entry.get("default") for entry in configs.values()):
            configs[main] = {**configs[main], "default": True}

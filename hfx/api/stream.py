"""`hfx.stream`: open datasets as one shuffled stream for training."""

import math
import os
from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any, TypeAlias

import numpy as np
import xxhash
from datasets import Dataset, DatasetDict, DatasetInfo, IterableDataset

from hfx.api.load_from_disk import load_from_disk, with_columns
from hfx.common.errors import HfxError
from hfx.common.options import PathLike
from hfx.common.text import fingerprint, listed
from hfx.data import compat
from hfx.data.infer import widest
from hfx.reader.stream import Chain, Member, Stream
from hfx.reader.stream.compat import as_iterable_dataset, fingerprint_of
from hfx.reader.stream.order import Mix
from hfx.sources.columns import column_names

# 64 times 3, which the usual counts of ranks and workers divide.
_LANES = 192

Data: TypeAlias = PathLike | Dataset | DatasetDict


def stream(
    data: Data | Sequence[Data],
    *,
    seed: int = 0,
    probabilities: Sequence[float] | None = None,
    num_shards: int | None = None,
    start: int = 0,
    drop_last: bool = False,
    first_epoch: int = 0,
    name: str | None = None,
    split: str | None = None,
    columns: Sequence[str] | None = None,
    revision: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    token: str | bool | None = None,
) -> IterableDataset:
    """Give each row once in an epoch, shuffled, to any number of ranks and workers.

    The order depends only on the data, `seed`, `num_shards` and `set_epoch`. Nothing is written to
    disk. `state_dict` and `load_state_dict` resume it exactly.

    Args:
        data: What `hfx.load_from_disk` opens, or an open dataset, or a list of those.
        seed: Chooses the order.
        probabilities: The share of each dataset in the list. Small ones then repeat, until every
            row has been given.
        num_shards: The number of lanes that ranks and workers share out. By default 192.
        start: The rows that all ranks together have consumed, over all epochs. It is exact if
            ranks times workers divides `num_shards`, and every worker had given as many rows.
        drop_last: Leave out fewer than `num_shards` rows, so that all lanes have the same length.
        first_epoch: Added to the number that `set_epoch` is given.
        name: The config.
        split: The split, where there are several. It may be sliced, as in "train[:10%]".
        columns: Read only these columns.
        revision: The Hub branch, tag or commit.
        storage_options: Settings for the fsspec file system, such as credentials.
        token: The Hub token. By default the one of `hf auth login`.

    Raises:
        HfxError: The data cannot be opened. Later, iterating raises it if a shard is damaged or
            was replaced, or if a loaded state is of another order.
    """
    lanes = _whole_number("num_shards", _LANES if num_shards is None else num_shards, least=1)
    seed, start = _whole_number("seed", seed), _whole_number("start", start)
    given = list(data) if isinstance(data, list | tuple) else [data]
    if not given:
        raise HfxError("The list of data is empty.")
    access: Any = {"revision": revision, "storage_options": storage_options, "token": token}
    wanted = column_names(columns)
    opened = with_columns([_one_split(each, name, split, access) for each in given], wanted)
    for number, each in enumerate(opened, 1):
        if wanted and not each.column_names:
            raise HfxError(f"Dataset {number} has none of the columns {listed(wanted)}.")
    specs = [(f"dataset {n}", compat.spec_of(each.features)) for n, each in enumerate(opened, 1)]
    features = widest(specs, "Make them one type, or leave it out with columns=").schema.features
    if wanted:
        features = type(features)({key: features[key] for key in wanted})
    members = list(map(_member, opened))
    weights = None if probabilities is None else _shares(probabilities, members)
    if weights is None:
        shares = {Chain(members, features.arrow_schema): 1.0}
    else:
        pairs = zip(members, weights, strict=True)
        shares = {Chain([each], features.arrow_schema): share for each, share in pairs if share}
    mix = Mix(tuple(map(len, shares)), tuple(shares.values()), lanes, seed)
    if drop_last and mix.length < lanes:
        raise HfxError(
            f"drop_last would drop all {mix.length:,} rows. Pass a num_shards below {lanes}."
        )
    identity = fingerprint(list(map(_identity, opened, members)), weights)
    rows = Stream(list(shares), identity, mix, drop_last, start)
    info = DatasetInfo.from_merge([each.info for each in opened])
    info.features = features
    first_epoch = _whole_number("first_epoch", first_epoch)
    return _formatted(as_iterable_dataset(rows, info, opened[0].split, first_epoch), opened)


def _one_split(data: Data, name: str | None, split: str | None, access: Any) -> Dataset:
    where = "The DatasetDict"
    if isinstance(data, str | os.PathLike):
        where, data = "The dataset", load_from_disk(data, False, name=name, split=split, **access)
    if isinstance(data, DatasetDict):
        key = next(iter(data)) if split is None and len(data) == 1 else split
        if key not in data:
            problem = "several splits" if split is None else f"no split {split!r}"
            raise HfxError(f"{where} has {problem}. Pass split= with one of: {listed(data)}.")
        return data[key]
    if not isinstance(data, Dataset):
        raise HfxError(
            f"hfx.stream takes a path, a Dataset or a list of those, not {type(data).__name__}. "
            "Save other data with hfx.save first."
        )
    return data


def _member(dataset: Dataset) -> Member:
    chosen = compat.row_indices(dataset)
    return Member(dataset.data, None if chosen is None else np.sort(chosen).astype(np.int64))


def _identity(dataset: Dataset, member: Member) -> list[str]:
    """The fingerprint of a filter misses what its function reads from elsewhere."""
    chosen = b"" if member.chosen is None else member.chosen.tobytes()
    return [fingerprint_of(dataset), xxhash.xxh3_128_hexdigest(chosen)]


def _shares(probabilities: Sequence[float], members: Sequence[Member]) -> list[float]:
    are_numbers = np.ndim(probabilities) == 1 and all(isinstance(p, Real) for p in probabilities)
    if not (
        are_numbers
        and len(probabilities) == len(members)
        and min(probabilities) >= 0
        and math.isclose(sum(probabilities), 1, abs_tol=1e-6)
    ):
        raise HfxError(
            f"probabilities={probabilities!r} must have a share for each of the {len(members)} "
            "datasets, none negative, that add up to 1."
        )
    for number, (share, member) in enumerate(zip(probabilities, members, strict=True), 1):
        if share and not len(member):
            raise HfxError(f"Dataset {number} has no rows to fill its share. Leave it out.")
    return list(map(float, probabilities))


def _formatted(rows: IterableDataset, opened: Sequence[Dataset]) -> IterableDataset:
    """In the format that all the datasets have, such as "torch"."""
    kind, *others = {each.format["type"] for each in opened}
    if "custom" in (kind, *others):
        raise HfxError("A stream cannot take over with_transform. Call map on the stream instead.")
    return rows.with_format(kind) if kind and not others else rows


def _whole_number(option: str, given: Any, least: int = 0) -> int:
    if isinstance(given, bool) or not isinstance(given, Integral) or int(given) < least:
        raise HfxError(f"{option}={given!r} is not a whole number of at least {least}.")
    return int(given)

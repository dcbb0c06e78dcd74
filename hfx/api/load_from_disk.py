"""`hfx.load_from_disk`: a dataset that opens at once, and reads its rows on demand."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import datasets
import pyarrow as pa
from datasets import Dataset, DatasetDict
from datasets.table import InMemoryTable

from hfx.api.opening import FoundSplit, OpenSplit, find_splits, named
from hfx.common.errors import HfxError
from hfx.common.options import Access, PathLike
from hfx.common.text import fingerprint
from hfx.data.schema import Schema
from hfx.sources.columns import column_names, kept, require_columns
from hfx.sources.stored import mark


def load_from_disk(
    dataset_path: PathLike,
    keep_in_memory: bool | None = None,
    storage_options: Mapping[str, Any] | None = None,
    *,
    name: str | None = None,
    split: str | datasets.NamedSplit | None = None,
    columns: Sequence[str] | None = None,
    revision: str | None = None,
    token: str | bool | None = None,
) -> Dataset | DatasetDict:
    """Open an export, a `save_to_disk` directory or any Parquet, without unpacking it.

    The result is a `Dataset` or a `DatasetDict`, whichever was saved, with its format and info.

    Args:
        dataset_path: A local path, an fsspec URL such as "s3://bucket/dir", or
            "hf://datasets/user/name". For Parquet of other tools, also a file or a glob.
        keep_in_memory: Read all rows now. By default, only if they take less than
            `datasets.config.IN_MEMORY_MAX_SIZE`.
        storage_options: Settings for the fsspec file system, such as credentials.
        name: The config.
        split: Return this split as a `Dataset`. It may be sliced, as in "train[:10%]".
        columns: Read only these columns.
        revision: The Hub branch, tag or commit. The dataset stays at the commit that it has now.
        token: The Hub token. By default the one of `hf auth login`.

    Raises:
        HfxError: Nothing there can be opened. Later, reading rows raises it if their shard is
            damaged, or was replaced since.
    """
    splits = find_splits(dataset_path, name, Access(storage_options, token, revision=revision))
    opener = _Opener(column_names(columns), keep_in_memory)
    if split is not None:
        return opener.sliced(splits, str(split))
    opened = dict(zip(splits, opener.open(splits.values()), strict=True))
    whole = DatasetDict({key: opener.dataset(each) for key, each in opened.items()})
    first, *others = splits
    return whole[first] if splits[first].is_alone and not others else whole


class _Opener:
    """Makes datasets as the caller wants them."""

    def __init__(self, columns: Sequence[str] | None, keep_in_memory: bool | None) -> None:
        self._columns = columns
        self._keep_in_memory = keep_in_memory

    def open(self, splits: Iterable[FoundSplit]) -> list[OpenSplit]:
        """A split may lack a column, as a test set lacks its labels, but not all may."""
        opened = [each.open() for each in splits]
        require_columns(self._columns or (), (name for s in opened for name in s.schema.spec))
        return opened

    def sliced(self, splits: dict[str, FoundSplit], wanted: str) -> Dataset:
        """One split, or what `load_dataset` means by "train[:10%]", "train+test" and "all"."""
        terms = [wanted] if wanted in splits else splits if wanted == "all" else wanted.split("+")
        pieces = []
        for term in terms:
            name, bracket, rest = (term, "", "") if term in splits else term.strip().rpartition("[")
            (whole,) = self.open([named(splits, name or rest or term)])
            rows = _rows(bracket + rest, len(whole.indices or whole.table)) if bracket else None
            pieces.append(self.dataset(whole, rows))
        return datasets.concatenate_datasets(pieces) if pieces[1:] else pieces[0]

    def dataset(self, split: OpenSplit, rows: range | None = None) -> Dataset:
        table, indices, schema, name = split.table, split.indices, split.schema, split.fingerprint
        if self._columns is not None:
            schema = Schema(kept(schema.spec, self._columns))
            table, name = table.select(list(schema.spec)), fingerprint(name, self._columns)
        if rows is not None:
            name = fingerprint(name, rows.start, rows.stop)
            if indices is None or not rows:
                table, indices = table.slice(rows.start, len(rows)), None
            else:
                indices = indices.slice(rows.start, len(rows))
        if self._belongs_in_memory(table):
            table, indices = _in_memory(table), indices and _in_memory(indices)
        info = split.state.dataset_info(schema)
        mark(info, split.attachments)
        dataset = Dataset(table, info, split.state.named_split, indices, name)
        split.state.set_format(dataset)
        return dataset

    def _belongs_in_memory(self, table: Any) -> bool:
        if self._keep_in_memory is not None:
            return self._keep_in_memory
        most = datasets.config.IN_MEMORY_MAX_SIZE
        return bool(most and table.nbytes < most)


def _rows(brackets: str, count: int) -> range:
    with suppress(ValueError):
        (rows,) = datasets.ReadInstruction.from_spec(f"split{brackets}").to_absolute(
            {"split": count}
        )
        return range(count)[rows.from_ : rows.to]
    raise HfxError(f"{brackets} is not a range of rows such as [:1000] or [10%:20%].")


def _in_memory(table: Any) -> InMemoryTable:
    """Mapped batches are copied, so that their files can go."""
    batches = [batch.copy_to(pa.default_cpu_memory_manager()) for batch in table.to_reader()]
    return InMemoryTable(pa.Table.from_batches(batches, table.schema))

"""`hfx.load_from_disk`: a dataset that opens at once, and reads its rows on demand."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import datasets
import pyarrow as pa
from datasets import Dataset, DatasetDict
from datasets.table import InMemoryTable

from hfx.api.opening import FoundSplit, OpenSplit, find_splits, named
from hfx.common.errors import HfxError
from hfx.common.options import Access, PathLike
from hfx.common.text import fingerprint, listed
from hfx.data.schema import Schema
from hfx.sources.dataset import lazy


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
    opener = _Opener([columns] if isinstance(columns, str) else columns, keep_in_memory)
    if split is not None:
        return opener.sliced(splits, str(split))
    opened = DatasetDict({name: opener.dataset(each.open()) for name, each in splits.items()})
    first, *others = splits
    return opened[first] if splits[first].is_alone and not others else opened


class _Opener:
    """Makes datasets as the caller wants them."""

    def __init__(self, columns: Sequence[str] | None, keep_in_memory: bool | None) -> None:
        self._columns = None if columns is None else list(dict.fromkeys(columns))
        self._keep_in_memory = keep_in_memory

    def sliced(self, splits: dict[str, FoundSplit], wanted: str) -> Dataset:
        """One split, or what `load_dataset` means by "train[:10%]", "train+test" and "all"."""
        if wanted in splits:
            return self.dataset(splits[wanted].open())
        pieces = []
        for term in splits if wanted == "all" else map(str.strip, wanted.split("+")):
            name, bracket, rest = (term, "", "") if term in splits else term.rpartition("[")
            whole = named(splits, name or term).open()
            rows = _rows(bracket + rest, len(whole.indices or whole.table)) if bracket else None
            pieces.append(self.dataset(whole, rows))
        return datasets.concatenate_datasets(pieces) if pieces[1:] else pieces[0]

    def dataset(self, split: OpenSplit, rows: range | None = None) -> Dataset:
        table, indices, schema, name = split.table, split.indices, split.schema, split.fingerprint
        if self._columns is not None:
            _require_columns(self._columns, schema)
            table = table.select(self._columns)
            schema = Schema({column: schema.spec[column] for column in self._columns})
            name = fingerprint(name, self._columns)
        if rows is not None:
            name = fingerprint(name, rows.start, rows.stop)
            if indices is None or not rows:
                table, indices = table.slice(rows.start, len(rows)), None
            else:
                indices = indices.slice(rows.start, len(rows))
        if self._belongs_in_memory(table):
            table, indices = _in_memory(table), indices and _in_memory(indices)
        info = split.state.dataset_info(schema)
        lazy.mark(info, split.attachments)
        dataset = Dataset(table, info, split.state.named_split, indices, name)
        split.state.set_format(dataset)
        return dataset

    def _belongs_in_memory(self, table: Any) -> bool:
        if self._keep_in_memory is not None:
            return self._keep_in_memory
        most = datasets.config.IN_MEMORY_MAX_SIZE
        return bool(most and table.nbytes < most)


def _require_columns(columns: Sequence[str], schema: Schema) -> None:
    absent = [column for column in columns if column not in schema.spec]
    if absent or not columns:
        problem = f"There is no column {absent[0]!r}" if absent else "columns= is empty"
        raise HfxError(f"{problem}. There are: {listed(schema.spec)}.")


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

"""Every private name of our dependencies, and the differences between releases of `datasets`."""

import json
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from typing import Any

import datasets
import pyarrow as pa
from datasets import data_files
from datasets.arrow_writer import TypedSequence
from datasets.features.features import (
    cast_to_python_objects,
    encode_nested_example,
    generate_from_arrow_type,
)
from datasets.iterable_dataset import BufferShuffledExamplesIterable
from datasets.packaged_modules import _EXTENSION_TO_MODULE, _PACKAGED_DATASETS_MODULES
from datasets.table import list_table_cache_files, table_cast
from datasets.utils.file_utils import xopen
from datasets.utils.py_utils import asdict
from huggingface_hub import CommitOperationAdd
from huggingface_hub.lfs import UploadInfo

from hfx.errors import HfxError
from hfx.features import notation
from hfx.features.spec import Spec, modernize

BUILDER_NAMES = frozenset(_PACKAGED_DATASETS_MODULES)
BUILDER_BY_SUFFIX = {suffix: module[0] for suffix, module in _EXTENSION_TO_MODULE.items()}
IGNORED_FILES = frozenset(data_files.FILES_TO_IGNORE)
# Older JSON readers let bytes through that are not UTF-8.
JSON_READER_CHECKS_TEXT = int(pa.__version__.partition(".")[0]) >= 27


# Features


def spec_of(features: Any) -> Spec:
    return modernize(json.loads(json.dumps(asdict(features), default=str)))


def readable(spec: Spec) -> Any:
    """The spec in the notation that `Features.from_dict` takes in the installed release."""
    return spec if hasattr(datasets, "List") else notation.for_footer(spec)


def features_of(spec: Spec) -> Any:
    try:
        return datasets.Features.from_dict(readable(spec))
    except (ValueError, TypeError) as error:
        raise HfxError(
            f"datasets {datasets.__version__} cannot read these features. Upgrade it. ({error})"
        ) from error


def canonical(spec: Spec) -> Spec:
    """The spec as the installed release would write it."""
    return spec_of(features_of(spec))


def spec_from_card(entries: list[Any]) -> Spec:
    return spec_of(datasets.Features._from_yaml_list(entries))


def leaf_spec(arrow_type: pa.DataType) -> Spec | None:
    try:
        return spec_of(generate_from_arrow_type(arrow_type))
    except ValueError:
        return None


def cast_as_stock_does(table: pa.Table, features: Any) -> pa.Table:
    return table_cast(table, features.arrow_schema)


def python_objects(values: Any) -> Any:
    """Turn tensors and data frames into lists, and leave one-dimensional numpy arrays."""
    return cast_to_python_objects(values, only_1d_for_numpy=True, optimize_list_casting=False)


def encode_column(values: list[Any], name: str, features: Any) -> pa.Array:
    """Python values as Arrow, the way a `Dataset` with these features would take them."""
    encoded = [
        None if given is None else encode_nested_example(features[name], given, level=1)
        for given in values
    ]
    return pa.array(TypedSequence(encoded, type=features[name]))


# Datasets and streams


def row_indices(dataset: Any) -> pa.ChunkedArray | None:
    """The rows of `dataset.data` that a shuffle, select or filter has chosen."""
    return None if dataset._indices is None else dataset._indices.table.column(0)


def mapped_files(table: Any) -> list[str]:
    """The files behind a `datasets` table; none if any of its rows live in memory alone."""
    blocks = [block for row in getattr(table, "blocks", [[table]]) for block in row]
    files = [list_table_cache_files(block) for block in blocks]
    return sorted({name for names in files for name in names}) if all(files) else []


def stream_tables(stream: Any, rows: int) -> Iterator[pa.Table] | None:
    """The stream's own Arrow tables, if it is made of them."""
    rows_inside = stream._ex_iterable
    is_formatted = stream._formatting or stream.features not in (None, rows_inside.features)
    # A buffer shuffles tables into another order than the one that iterating the stream gives.
    if not rows_inside.iter_arrow or (_is_shuffled(rows_inside) and not is_formatted):
        return None
    bare = _undecoded(stream)._prepare_ex_iterable_for_iteration(batch_size=rows)
    return (table for _, table in bare.iter_arrow()) if bare.iter_arrow else None


def stream_examples(stream: Any) -> Iterator[dict[str, Any]]:
    return (example for _, example in _undecoded(stream)._prepare_ex_iterable_for_iteration())


def stream_tokens(stream: Any) -> dict[str, Any]:
    return dict(stream._token_per_repo_id)


def _is_shuffled(rows: Any) -> bool:
    inner = [
        *getattr(rows, "ex_iterables", ()),
        *filter(None, [getattr(rows, "ex_iterable", None)]),
    ]
    return isinstance(rows, BufferShuffledExamplesIterable) or any(map(_is_shuffled, inner))


def _undecoded(stream: Any) -> Any:
    bare = object.__new__(type(stream))  # `copy.copy` would share the stream's own attributes.
    vars(bare).update(vars(stream))
    bare._info = datasets.DatasetInfo()
    bare._formatting = None
    return bare


# Files


def read_url(url: str, token: str | bool | None) -> bytes:
    """Read a URL of the kinds that `datasets` puts into media columns, archives included."""
    with xopen(url, "rb", download_config=datasets.DownloadConfig(token=token)) as file:
        return bytes(file.read())


def direct_reader(stream: Any) -> Any:
    """A gzip file's own `readinto` makes a copy. That of the reader inside it does not."""
    return getattr(stream, "_buffer", stream)


def infer_patterns(resolve: Callable[[str], list[str]]) -> dict[str, list[str]]:
    """The splits that stock `load_dataset` finds in a folder whose card names none."""
    try:
        found = data_files._get_data_files_patterns(resolve)
    except (FileNotFoundError, ValueError):
        return {}
    return {str(split): patterns for split, patterns in found.items()}


# The Hub


def upload_state(operation: Any) -> tuple[bool, bool]:
    """Whether a preuploaded file went to large-file storage, and whether git ignores it."""
    return operation._upload_mode == "lfs", bool(operation._should_ignore)


def add_uploaded(name: str, sha256: str, size: int) -> Any:
    """An operation that adds content which the Hub already holds."""
    operation = CommitOperationAdd(name, b"")
    operation.upload_info = UploadInfo(size=size, sample=b"", sha256=bytes.fromhex(sha256))
    operation._upload_mode = "lfs"
    operation._is_uploaded = True
    return operation


# Executors


def as_executor(given: Any) -> Any:
    if hasattr(given, "get_executor"):  # A Dask client.
        return given.get_executor(pure=False)
    if not isinstance(given, Executor):
        raise HfxError(f"executor= takes an Executor or a Dask Client, not {type(given).__name__}.")
    return given


def slots(executor: Any) -> int | None:
    """How many tasks the executor runs at once, if it tells."""
    if client := getattr(executor, "_client", None):
        return sum(client.nthreads().values())
    return getattr(executor, "_max_workers", None)


def on_each_worker(executor: Any, function: Callable[[Any], Any], argument: Any) -> list[Any]:
    """Dask can reach every worker. Other executors get as many calls as they have workers."""
    try:
        if (client := getattr(executor, "_client", None)) and client.nthreads():
            return list(client.run(function, argument).values())
        calls = [executor.submit(function, argument) for _ in range(slots(executor) or 1)]
        return [call.result() for call in calls]
    except Exception as error:
        raise HfxError(
            f"The workers cannot run hfx's tasks. Install the same hfx on all of them. ({error!r})"
        ) from error

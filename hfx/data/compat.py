"""The private names of `datasets`, and the differences between its releases."""

import json
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import datasets
import pyarrow as pa
from datasets import data_files
from datasets.data_files import DataFilesDict, DataFilesList
from datasets.features.features import _visit, cast_to_python_objects
from datasets.iterable_dataset import BufferShuffledExamplesIterable, ExamplesIterable
from datasets.packaged_modules import _EXTENSION_TO_MODULE, _PACKAGED_DATASETS_MODULES
from datasets.packaged_modules.audiofolder.audiofolder import AudioFolder
from datasets.packaged_modules.imagefolder.imagefolder import ImageFolder
from datasets.packaged_modules.webdataset.webdataset import WebDataset
from datasets.table import list_table_cache_files, table_cast
from datasets.utils.file_utils import xopen
from datasets.utils.py_utils import asdict

from hfx.common.errors import HfxError
from hfx.data.spec import MEDIA, Spec, for_footer, kind, modernize

BUILDER_NAMES = frozenset(_PACKAGED_DATASETS_MODULES)
BUILDER_BY_SUFFIX = {suffix: module[0] for suffix, module in _EXTENSION_TO_MODULE.items()}
IGNORED_FILES = frozenset(data_files.FILES_TO_IGNORE)
HAS_JSON_FEATURE = hasattr(datasets, "Json")
# Older JSON readers let bytes through that are not UTF-8.
JSON_READER_CHECKS_TEXT = int(pa.__version__.partition(".")[0]) >= 27


# Features


def spec_of(features: Any) -> Spec:
    return modernize(json.loads(json.dumps(asdict(features), default=str)))


def readable(spec: Spec) -> Any:
    """The spec in the notation that `Features.from_dict` takes in the installed release."""
    return spec if hasattr(datasets, "List") else for_footer(spec)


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
        return spec_of(datasets.features.features.generate_from_arrow_type(arrow_type))
    except ValueError:
        return None


def cast_as_stock_does(table: pa.Table, features: Any) -> pa.Table:
    return table_cast(table, features.arrow_schema)


def python_objects(values: Any) -> Any:
    """Turn tensors and data frames into lists, and leave one-dimensional numpy arrays."""
    return cast_to_python_objects(values, only_1d_for_numpy=True, optimize_list_casting=False)


def encoded_by_stock(given: Any, spec: Spec) -> Any:
    """A medium or a translation in the form that a `Dataset` stores."""
    return features_of({"x": spec})["x"].encode_example(given)


def decoded_by_stock(json_text: str) -> Any:
    return datasets.Json().decode_example(json_text)


class Json(getattr(datasets, "Json", object)):  # type: ignore[misc]
    """Equal to the feature of `datasets`, whose decoder rounds floats and drops NaN."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, datasets.Json) and vars(self) == vars(other)

    def decode_example(self, example_data: str | None, token_per_repo_id: Any = None) -> Any:
        if example_data is None or not self.decode:
            return super().decode_example(example_data)
        return json.loads(example_data)


def with_exact_json(features: Any) -> Any:
    """The same features, but with a `Json` that gives back every number exactly."""

    def exact(feature: Any) -> Any:
        return Json(feature.decode, feature.id) if isinstance(feature, datasets.Json) else feature

    return datasets.Features(_visit(features, exact)) if HAS_JSON_FEATURE else features


# Datasets and streams


def row_indices(dataset: Any) -> pa.ChunkedArray | None:
    """The rows of `dataset.data` that a shuffle, select or filter has chosen."""
    return None if dataset._indices is None else dataset._indices.table.column(0)


def mapped_files(table: Any) -> list[str]:
    """The files behind a `datasets` table; none if any of its rows live in memory alone."""
    blocks = getattr(table, "blocks", [[table]])  # Those that it was concatenated from.
    files = [list_table_cache_files(block) for row in blocks for block in row]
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


def datasets_behind(stream: Any) -> Iterator[Any]:
    """The datasets that a stream was made of by `to_iterable_dataset`."""
    for step in _steps(stream._ex_iterable):
        shards = getattr(step, "kwargs", {}).get("shards")
        if isinstance(shards, list):
            yield from (each for each in shards if isinstance(each, datasets.Dataset))


def files_behind(stream: Any) -> Iterator[str]:
    """A text for each file that a stream of `load_dataset` reads, with the file's name in it."""
    for step in _steps(stream._ex_iterable):
        files = getattr(step, "kwargs", {}).get("files")
        for file in files if isinstance(files, list) else ():
            yield str(getattr(file, "args", file))


def _is_shuffled(rows: Any) -> bool:
    return any(isinstance(step, BufferShuffledExamplesIterable) for step in _steps(rows))


def _steps(rows: Any) -> Iterator[Any]:
    yield rows
    for inner in (*getattr(rows, "ex_iterables", ()), getattr(rows, "ex_iterable", None)):
        if inner is not None:
            yield from _steps(inner)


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


def stream_of(rows: Iterable[Any], info: Any = None, split: Any = None) -> Any:
    """`IterableDataset.from_generator` would pickle the rows to hash them."""
    return datasets.IterableDataset(ExamplesIterable(lambda: enumerate(rows), {}), info, split)


FOLDER_BUILDERS = {"imagefolder": ImageFolder, "audiofolder": AudioFolder}
MEDIA_BY_EXTENSION = {
    extension: media
    for media in sorted(MEDIA, key=lambda name: name == "Video")  # As in stock, video wins.
    for extension in getattr(WebDataset, f"{media.upper()}_EXTENSIONS", ())
}


def folder_rows(
    builder: str, names: Sequence[str], metadata: pa.Table | None = None
) -> tuple[Spec, list[dict[str, Any]]]:
    """The features and rows that a builder makes of files, with each medium as its name.

    It goes by the names and by `metadata`, the content of the one file that is then named. So it
    is shown an empty stand-in folder, and needs no access to the real one.
    """
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        root = Path(scratch, "files")
        (first := root / names[0]).parent.mkdir(parents=True)
        first.touch()  # It looks whether this one is a file or an archive's folder.
        paths = [f"{root}/{name}" for name in names]
        files = DataFilesDict(train=DataFilesList(paths, [()] * len(paths)))
        made = FOLDER_BUILDERS[builder](cache_dir=scratch, data_files=files)
        if metadata is not None:
            made._read_metadata = lambda *_, **__: iter([metadata])
        stream = made.as_streaming_dataset("train")
        spec = spec_of(stream.features)
        rows = list(stream_examples(stream))

    def name_of(path: str) -> str:
        return path[len(f"{root}/") :].replace(os.sep, "/")

    return spec, [with_media(row, spec, name_of) for row in rows]


def samples(archive: str, members: Iterable[tuple[str, IO[bytes]]]) -> Iterator[dict[str, Any]]:
    """The files of a WebDataset archive, joined by their stems and decoded by their suffixes."""
    yield from WebDataset._get_pipeline_from_tar(archive, members)


def with_media(given: Any, spec: Spec, change: Callable[[str], object]) -> Any:
    """A row or a value, with the path of each medium changed."""
    if given is not None and kind(spec) in MEDIA:
        return change(given)
    if isinstance(given, dict):
        return {name: with_media(given.get(name), child, change) for name, child in spec.items()}
    if isinstance(given, list):
        return [with_media(item, spec["feature"], change) for item in given]
    return given

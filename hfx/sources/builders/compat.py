"""The private names of stock's builders, by which hfx does their reading for them."""

import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
from datasets.data_files import DataFilesDict, DataFilesList
from datasets.packaged_modules.audiofolder.audiofolder import AudioFolder
from datasets.packaged_modules.imagefolder.imagefolder import ImageFolder
from datasets.packaged_modules.webdataset.webdataset import WebDataset

from hfx.data import compat
from hfx.data.spec import MEDIA, Spec, kind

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
        spec = compat.spec_of(stream.features)
        rows = list(compat.stream_examples(stream))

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

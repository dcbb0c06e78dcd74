"""The list of all formats, and which of them a file has. A new format is one entry here."""

import posixpath
import re

from hfx.common.errors import HfxError
from hfx.episodes.formats import ARRAYS
from hfx.sources.arrow import ARROW
from hfx.sources.csv import CSV, TSV
from hfx.sources.folders import FOLDERS
from hfx.sources.json import JSON
from hfx.sources.lines import COMPRESSED
from hfx.sources.parquet import PARQUET
from hfx.sources.text import TEXT
from hfx.sources.webdataset import WEBDATASET
from hfx.stores.base import File

_ENTRIES = JSON, PARQUET, *ARRAYS, CSV, TSV, TEXT, ARROW, *FOLDERS, WEBDATASET
FORMATS = {each.name: each for each in _ENTRIES}
# What logrotate adds to a name, as in `a.jsonl.1` and `a.jsonl-20240131.gz`.
_ROTATION = re.compile(rf"(\.\d{{1,2}}|-\d{{8,}})(?=({COMPRESSED})?$)")
# These are zip files too, as Zarr and npz are.
_OFFICE = re.compile(r"(?i)\.(xlsx|xlsm|ods|docx|numbers)$")
OTHER_FORMATS = "For stock's other formats, use hfx.save(load_dataset(...), dest)."


def format_named(name: str | None) -> str | None:
    """The format that a user means by `format=`."""
    found = next((f.name for f in FORMATS.values() if name in (f.name, *f.aliases)), None)
    if name and not found:
        raise HfxError(f"format={name!r} is not one of {', '.join(FORMATS)}.")
    return found


def format_of(path: str) -> str | None:
    base = _ROTATION.sub("", posixpath.basename(path))
    if "." not in base:  # Spares compiling the suffixes of all media.
        return None
    matching = (f for f in FORMATS.values() if f.suffix and re.search(f"(?i){f.suffix}$", base))
    return next((each.name for each in matching), None)


def sniff(file: File) -> str:
    """The format by the first bytes, for a file whose name does not tell."""
    head = b"" if _OFFICE.search(file.name) else file.head(1024)
    for each in FORMATS.values():
        if each.signature and re.match(each.signature, head):
            return each.name
    raise HfxError(
        f"The name of {file} does not tell a format that convert takes. If it is one, pass "
        f"--format {'|'.join(FORMATS)}. {OTHER_FORMATS}"
    )

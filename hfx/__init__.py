"""Save Hugging Face datasets as sharded Parquet that stock `load_dataset` reloads."""

import importlib
from typing import TYPE_CHECKING

from hfx.api.export import Export
from hfx.common.errors import HfxError

__version__ = "0.1.0"
__all__ = [
    "Export",
    "HfxError",
    "compact",
    "convert",
    "files",
    "inspect",
    "load",
    "load_from_disk",
    "map",
    "migrate",
    "save",
    "stream",
    "verify",
]

if TYPE_CHECKING:
    from hfx import episodes as episodes
    from hfx.api.compact import compact
    from hfx.api.convert import convert
    from hfx.api.files import files
    from hfx.api.inspect import inspect
    from hfx.api.load import load
    from hfx.api.load_from_disk import load_from_disk
    from hfx.api.map import map
    from hfx.api.migrate import migrate
    from hfx.api.save import save
    from hfx.api.stream import stream
    from hfx.api.verify import verify
else:
    # Each function is imported on first use, because `datasets` takes a second to import.
    def __getattr__(name: str) -> object:
        if name == "episodes":
            return importlib.import_module("hfx.episodes")
        if name not in __all__:
            raise AttributeError(f"module 'hfx' has no attribute {name!r}")
        return getattr(importlib.import_module(f"hfx.api.{name}"), name)

    def __dir__() -> list[str]:
        return [*globals(), *__all__]

"""Save Hugging Face datasets as sharded Parquet that stock `load_dataset` reloads."""

from hfx.api import convert, load, migrate, save, verify
from hfx.errors import HfxError
from hfx.export import Export

__all__ = ["Export", "HfxError", "convert", "load", "migrate", "save", "verify"]

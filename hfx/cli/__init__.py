"""The `hfx` command. Its flags are the keyword arguments of the public functions."""

from hfx.cli.commands import main

__all__ = ["main"]

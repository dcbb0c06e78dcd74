"""Import an optional dependency, or say how to install it."""

import importlib
from typing import Any

from hfx.errors import HfxError

_PACKAGES = {"PIL.Image": "pillow", "distributed": '"dask[distributed]"'}


def require(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise HfxError(
            f"This needs {module}. Install it with `pip install {_PACKAGES.get(module, module)}`, "
            f"or install hfx with its extra, hfx[{extra}]."
        ) from error

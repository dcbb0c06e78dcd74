"""Tell whether a function is the same as in an earlier run, with all the values that it uses.

Pickles name a function of an importable module, so they would miss an edit to it. Here the user's
own code counts by its content, and that of installed packages by name and version.
"""

import pickle
import site
import sys
import sysconfig
from collections.abc import Iterator
from functools import cache
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import xxhash

_STATE = ("__defaults__", "__kwdefaults__", "__dict__")
_CODE = ("co_code", "co_consts", "co_names", "co_varnames", "co_argcount", "co_flags")
# What Python itself keeps in a module or a class.
_UNUSED = {"__builtins__", "__spec__", "__loader__", "__dict__", "__weakref__", "_abc_impl"}


def identity_of(given: object) -> str | None:
    """None if it holds something that cannot be compared, such as an open file."""
    try:
        return _digest(given)
    except Exception:  # Any object may refuse in its own way.
        return None


def _digest(given: object) -> str:
    state = xxhash.xxh3_128()
    _Pickler(SimpleNamespace(write=state.update)).dump(given)
    return state.hexdigest()


class _Pickler(pickle.Pickler):
    """Its output is only hashed."""

    def __init__(self, file: Any) -> None:
        super().__init__(file, protocol=4)
        self._seen: dict[int, tuple[int, object]] = {}

    def persistent_id(self, given: Any) -> Any:
        if type(given) in (set, frozenset):  # Their order differs from run to run.
            return sorted(each if type(each) is str else f"\0{_digest(each)}" for each in given)
        if isinstance(given, CodeType):
            return [getattr(given, name) for name in _CODE]
        if isinstance(given, staticmethod | classmethod):
            return [given.__func__]
        if isinstance(given, property):
            return [given.fget]
        is_code = isinstance(given, FunctionType | ModuleType | type)
        if not (is_code or hasattr(type(given), "cache_info")):
            return None
        if id(given) in self._seen:
            return [self._seen[id(given)][0]]
        self._seen[id(given)] = len(self._seen), given
        return _content(given) if is_code else [given.__wrapped__]


def _content(given: Any) -> list[Any]:
    module = given.__name__ if isinstance(given, ModuleType) else given.__module__ or ""
    name = getattr(given, "__qualname__", "")
    is_own = not _is_installed(module)
    if isinstance(given, FunctionType) and (is_own or "<" in name):
        cells = [cell.cell_contents for cell in given.__closure__ or ()]
        used = {n: given.__globals__[n] for n in _names(given.__code__) if n in given.__globals__}
        return [given.__code__, cells, used if is_own else {}, *(getattr(given, n) for n in _STATE)]
    if is_own:
        members = {key: each for key, each in vars(given).items() if key not in _UNUSED}
        return [name, getattr(given, "__bases__", ()), members]
    package = sys.modules.get(module.partition(".")[0])
    return [module, name, str(getattr(package, "__version__", ""))]


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


@cache
def _is_installed(module: str) -> bool:
    top = module.partition(".")[0]
    if top in sys.stdlib_module_names or top == "hfx":
        return True
    roots = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("purelib"))
    return (getattr(sys.modules.get(module), "__file__", None) or "").startswith(roots)

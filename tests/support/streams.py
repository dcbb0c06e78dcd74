"""Read a stream as a worker of PyTorch's `DataLoader` does, without PyTorch."""

import sys
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from types import ModuleType, SimpleNamespace
from unittest import mock

import pyarrow as pa


def ids(items):
    """Of rows, or of Arrow tables."""
    found = []
    for item in items:
        found += item["id"].to_pylist() if isinstance(item, pa.Table) else [int(item["id"])]
    return found


@contextmanager
def loader_worker(number, count):
    """`datasets` asks PyTorch which worker it runs in, and nothing else."""
    info = SimpleNamespace(id=number, num_workers=count)
    with ExitStack() as stack:
        if not find_spec("torch"):
            stack.enter_context(_bare_torch())
        stack.enter_context(mock.patch("torch.utils.data.get_worker_info", return_value=info))
        stack.enter_context(mock.patch("fsspec.asyn.reset_lock"))  # That is for after a fork.
        yield


@contextmanager
def _bare_torch():
    torch, utils, data = map(ModuleType, names := ["torch", "torch.utils", "torch.utils.data"])
    torch.utils, utils.data, data.IterableDataset, data.get_worker_info = utils, data, object, None
    sys.modules.update(zip(names, (torch, utils, data), strict=True))
    try:
        yield
    finally:
        for name in names:
            del sys.modules[name]

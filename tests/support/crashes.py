"""Stop a call at its nth operation on a store, as a kill would: nothing after it takes effect.

Operations are caught below hfx: in the interpreter's file calls, in the S3 and Hub clients, and in
the Azure and SFTP servers.
"""

import errno
import math
import os
import sys
import threading
from contextlib import contextmanager
from unittest import mock

from aiobotocore.client import AioBaseClient
from huggingface_hub import HfApi

from tests.support import other_servers
from tests.support.servers import until

_FILE_EVENTS = {"os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.link", "open"}
_S3_READS = ("Get", "Head", "List")
_HUB_WRITES = ("create_repo", "create_commit", "preupload_lfs_files")
_SENDS = ("os.rename", "PutObject", "CompleteMultipart", "preupload", "azure.PUT", "sftp.replace")
_watching = []


class Killed(BaseException):
    pass


class Fuse:
    def __init__(self, budget, counts):
        self.budget, self.counts, self.blown = budget, counts, False
        self.operations = []
        self._lock = threading.Lock()

    def step(self, operation):
        with self._lock:
            if self.counts(operation):
                self.blown |= len(self.operations) >= self.budget
                self.operations += [] if self.blown else [operation]
            if self.blown:
                raise Killed


def _audit(event, arguments):
    if not (_watching and event in _FILE_EVENTS) or isinstance(arguments[0], int):
        return
    fuse, roots = _watching[0]
    path = os.fsdecode(arguments[1] if event in ("os.rename", "os.link") else arguments[0])
    writes = event != "open" or arguments[2] & (os.O_WRONLY | os.O_RDWR)
    # A dead process holds no lock, so this one must be allowed to let go of its own.
    is_lock = "lock" in os.path.basename(path)
    is_needless = event == "os.mkdir" and os.path.isdir(path)
    if writes and path.startswith(roots) and not is_lock and not is_needless:
        fuse.step(f"{event} {path}")


sys.addaudithook(_audit)


def before_s3_calls(hook):
    call = AioBaseClient._make_api_call

    async def hooked(self, operation, arguments):
        hook(operation, arguments)
        return await call(self, operation, arguments)

    return mock.patch.object(AioBaseClient, "_make_api_call", hooked)


@contextmanager
def killed_after(budget, place, counts=lambda operation: True):
    """Kill the block after `budget` of the operations that `counts` picks. It must make more."""
    with fused(place, counts, budget) as fuse:
        yield fuse
    assert fuse.blown, f"nothing was killed: there were only {fuse.operations}"


@contextmanager
def fused(place, counts=lambda operation: True, budget=math.inf):
    """List the operations that `counts` picks. `fuse.blown` tells if more than `budget` came."""
    fuse = Fuse(budget, counts)

    def guarded_s3(operation, arguments):
        if not operation.startswith(_S3_READS):
            try:
                fuse.step(f"{operation} {arguments.get('Key', '')}")
            except Killed:  # Anything but an Exception would end the client's event loop.
                raise RuntimeError("killed") from None

    def guarded_server(operation):
        try:
            fuse.step(operation)
        except Killed:
            raise OSError(errno.EACCES, "killed") from None

    def guarded_hub(name):
        original = getattr(HfApi, name)

        def guarded(self, *more, **arguments):
            if arguments.get("free_memory") is not False:  # Not as a part of a commit.
                fuse.step(
                    f"{name} {[each.path_in_repo for each in arguments.get('additions', [])]}"
                )
            return original(self, *more, **arguments)

        return guarded

    notes = os.path.join(os.environ["HF_HOME"], "hfx")
    _watching.append((fuse, (place.url, notes)))
    try:
        with (
            before_s3_calls(guarded_s3),
            mock.patch.object(other_servers, "before_write", guarded_server),
            mock.patch.multiple(HfApi, **{name: guarded_hub(name) for name in _HUB_WRITES}),
        ):
            try:
                yield fuse
            except BaseException:
                if not fuse.blown:
                    raise
            until(_no_task_runs)
    finally:
        _watching.clear()


def _no_task_runs():
    names = [thread.name for thread in threading.enumerate()]
    return not any(name.startswith(("hfx-task", "hfx-helper")) for name in names)


def stores_a_shard(operation):
    """Whether an operation sends a shard's bytes. A copy on the server does not."""
    sends = operation.startswith(_SENDS)
    is_staged = operation.endswith(".staged")  # On a disk, the commit only renames it.
    return sends and (is_staged if operation.startswith("os.") else ".parquet" in operation)


def every_crash(place, prepare, call, step=1):
    """Yield a fresh place after `call` was killed at its first operation, its second, and so on."""
    for budget in range(0, 1000, step):
        fresh = place.fresh()
        prepare(fresh)
        with fused(fresh, budget=budget) as fuse:
            call(fresh)
        if not fuse.blown:
            assert len(fuse.operations) >= 4, "the operations were not seen"
            return
        yield fresh

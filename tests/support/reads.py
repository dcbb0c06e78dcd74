"""Count the bytes that hfx reads from local files."""

import io
from contextlib import contextmanager
from unittest import mock

from hfx.stores.local import LocalStore


@contextmanager
def bytes_read():
    counts = []

    class Counted(io.FileIO):
        def read(self, size=-1):
            counts.append(len(data := super().read(size)))
            return data

    with mock.patch.object(LocalStore, "open", lambda self, name: Counted(self.locate(name))):
        yield counts

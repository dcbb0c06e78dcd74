"""A prefix in Azure Blob Storage, through adlfs."""

import time
from collections.abc import Mapping
from typing import Any

from fsspec.asyn import sync

from hfx.common.errors import OutageError
from hfx.stores.base import UploadReceipt
from hfx.stores.remote import Details, FsspecStore
from hfx.stores.requests import backoff

_LONGEST_COPY = 3600


class AzureStore(FsspecStore):
    """Waits for copies, which Azure may finish long after it has accepted them."""

    def copy(self, name: str, receipt: UploadReceipt, new_name: str) -> UploadReceipt:
        super().copy(name, receipt, new_name)
        deadline, polls = time.monotonic() + _LONGEST_COPY, 0
        with self._explained(new_name):
            while (copy := self._ask(new_name, "get_blob_properties").copy).status == "pending":
                if time.monotonic() > deadline:
                    break
                time.sleep(backoff(min(polls, 4)))
                polls += 1
        if copy.status not in (None, "success"):
            raise OutageError(
                f"Azure did not finish copying {self.locate(name)} to {new_name}: it is "
                f"{copy.status}. Run again."
            )
        return {}

    def _find(self) -> Mapping[str, Details]:
        found = self._fs.find(self._path(), detail=True)
        return found if isinstance(found, dict) else {}  # For a file, adlfs gives a list.

    def _delete(self, name: str) -> None:
        self._ask(name, "delete_blob")  # Older releases of adlfs have no rm_file.

    def _ask(self, name: str, method: str) -> Any:
        fs = self._fs
        container, blob, _ = fs.split_path(self._path(name))

        async def request() -> Any:
            async with fs.service_client.get_blob_client(container, blob) as client:
                return await getattr(client, method)()

        return sync(fs.loop, request)

    def _make_parent(self, name: str) -> None:
        """Blobs need no folders, and a mistyped container must not be created."""

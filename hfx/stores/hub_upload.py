"""Send a file to a repository or a bucket on the Hub."""

from collections.abc import Callable
from concurrent.futures import Future, wait
from pathlib import Path
from threading import Event, Thread

from huggingface_hub.constants import HF_HOME

from hfx.common.errors import StoppedError
from hfx.common.text import fingerprint
from hfx.stores import compat
from hfx.stores.base import Upload, UploadReceipt
from hfx.stores.local import LocalStore


def scratch_for(endpoint: str, place: str) -> LocalStore:
    return LocalStore(Path(HF_HOME, "hfx", fingerprint(endpoint, place)))


class HubUpload(Upload):
    """Has a name on disk, because the Hub's fast uploads take only paths."""

    def __init__(self, scratch: Path, where: str, send: Callable[[Path], UploadReceipt]) -> None:
        super().__init__(scratch)
        self._where, self._send = where, send

    def finish(self, stop: Event) -> UploadReceipt:
        """The client cannot be stopped, but no card names the file, so it can be left behind."""
        result: Future[UploadReceipt] = Future()

        def upload() -> None:
            try:
                result.set_result(self._upload())
            except BaseException as error:
                result.set_exception(error)

        try:
            self._file.close()
            Thread(target=upload, daemon=True).start()
            while not wait([result], timeout=0.1).done:
                if stop.is_set():
                    raise StoppedError
            return result.result()
        finally:
            self.discard()

    def _upload(self) -> UploadReceipt:
        if not self._path.exists():  # Removed as a leftover of an export that can no longer commit.
            raise StoppedError(f"Another writer has ended this export to {self._where}. Run again.")
        with compat.without_progress_bars():
            return self._send(self._path)

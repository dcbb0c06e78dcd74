"""The private names of `huggingface_hub`."""

from typing import Any

from huggingface_hub import CommitOperationAdd
from huggingface_hub.lfs import UploadInfo


def upload_state(operation: Any) -> tuple[bool, bool]:
    """Whether a preuploaded file went to large-file storage, and whether git ignores it."""
    return operation._upload_mode == "lfs", bool(operation._should_ignore)


def add_uploaded(name: str, sha256: str, size: int) -> Any:
    """An operation that adds content which the Hub already holds."""
    operation = CommitOperationAdd(name, b"")
    operation.upload_info = UploadInfo(size=size, sample=b"", sha256=bytes.fromhex(sha256))
    operation._upload_mode = "lfs"
    operation._is_uploaded = True
    return operation

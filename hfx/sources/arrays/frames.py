"""Camera frames that a file of one episode keeps as JPEG or PNG bytes."""

from functools import cache

import numpy as np

from hfx.sources.arrays.tree import Array, Leaf, Tree, TreeView, objects

# ALOHA's array of the frames' sizes, by camera and step.
_SIZES = "compress_len"
_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG\r\n")


def with_frames(tree: Tree, has_ragged_frames: bool) -> Tree:
    sizes = tree.leaf(_SIZES) if _SIZES in tree.children("") else None
    steps = sizes.shape[1] if sizes and len(sizes.shape) == 2 else None
    return _WithFrames(tree, steps, has_ragged_frames) if steps or has_ragged_frames else tree


class _WithFrames(TreeView):
    """Shows such arrays as frames: ALOHA's are padded with zeros, and RoboMIND's are ragged."""

    def __init__(self, tree: Tree, padded_steps: int | None, has_ragged_frames: bool) -> None:
        super().__init__(tree)
        self._padded_steps, self._has_ragged_frames = padded_steps, has_ragged_frames
        self._frame_size = cache(self._first_frame_size)

    def leaf(self, path: str) -> Leaf | None:
        if not (leaf := self._tree.leaf(path)):
            return None
        if size := self._frame_size(path):
            return Leaf(leaf.shape[:1], "jpeg", usual_size=size)
        return leaf._replace(is_aside=path == _SIZES and bool(self._padded_steps))

    def read(self, path: str, rows: slice | None = None) -> Array:
        array = self._tree.read(path, rows)
        if not self._frame_size(path):
            return array
        if array.ndim == 1:
            return objects([frame.tobytes() for frame in array])
        stated = self._tree.read(_SIZES)[:, rows or slice(None)].T
        return objects(list(map(_unpadded, array, stated)))

    def _first_frame_size(self, path: str) -> int:
        """Zero for an array that holds no frames."""
        leaf = self._tree.leaf(path)
        if not (leaf and leaf.dtype == "uint8" and len(leaf.shape) + leaf.ragged == 2):
            return 0
        is_expected = (
            self._has_ragged_frames if leaf.ragged else leaf.shape[0] == self._padded_steps
        )
        first = self._tree.read(path, slice(0, 1))[0] if is_expected and leaf.shape[0] else None
        return len(first) if first is not None and first.tobytes().startswith(_SIGNATURES) else 0


def _unpadded(frame: Array, sizes: Array) -> bytes:
    """The file does not say which size is this camera's. It is the least that cuts only zeros."""
    padded = frame.tobytes()
    used = len(padded.rstrip(b"\0"))
    return padded[: int(min(sizes[np.asarray(sizes >= used)], default=used))]

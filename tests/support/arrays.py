"""Write arrays, and compare episodes."""

import shutil

import h5py
import numpy as np
import zarr

IS_ZARR3 = int(zarr.__version__[0]) >= 3


def assert_equal(ours, theirs):
    """The same nesting, dtypes, shapes and bits."""
    if isinstance(theirs, dict):
        assert ours.keys() == theirs.keys()
        for name in theirs:
            assert_equal(ours[name], theirs[name])
    elif isinstance(theirs, tuple):
        assert isinstance(ours, tuple)
        for one, other in zip(ours, theirs, strict=True):
            assert_equal(one, other)
    elif isinstance(theirs, np.ndarray | np.generic) and theirs.dtype.kind not in "OUST":
        assert (ours.dtype, ours.shape, ours.tobytes()) == (
            theirs.dtype,
            theirs.shape,
            theirs.tobytes(),
        )
    else:
        assert np.asarray(ours).tolist() == np.asarray(theirs).tolist()


def zipped(folder):
    return shutil.make_archive(str(folder), "zip", folder.parent, folder.name)


def write_hdf5(path, arrays):
    with h5py.File(path, "w") as file:
        for name, array in arrays.items():
            file[name] = array
    return path

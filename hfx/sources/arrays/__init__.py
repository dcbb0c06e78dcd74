"""HDF5, Zarr, safetensors, npz and Minari.

One small adapter shows each container as a `Tree`. `layouts` finds the episodes in a tree,
`columns` and `rows` choose their features, and `part` reads them.
"""

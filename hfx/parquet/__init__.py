"""Parquet files, built from row groups that were encoded apart.

pyarrow encodes each row group as a small file of its own, in memory. Joining those means only
moving the offsets in their metadata. So one shard can use many cores, and the exact size of a
row group is known before it is given to a shard.
"""

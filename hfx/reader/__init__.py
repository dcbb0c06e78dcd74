"""Rows of Parquet on demand, as a `datasets` table."""

"""Parquet files of any writer, hfx among them."""

"""Directories written by `save_to_disk`."""

"""Datasets and streams that live in the calling program."""

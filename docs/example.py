"""Save with `save_to_disk`, migrate in place, and load with stock `load_dataset`."""

import tempfile

from datasets import Dataset, load_dataset

import hfx

with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
    data = Dataset.from_dict({"id": range(1000), "text": [f"row {n}" for n in range(1000)]})
    halves = data.train_test_split(test_size=0.2, seed=0)
    halves.save_to_disk(f"{folder}/reviews")

    print(hfx.migrate(f"{folder}/reviews"))

    loaded = load_dataset(f"{folder}/reviews", cache_dir=f"{folder}/cache")
    print(loaded)
    assert loaded["test"].to_list() == halves["test"].to_list()

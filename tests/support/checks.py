"""Data to save, and ways to compare what comes back. None of it uses hfx's own comparisons."""

import io
import json
import random
import struct
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import yaml
from datasets import Dataset, DatasetDict, IterableDataset, load_dataset
from PIL import Image

FIXTURES = Path(__file__).parent.parent / "fixtures"
PUSHED_CARD = b"""---
configs:
- config_name: default
  data_files:
  - split: train
    path: data/train-*
---
"""
_GENERATORS = []


def numbered(start, stop, width=0):
    """Rows with an `id`, and text that hardly compresses."""
    texts = [random.Random(n).randbytes(width // 2).hex() for n in range(start, stop)]
    table = pa.table(
        {"id": pa.array(range(start, stop), pa.int64()), "text": pa.array(texts, "string")}
    )
    return Dataset(table, fingerprint="the-same-for-all")


def splits(**ranges):
    return DatasetDict({name: numbered(*span) for name, span in ranges.items()})


def stream(rows, features=None):
    """An IterableDataset of what `rows()` yields. The hiding keeps `datasets` from pickling it."""
    _GENERATORS.append(rows)
    return IterableDataset.from_generator(_generate, features, {"index": len(_GENERATORS) - 1})


def _generate(index):
    yield from _GENERATORS[index]()


def parquet_bytes(dataset):
    dataset.to_parquet(buffer := io.BytesIO())
    return buffer.getvalue()


def ids(path, *config, **arguments):
    loaded = load_dataset(str(path), *config, **arguments)
    return {name: [row["id"] for row in split] for name, split in loaded.items()}


def span(start, stop):
    return list(range(start, stop))


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def shards(folder):
    return sorted(Path(folder).rglob("*.parquet"))


def card(folder):
    return yaml.safe_load((Path(folder) / "README.md").read_text("utf-8").split("\n---")[0])


def manifest(folder):
    return json.loads((Path(folder) / card(folder)["hfx"]["manifest"]).read_bytes())


def assert_no_leftovers(place, others=()):
    """Nothing is there but the card, one manifest, what that names, and `others`."""
    (path,) = [name for name in place.names() if name.startswith(".hfx/") and name.count("/") == 1]
    listed = json.loads(place.read(path))["splits"]
    files = {file["path"] for split in listed for file in split["shards"] + split["attachments"]}
    assert place.names() == {"README.md", path, *files, *others}


def png(seed, size=8):
    buffer = io.BytesIO()
    Image.frombytes("RGB", (size, size), random.Random(seed).randbytes(3 * size * size)).save(
        buffer, "PNG"
    )
    return buffer.getvalue()


def values(data):
    """Columns as Python values that are equal only if their bits are."""
    table = data if isinstance(data, pa.Table) else data.with_format("arrow")[:]
    return {
        name: [value for chunk in table[name].chunks for value in _values(chunk)]
        for name in table.column_names
    }


def streamed_values(stream):
    return values(pa.concat_tables(stream.with_format("arrow").iter(1000)))


def assert_same(path, dataset, split="train"):
    """Promise 1, for a plain and for a streaming load."""
    plain = load_dataset(str(path), split=split)
    stream = load_dataset(str(path), split=split, streaming=True)
    assert plain.features == stream.features == dataset.features
    assert plain.column_names == dataset.column_names
    assert values(plain) == streamed_values(stream) == values(dataset)


def hfx_command(*arguments, **options):
    command = [sys.executable, "-m", "hfx", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **options)


def _values(array):
    if isinstance(array, pa.ExtensionArray):
        array = array.storage
    valid = array.is_valid().to_pylist()
    if pa.types.is_struct(array.type):
        children = {each.name: _values(array.field(n)) for n, each in enumerate(array.type)}
        found = [
            {name: child[row] for name, child in children.items()} for row in range(len(array))
        ]
    elif pa.types.is_nested(array.type):
        found = [ok and _values(item.values) for ok, item in zip(valid, array, strict=True)]
    elif pa.types.is_floating(array.type):
        found = [struct.pack("d", value) for value in array.to_numpy(zero_copy_only=False)]
    elif pa.types.is_temporal(array.type):
        found = array.view(pa.int64() if array.type.bit_width == 64 else pa.int32()).to_pylist()
    else:
        found = array.to_pylist()
    return [value if ok else None for ok, value in zip(valid, found, strict=True)]


def jsonl(records, ensure_ascii=False):
    return "".join(
        json.dumps(each, ensure_ascii=bool(ensure_ascii)) + "\n" for each in records
    ).encode()

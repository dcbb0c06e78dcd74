"""The seeded benchmark workloads.

`megabytes` is the uncompressed size of each workload. All but `code` are synthetic.

    text    save_to_disk directory: web-like documents (text, url, timestamp)
    skewed  the same documents, sorted by length
    short   save_to_disk directory: a classification table of about 80 bytes a row
    code    save_to_disk directory: the Python files of the installed packages, repeated if need be
    tokens  save_to_disk directory: input_ids, attention_mask, labels
    images  a folder of JPEG-sized blobs, to be referred to by path
    c4      json.gz files in C4's naming and schema
    oscar   jsonl.zst files in OSCAR's naming and schema, one folder a language
"""

import gzip
import json
import sysconfig
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset

FILES = 8
VOCABULARY = 50_000


def zipf(rng: np.random.Generator, count: int) -> np.ndarray:
    """Word ranks with the frequencies of natural language."""
    return (VOCABULARY ** rng.random(count)).astype(np.int32) - 1


def offsets(lengths: np.ndarray) -> pa.Array:
    return pa.array(np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32))


def documents(megabytes: float, seed: int = 0) -> Iterator[pa.Table]:
    rng = np.random.default_rng(seed)
    letters = list("eeettaaooiinnsshrdlcumwfgypbvké")
    sizes = 1 + np.log2(np.arange(VOCABULARY) + 2) // 2
    words = pa.array(["".join(rng.choice(letters, int(n))) for n in sizes])
    written = 0
    while written < megabytes * 1e6:
        lengths = rng.lognormal(5.4, 1.0, 1000).astype(int) + 5
        tokens = words.take(zipf(rng, int(lengths.sum())))
        stamps = rng.integers(1_555_000_000, 1_556_000_000, 1000).astype("M8[s]")
        table = pa.table(
            {
                "text": pc.binary_join(pa.ListArray.from_arrays(offsets(lengths), tokens), " "),
                "timestamp": [f"{stamp}Z" for stamp in stamps],
                "url": [
                    f"https://site{n % 9973}.example/{n:x}" for n in rng.integers(0, 2**48, 1000)
                ],
            }
        )
        written += table.nbytes
        yield table


def save(table: pa.Table, path: Path) -> None:
    Dataset(table, fingerprint=path.name).save_to_disk(path)


def text(path: Path, megabytes: float) -> None:
    save(pa.concat_tables(documents(megabytes)), path)


def skewed(path: Path, megabytes: float) -> None:
    table = pa.concat_tables(documents(megabytes))
    order = np.argsort(pc.binary_length(table["text"]).to_numpy(), kind="stable")
    Dataset(table, fingerprint=path.name).select(order).save_to_disk(path)


def short(path: Path, megabytes: float) -> None:
    rng, tables, rows = np.random.default_rng(3), [], 0
    for table in documents(megabytes * 0.7):
        phrases = pc.list_flatten(pc.split_pattern(table["text"], " e"))
        count = len(phrases)
        columns = {"text": phrases, "label": rng.integers(0, 5, count), "score": rng.random(count)}
        tables.append(pa.table({"id": np.arange(rows, rows := rows + count), **columns}))
    save(pa.concat_tables(tables), path)


def code(path: Path, megabytes: float) -> None:
    """Real text. A file's repeats lie too far apart for a codec to see."""
    root, rows, size = Path(sysconfig.get_path("purelib")), [], 0
    for file in sorted(root.rglob("*.py")):
        rows.append({"text": file.read_text(errors="replace"), "path": str(file.relative_to(root))})
        if (size := size + file.stat().st_size) >= megabytes * 1e6:
            break
    table = pa.Table.from_pylist(rows)
    count = max(1, round(len(table) * megabytes * 1e6 / size))
    save(pa.concat_tables([table] * -(-count // len(table)))[:count], path)


def tokens(path: Path, megabytes: float) -> None:
    rng = np.random.default_rng(1)
    tables: list[pa.Table] = []
    while sum(table.nbytes for table in tables) < megabytes * 1e6:
        lengths = np.minimum(rng.lognormal(6.2, 0.8, 1000).astype(int) + 8, 2048)
        ids = zipf(rng, int(lengths.sum()))
        columns = {
            "input_ids": ids,
            "attention_mask": np.ones(len(ids), np.int8),
            "labels": ids.astype(np.int64),
        }
        tables.append(
            pa.table({k: pa.ListArray.from_arrays(offsets(lengths), v) for k, v in columns.items()})
        )
    save(pa.concat_tables(tables), path)


def images(path: Path, megabytes: float) -> None:
    rng = np.random.default_rng(2)
    path.mkdir(parents=True)
    for index in range(int(megabytes * 10)):
        (path / f"{index:07d}.jpg").write_bytes(rng.bytes(int(rng.lognormal(11.4, 0.5))))


def lines(records: Iterator[dict[str, Any]]) -> bytes:
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records).encode()


def c4(path: Path, megabytes: float) -> None:
    path.mkdir(parents=True)
    for index in range(FILES):
        with gzip.open(path / f"c4-train.{index:05d}-of-{FILES:05d}.json.gz", "wb", 6) as file:
            for table in documents(megabytes / FILES, seed=index):
                file.write(lines(table.to_pylist()))


def oscar_record(row: dict[str, str], language: str) -> dict[str, Any]:
    size = len(row["text"])
    identification = {"label": language, "prob": round(0.8 + size % 1999 / 1e4, 4)}
    return {
        "content": row["text"],
        "warc_headers": {
            "warc-target-uri": row["url"],
            "warc-date": row["timestamp"],
            "content-length": str(size),
        },
        "metadata": {
            "identification": identification,
            "harmful_pp": size * 1.37 if size % 5 else None,
            "quality_warnings": ["short_sentences", "header"] if size % 3 == 0 else None,
            "categories": ["blog"] if size % 4999 == 0 else None,
            "sentence_identifications": [
                None if n % 7 == 3 else identification for n in range(1 + size // 400)
            ],
        },
    }


def oscar(path: Path, megabytes: float) -> None:
    for index in range(FILES):
        language = ("de", "fr")[index % 2]
        folder = path / f"{language}_meta"
        folder.mkdir(parents=True, exist_ok=True)
        name = folder / f"{language}_meta_part_{index // 2 + 1}.jsonl.zst"
        with pa.CompressedOutputStream(str(name), "zstd") as file:
            for table in documents(megabytes / FILES, seed=index):
                file.write(lines(oscar_record(row, language) for row in table.to_pylist()))


WORKLOADS: dict[str, Callable[[Path, float], None]] = {
    make.__name__: make for make in (text, skewed, short, code, tokens, images, c4, oscar)
}


def ensure(data: Path, name: str, megabytes: float, as_name: str | None = None) -> None:
    if not (path := data / (as_name or name)).exists():
        WORKLOADS[name](path, megabytes)

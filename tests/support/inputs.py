"""Write some files, convert them, and see what stock loads."""

import io
import json
import os
import re
import tarfile
import zipfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from click.testing import CliRunner
from datasets import load_dataset

import hfx
from hfx.cli import main
from hfx.common.text import fingerprint
from tests.support.places import Local


def written(folder, files):
    Local(folder).write(files)
    return folder


def archive(files):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as tar:
        for name, data in files.items():
            (member := tarfile.TarInfo(name)).size = len(data)
            tar.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


def zipped(files, compression=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", compression) as file:
        for name, data in files.items():
            file.writestr(name, data)
    return buffer.getvalue()


def ipc_file(table):
    with pa.ipc.new_file(sink := io.BytesIO(), table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()


def parquet_file(table):
    pq.write_table(table, sink := io.BytesIO())
    return sink.getvalue()


def loaded(path, *config, split="train"):
    """As an Arrow table, so that no media is decoded."""
    return load_dataset(str(path), *config, split=split).with_format("arrow")[:]


def converted(folder, files, **options):
    hfx.convert(written(folder / "in", files), folder / "out", verify=True, **options)
    return loaded(folder / "out")


def skipped_lines(export):
    """The bad lines, from where the summary says that they are kept."""
    (path,) = re.findall(r"kept in (\S+\.jsonl)", str(export))
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def rejects(out):
    """The bad lines of the one call that skipped some on its way to `out`."""
    folder = Path(os.environ["HF_HOME"], "hfx", "rejects", fingerprint(out.resolve().as_posix()))
    (file,) = folder.iterdir()
    return [json.loads(line) for line in file.read_bytes().splitlines()]


def inspected(path):
    result = CliRunner().invoke(main, ["inspect", str(path), "--json"], catch_exceptions=False)
    return json.loads(result.stdout)

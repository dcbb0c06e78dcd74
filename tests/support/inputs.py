"""Write some files, convert them, and see what stock loads."""

import json

from click.testing import CliRunner
from datasets import load_dataset

import hfx
from hfx.cli import main
from tests.support.places import Local


def written(folder, files):
    Local(folder).write(files)
    return folder


def loaded(path, *config, split="train"):
    """As an Arrow table, so that no media is decoded."""
    return load_dataset(str(path), *config, split=split).with_format("arrow")[:]


def converted(folder, files, **options):
    hfx.convert(written(folder / "in", files), folder / "out", verify=True, **options)
    return loaded(folder / "out")


def rejects(folder):
    (file,) = folder.rglob("rejects*.jsonl")
    return [json.loads(line) for line in file.read_bytes().splitlines()]


def inspected(path):
    result = CliRunner().invoke(main, ["inspect", str(path), "--json"], catch_exceptions=False)
    return json.loads(result.stdout)

"""Calls after which a later call or reader would get other rows than their user expects."""

import gzip

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import Dataset, load_dataset

import hfx
from tests.support.checks import jsonl
from tests.support.inputs import written


def column(path):
    return list(load_dataset(str(path), split="train")["x"])


def lines(*values):
    return jsonl([{"x": each} for each in values])


def test_saving_over_a_converted_split_warns_that_its_files_are_forgotten(tmp_path, out):
    hfx.convert(written(tmp_path / "in", {"0.jsonl": lines(1)}), out)
    with pytest.warns(UserWarning, match=r"no longer counts as converted from 0\.jsonl"):
        hfx.save(hfx.load_from_disk(out), out)
    assert not hfx.save([{"x": 2}], out).warnings


@pytest.mark.parametrize(
    "rotated", [{"0.jsonl.gz": gzip.compress(lines(1))}, {"old.jsonl": lines(1)}], ids=["gz", "mv"]
)
def test_appending_a_rotated_file_warns(tmp_path, out, rotated):
    hfx.convert(source := written(tmp_path / "in", {"0.jsonl": lines(1)}), out)
    (source / "0.jsonl").unlink()
    with pytest.warns(UserWarning, match=r"may hold rows twice, from .* and 0\.jsonl"):
        hfx.convert(written(source, rotated), out, append=True)
    assert not hfx.convert(written(source, {"1.jsonl": lines(2)}), out, append=True).warnings


def test_a_file_beside_its_archive_warns(tmp_path, out):
    source = written(tmp_path / "in", {"0.jsonl": lines(1), "0.jsonl.gz": gzip.compress(lines(1))})
    with pytest.warns(UserWarning, match="may hold rows twice"):
        hfx.convert(source, out)


def test_the_path_of_a_split_as_a_destination_warns(out):
    hfx.save({"test": [{"x": 1}]}, out)
    with pytest.warns(UserWarning, match="an export of its own.*split='test'"):
        hfx.save([{"x": 2}], out / "test")
    assert not hfx.save([{"x": 2}], out / "other").warnings


def test_a_dataset_that_has_lost_its_name_is_told_that_the_old_split_stays(out):
    hfx.save(Dataset.from_dict({"x": [1]}, split="test"), out)
    assert "The split 'test' stays" in str(hfx.save(Dataset.from_dict({"x": [1, 2]}), out))


def spark_folder(root, *names):
    for name in ("part-0.parquet", *names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table({"x": [1]}), root / name)
    return root


def test_what_a_failed_spark_job_left_is_skipped(tmp_path, out):
    source = spark_folder(tmp_path / "in", "_temporary/0/part-0.parquet")
    assert "Skipped 1 file: _temporary/0" in str(hfx.convert(source, out))
    assert column(out) == hfx.load_from_disk(source, split="train")[:]["x"] == [1]


def test_a_delta_table_warns(tmp_path, out):
    source = spark_folder(tmp_path / "in", "_delta_log/10.checkpoint.parquet")
    with pytest.warns(UserWarning, match="Delta table"):
        hfx.convert(source, out)
    with pytest.warns(UserWarning, match="Delta table"):
        assert hfx.load_from_disk(source, split="train")[:]["x"] == column(out) == [1]

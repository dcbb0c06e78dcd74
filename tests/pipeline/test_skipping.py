"""A run that skips bad lines takes up where one that met them has failed."""

import pytest

import hfx
from tests.support.checks import assert_no_leftovers, jsonl, span
from tests.support.crashes import killed_after, stores_a_shard


def write_files(folder, bad):
    files = [folder / f"part_{number}.jsonl" for number in range(6)]
    for number, file in enumerate(files):  # Only the first and the last are sampled.
        file.write_bytes(jsonl([{"id": number}]) + b"{broken\n" * (number == bad))
    return files


def test_skipping_after_a_failure_reuses_the_finished_shards(local, tmp_path):
    files = write_files(tmp_path, bad=4)
    with pytest.raises(hfx.HfxError, match=r"part_4\.jsonl, line 2"):
        hfx.convert(files, local.url, one_to_one=True, num_proc=1)
    with pytest.warns(UserWarning, match="Skipped 1 bad line"):
        export = hfx.convert(files, local.url, one_to_one=True, on_error="skip")
    assert any(note.startswith("Resumed") for note in export.notes)
    assert local.rows() == {"train": span(0, 6)}
    assert_no_leftovers(local)


def test_lines_that_an_earlier_run_skipped_are_an_error_without_the_option(local, tmp_path):
    files = write_files(tmp_path, bad=1)
    with killed_after(5, local, stores_a_shard):
        hfx.convert(files, local.url, one_to_one=True, num_proc=1, on_error="skip")
    with pytest.raises(hfx.HfxError, match=r"part_1\.jsonl, line 2"):
        hfx.convert(files, local.url, one_to_one=True)


def test_a_failure_on_s3_keeps_its_shards_where_no_glob_finds_them(s3, tmp_path):
    hfx.save([{"id": -1}], s3.url)
    committed, files = s3.shards(), write_files(tmp_path, bad=4)
    with pytest.raises(hfx.HfxError, match=r"part_4\.jsonl, line 2"):
        hfx.convert(files, s3.url, one_to_one=True, num_proc=1, append=True)
    assert s3.shards() == committed
    with pytest.warns(UserWarning, match="Skipped 1 bad line"):
        export = hfx.convert(files, s3.url, one_to_one=True, on_error="skip", append=True)
    assert any(note.startswith("Resumed") for note in export.notes)
    assert s3.rows() == {"train": span(-1, 6)}
    assert_no_leftovers(s3)

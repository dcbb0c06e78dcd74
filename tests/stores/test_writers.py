"""Several writers of one destination, on every kind of store."""

import json
import logging
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path
from unittest import mock

import pytest
from datasets import Dataset
from huggingface_hub import HfApi

import hfx
from hfx.stores.s3 import S3Store
from tests.support import servers, writers
from tests.support.checks import assert_no_leftovers, jsonl, numbered, span, splits, stream
from tests.support.crashes import killed_after, stores_a_shard

NEW = {"train": span(10, 16)}


def _race(first_rows, first, second):
    """The first is held in the middle of its rows while the second runs."""
    held, go, outcome = threading.Event(), threading.Event(), []

    def rows():
        yield from first_rows.to_list()[:2000]
        held.set()
        go.wait()
        yield from first_rows.to_list()[2000:]

    def run():
        try:
            outcome.append(first(stream(rows)))
        except hfx.HfxError as error:
            outcome.append(error)

    thread = threading.Thread(target=run)
    thread.start()
    try:
        assert held.wait(60)
        second()
    finally:
        go.set()
        thread.join()
    return outcome[0]


def test_two_writers_of_one_split_never_mix(remote):
    lost = _race(
        numbered(0, 2500, 300),
        lambda rows: hfx.save(rows, remote.url, max_shard_size="60kB"),
        lambda: hfx.save(numbered(10, 16), remote.url),
    )
    assert "Another writer" in str(lost)
    assert remote.rows() == NEW
    assert_no_leftovers(remote)


def test_two_writers_of_different_splits_both_land(place):
    _race(
        numbered(0, 2500, 300),
        lambda rows: hfx.save(rows, place.url, split="test", max_shard_size="60kB"),
        lambda: hfx.save(numbered(10, 16), place.url, split="train"),
    )
    assert place.rows() == {**NEW, "test": span(0, 2500)}
    assert_no_leftovers(place)


def test_a_second_local_writer_of_a_split_waits_and_says_so(local, caplog):
    second = threading.Thread(target=hfx.save, args=(numbered(10, 16), local.url))

    def start():
        second.start()
        servers.until(lambda: "Waiting for another hfx call" in caplog.text)

    first = _race(numbered(0, 2500), lambda rows: hfx.save(rows, local.url), start)
    second.join()
    assert (first.rows, local.rows()) == (2500, NEW)
    assert [record.levelno for record in caplog.records if "Waiting" in record.msg] == [
        logging.WARNING
    ]
    assert_no_leftovers(local)


def test_an_append_lands_after_one_that_began_later_and_widened_the_features(place):
    def wider():
        with pytest.warns(UserWarning, match="widen"):
            hfx.save(numbered(1, 2).add_column("score", [0.5]), place.url, append=True)

    hfx.save(numbered(0, 1), place.url)
    with pytest.warns(UserWarning, match="lack 'score'"):
        _race(numbered(2, 2500), lambda rows: hfx.save(rows, place.url, append=True), wider)
    assert place.load(split="train")[:3] == {
        "id": [0, 1, 2],
        "text": [""] * 3,
        "score": [None, 0.5, None],
    }
    assert_no_leftovers(place)


def test_two_users_of_one_machine_both_append(s3, tmp_path, monkeypatch):
    def as_another_user():
        with monkeypatch.context() as theirs:
            theirs.setattr("hfx.stores.base.HF_HOME", tmp_path / "their-home")
            hfx.save(numbered(1, 2), s3.url, append=True)

    hfx.save(numbered(0, 1), s3.url)
    _race(numbered(2, 2500), lambda rows: hfx.save(rows, s3.url, append=True), as_another_user)
    assert s3.rows() == {"train": span(0, 2500)}


def test_an_append_whose_reply_is_lost_during_a_compaction_lands_once(remote, tmp_path):
    """The store takes the card, and another machine compacts before the request is repeated."""
    hfx.save(numbered(0, 1), remote.url)
    is_s3, compactions = remote.url.startswith("s3"), []
    target = (S3Store, "_call") if is_s3 else (HfApi, "create_commit")
    call = getattr(*target)

    def losing_a_reply(self, *arguments, **named):
        result = call(self, *arguments, **named)
        if compactions or (is_s3 and arguments != ("put_object", "README.md")):
            return result
        compactions.append(True)
        with mock.patch("hfx.stores.base.HF_HOME", tmp_path / "their-home"):
            hfx.compact(remote.url)
        if is_s3:
            return call(self, *arguments, **named)  # As botocore repeats it.
        raise TimeoutError

    with mock.patch.object(*target, losing_a_reply):
        hfx.save(numbered(1, 2), remote.url, append=True)
    assert (remote.rows(), len(remote.shards())) == ({"train": [0, 1]}, 1)
    assert_no_leftovers(remote)


def test_an_append_that_no_longer_fits_is_refused(remote):
    hfx.save(numbered(0, 1), remote.url)
    lost = _race(
        numbered(1, 2500),
        lambda rows: hfx.save(rows, remote.url, append=True),
        lambda: hfx.save(Dataset.from_dict({"id": ["a"]}), remote.url),
    )
    assert "'id' is int64, not string" in str(lost)
    assert remote.rows() == {"train": ["a"]}
    assert_no_leftovers(remote)


def _machines(place):
    """moto does not check a condition and write in one step, so there they must share a lock."""
    return 1 if place.url.startswith("s3") and not servers.MINIO else 2


def _run(job, place):
    command = [sys.executable, "-m", "tests.support.writers", job, place.url, str(_machines(place))]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert done.returncode == 0, done.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.slow
def test_eight_writers_of_ten_appends_lose_and_repeat_no_row_though_one_is_killed(place):
    _run("appends", place)
    found, each = place.rows()["train"], writers.APPENDS * writers.ROWS
    for writer in range(writers.WRITERS):
        assert [n for n in found if n // each == writer] == span(writer * each, (writer + 1) * each)
    assert len(found) == writers.WRITERS * each
    hfx.save(numbered(0, 1), place.url, append=True)  # It finds nobody running, and cleans up.
    assert len(place.shards()) == writers.WRITERS * writers.APPENDS + 1


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.slow
def test_all_ranks_of_a_job_save_the_same_and_leave_one_copy(place):
    _run("ranks", place)
    assert place.rows() == {"train": span(0, 900)}
    assert_no_leftovers(place)


def test_ranks_that_convert_the_same_new_file_append_it_once(place, tmp_path):
    (tmp_path / "a.jsonl").write_bytes(jsonl({"id": n} for n in range(5)))
    arguments = {"target": hfx.convert, "args": (tmp_path / "a.jsonl", place.url)}
    threads = [threading.Thread(**arguments, kwargs={"append": True}) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert place.rows() == {"train": span(0, 5)}
    assert_no_leftovers(place)


@pytest.mark.parametrize("kind", ["local", "s3"])
def test_an_append_killed_after_its_commit_is_not_repeated_after_another(request, kind):
    place = request.getfixturevalue(kind)
    hfx.save(numbered(0, 2), place.url)
    with killed_after(0, place, lambda step: step.startswith(("os.remove", "Delete"))):
        hfx.save(numbered(2, 4), place.url, append=True)
    hfx.save(numbered(4, 6), place.url, append=True)
    assert "none were added" in str(hfx.save(numbered(2, 4), place.url, append=True))
    assert place.rows() == {"train": span(0, 6)}
    assert_no_leftovers(place)
    assert hfx.save(numbered(2, 4), place.url, append=True).rows == 8


def test_a_silent_append_of_another_machine_is_spared_for_a_week(local, monkeypatch):
    hfx.save(splits(train=(0, 2)), local.url)
    with monkeypatch.context() as elsewhere, killed_after(1, local, stores_a_shard):
        elsewhere.setattr(socket, "gethostname", lambda: "another")
        hfx.save(numbered(0, 9), local.url, append=True, num_shards=3, num_proc=1)
    theirs = {name for name in local.names() if ".work" in name or ".intent" in name}
    hfx.save(numbered(2, 4), local.url, append=True)
    assert len(theirs) > 1
    assert theirs < local.names()

    (intent,) = local.root.glob(".hfx/*.intent")
    intent.write_text(
        json.dumps(json.loads(intent.read_text()) | {"began": time.time() - 8 * 86400})
    )
    hfx.save(numbered(4, 6), local.url, append=True)
    assert local.rows() == {"train": span(0, 6)}
    assert_no_leftovers(local)


def test_writers_that_commit_at_once_keep_each_others_configs(place):
    place.write({"README.md": b""})
    names = [f"c{n}" for n in range(3)]
    threads = [
        threading.Thread(
            target=hfx.save, args=(numbered(n, n + 2), place.url), kwargs={"config_name": name}
        )
        for n, name in enumerate(names)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [place.rows(name)["train"] for name in names] == [[n, n + 1] for n in range(3)]
    assert_no_leftovers(place)

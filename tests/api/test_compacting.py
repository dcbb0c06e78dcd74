"""Compacting disturbs nobody, and the version of an export tells only of its rows."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from datasets import Value

import hfx
from hfx.format.commit import Transaction
from tests.support.checks import assert_no_leftovers, jsonl, numbered, span, splits
from tests.support.crashes import killed_after
from tests.support.inputs import inspected, written


def grown(place):
    hfx.save(numbered(0, 2), place.url)
    hfx.save(numbered(2, 4), place.url, append=True)


def test_a_compaction_does_not_wait_for_a_running_append(place):
    grown(place)
    has_begun, is_compacted = threading.Event(), threading.Event()

    def rows():
        has_begun.set()
        assert is_compacted.wait(60)
        yield from numbered(4, 6)

    with ThreadPoolExecutor() as threads:
        append = threads.submit(hfx.save, rows(), place.url, append=True)
        assert has_begun.wait(60)
        assert hfx.compact(place.url).shards == 1
        is_compacted.set()
        assert append.result().shards == 2
    assert place.rows() == {"train": span(0, 6)}
    assert_no_leftovers(place)


def test_rows_that_are_appended_during_a_compaction_stay(place):
    grown(place)
    commit, wider = Transaction.commit, numbered(4, 6).add_column("late", [1, 2])

    def after_an_append(self, *arguments):
        with mock.patch.object(Transaction, "commit", commit), pytest.warns(match="widen"):
            versions.append(hfx.save(wider, place.url, append=True).version)
        return commit(self, *arguments)

    versions = []
    with mock.patch.object(Transaction, "commit", after_an_append):
        export = hfx.compact(place.url)
    assert ([export.version], export.shards) == (versions, 2)
    assert hfx.load(place.url, split="train")[:]["late"] == [None] * 4 + [1, 2]
    assert hfx.verify(place.url).rows == 6
    assert hfx.compact(place.url).shards == 1
    assert_no_leftovers(place)


@pytest.mark.slow
@pytest.mark.parametrize("compactions", [1, 2])
@pytest.mark.parametrize("kind", ["local", "s3"])
def test_a_killed_append_is_known_again_after_a_compaction(request, kind, compactions):
    grown(place := request.getfixturevalue(kind))

    def drops_the_intent(operation):
        return operation.startswith(("os.remove", "Delete")) and operation.endswith(".intent")

    with killed_after(0, place, drops_the_intent):
        hfx.save(numbered(4, 6), place.url, append=True)
    for _ in range(compactions):
        hfx.compact(place.url)
    assert "already appended" in str(hfx.save(numbered(4, 6), place.url, append=True))
    assert place.rows() == {"train": span(0, 6)}
    assert_no_leftovers(place)
    assert hfx.save(numbered(4, 6), place.url, append=True).rows == 8


OPERATIONS_OF_AN_APPEND = """
import sys, hfx
hfx.save([{"id": 0}], sys.argv[1])
events = []
sys.addaudithook(lambda event, given: event.startswith(("os.", "open")) and events.append(given[0]))
hfx.save([{"id": 1}], sys.argv[1], append=True)
print(events[-1])
"""


def test_an_append_drops_its_evidence_in_its_very_last_file_operation(out):
    command = [sys.executable, "-c", OPERATIONS_OF_AN_APPEND, out]
    assert subprocess.check_output(command, text=True).strip().endswith(".intent")


def test_the_version_changes_with_rows_and_features(out):
    data = splits(train=(0, 4), test=(4, 6))
    assert hfx.save(data, out, dry_run=True).version is None
    versions = [
        hfx.save(data, out).version,
        hfx.save(numbered(6, 7), out, split="test", append=True).version,
        hfx.save(numbered(0, 4).sort("id", reverse=True), out, split="train").version,
        hfx.save(numbered(0, 1), out, config_name="other").version,
        hfx.save(numbered(0, 1).cast_column("id", Value("int8")), out, config_name="other").version,
    ]
    assert len(set(versions) - {None}) == 5
    assert hfx.verify(out).version == inspected(out)["version"] == versions[-1]
    assert hfx.compact(out, dry_run=True).version is None


def test_the_version_outlasts_compactions_and_reruns(out, tmp_path):
    hfx.convert(source := written(tmp_path / "in", {"a.jsonl": jsonl(numbered(0, 3))}), out)
    first = hfx.convert(written(source, {"b.jsonl": jsonl(numbered(3, 5))}), out, append=True)
    opened = hfx.load_from_disk(out)["train"]
    later = [
        hfx.convert(source, out, append=True),
        hfx.compact(out, compression="gzip", num_shards=3),
        hfx.convert(source, out),
        hfx.convert(source, out),
        hfx.save(numbered(0, 5), out, num_shards=2),
    ]
    assert {each.version for each in later} == {first.version}
    assert opened[4]["id"] == 4

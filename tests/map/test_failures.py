"""Errors, refusals and kills."""

import os
import subprocess
import sys
import threading
import traceback

import pytest
from datasets import Features, Value

import hfx
from tests.support.checks import contents, ids, numbered, span, stream
from tests.support.crashes import killed_after, stores_a_shard


def fails_on_row_42(row):
    return {"n": 1 // (row["id"] - 42)}


@pytest.mark.parametrize("options", [{}, {"num_proc": 2}])
def test_an_error_names_its_row_keeps_its_traceback_and_changes_nothing(out, options):
    hfx.save({"test": numbered(0, 60)}, out, num_shards=4)
    before = contents(out)
    with pytest.raises(hfx.HfxError, match=r"row 42 of split 'test'.*ZeroDivisionError") as caught:
        hfx.map(out, fails_on_row_42, out, **options)
    shown = "".join(traceback.format_exception(caught.value))
    assert 'return {"n": 1 // (row["id"] - 42)}' in shown
    assert contents(out) == before


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (lambda b: 1 / (b["id"][0] - 8) and {}, {"batched": True, "batch_size": 8}, "rows 8 to 15"),
        (lambda row: 3, {}, "must return a dict"),
        (lambda batch: {"n": "text"}, {"batched": True}, "'n' must be a list"),
        (lambda batch: {"n": [1]}, {"batched": True}, "n has 1.*remove_columns"),
        (None, {"filter": lambda batch: [True], "batched": True}, "20 truth values"),
        (lambda row: {"n": object()}, {}, "rows 0 to .* no feature keeps"),
        (lambda row: {"n": b"x" if row["id"] == 19 else 1}, {}, "column 'n'.*features="),
        (lambda row: {"id": 0.5}, {"features": Features(id=Value("int8"))}, "0.5 of 'id'"),
        (lambda row: {}, {"features": Features(id=Value("int8"))}, "'text' is not in the features"),
        (lambda row: {}, {"remove_columns": ["id", "text"]}, "no columns"),
        (lambda row: {}, {"remove_columns": "txet"}, "no column 'txet'"),
        (lambda row: {}, {"input_columns": "txet"}, "no column 'txet'"),
        (lambda row: {}, {"columns": ["txet"]}, "result has no column 'txet'"),
        ("out", {}, "must be callable"),
        (lambda row, lock=threading.Lock(): {}, {"num_proc": 2}, "cannot be sent"),  # noqa: B008
        (lambda row: os._exit(1), {"num_proc": 2}, "has died"),
    ],
)
def test_a_wrong_call_is_refused(out, function, options, message):
    with pytest.raises(hfx.HfxError, match=message):
        hfx.map(numbered(0, 20), function, out, **options)
    assert not contents(out)


def test_a_stream_is_refused(out):
    with pytest.raises(hfx.HfxError, match="not IterableDataset"):
        hfx.map(stream(numbered(0, 3).to_list), None, out)


@pytest.mark.parametrize(
    ("options", "lost"),
    [
        ({"filter": lambda row: row["id"] > 2}, "3 of the 20 rows"),
        ({"remove_columns": "text"}, "the column 'text'"),
    ],
)
@pytest.mark.parametrize("dry_run", [False, True])
def test_a_loss_in_place_is_refused_before_the_function_runs(out, options, lost, dry_run):
    hfx.save(numbered(0, 20), out)
    before = contents(out)
    with pytest.raises(hfx.HfxError, match=f"{lost}.*overwrite=True"):
        hfx.map(out, lambda row: 1 / 0, out, dry_run=dry_run, **options)
    assert contents(out) == before


def test_rows_that_a_batched_function_drops_in_place_need_overwrite(out):
    hfx.save(numbered(0, 20), out)
    with pytest.raises(hfx.HfxError, match="10 of the 20 rows"):
        hfx.map(out, lambda batch: {k: v[::2] for k, v in batch.items()}, out, batched=True)
    assert ids(out) == {"train": span(0, 20)}


def test_overwrite_does_not_cover_rows_that_were_appended_meanwhile(out):
    hfx.save(numbered(0, 20), out)
    opened = hfx.load_from_disk(out)
    hfx.save(numbered(20, 23), out, append=True)
    with pytest.raises(hfx.HfxError, match="Open it again"):
        hfx.map(opened, None, out, filter=lambda row: row["id"] != 1, overwrite=True)
    assert ids(out) == {"train": span(0, 23)}


def test_config_name_is_not_taken_for_the_config_to_read(out):
    hfx.save(numbered(0, 3), out)
    hfx.save(numbered(3, 9), out, config_name="en")
    with pytest.raises(hfx.HfxError, match="with name="):
        hfx.map(out, lambda row: {}, out, config_name="en")
    assert ids(out, "en") == {"train": span(3, 9)}


def resumed(export):
    return any("Resumed" in note for note in export.notes)


def scaled_by(factor):
    return lambda row: {"n": row["id"] * factor, "late": 0.5 if row["id"] == 399 else None}


@pytest.mark.slow
@pytest.mark.parametrize("is_same", [True, False])
def test_a_killed_call_goes_on_only_with_the_same_function(place, tmp_path, is_same, capsys):
    hfx.save(numbered(0, 400, 1000), tmp_path / "in")

    def call(factor):
        function = scaled_by(factor)
        shown = lambda row: print(end=".") or function(row)  # noqa: E731
        return hfx.map(tmp_path / "in", shown, place.url, max_shard_size="8kB")

    with killed_after(25, place, stores_a_shard):
        call(2)
    capsys.readouterr()
    call(factor := 2 if is_same else 3)
    calls = len(capsys.readouterr().out)
    assert 0 < calls < 300 if is_same else calls == 400
    result = place.load(split="train")
    assert list(result["n"]) == [n * factor for n in range(400)]
    assert list(result["late"]) == [None] * 399 + [0.5]


def test_a_function_that_remembers_rows_sees_all_of_them_again(local, tmp_path):
    hfx.save(numbered(0, 400, 1000), tmp_path / "in")

    def call():
        seen = set()
        is_new = lambda row: row["id"] % 300 not in seen and not seen.add(row["id"] % 300)  # noqa: E731
        return hfx.map(tmp_path / "in", None, local.url, filter=is_new, max_shard_size="8kB")

    with killed_after(20, local, stores_a_shard):
        call()
    assert not resumed(call())
    assert local.rows() == {"train": span(0, 300)}


def test_other_input_is_not_resumed(local, tmp_path):
    def call(start):
        hfx.save(numbered(start, start + 400, 1000), tmp_path / "in")
        return lambda: hfx.map(tmp_path / "in", scaled_by(1), local.url, max_shard_size="8kB")

    first = call(0)
    with killed_after(20, local, stores_a_shard):
        first()
    assert not resumed(call(1000)())
    assert local.rows() == {"train": span(1000, 1400)}


SCRIPT = """
import re, sys, rules
from hfx.sources.mapped.identity import identity_of
WORDS = {"a", "b", "c", ("d", 1)}
class Judge:
    def __call__(self, row):
        return re.match("a", row) in WORDS and rules.is_good(row)
rules.LIMIT = int(sys.argv[1])
print(identity_of(Judge()))
"""
RULES = """
import functools
@functools.cache
def size(row): return len(row) + {}
def is_good(row): return any(size(each) > LIMIT for each in row)
"""


@pytest.mark.slow
def test_the_identity_of_a_function_is_that_of_all_it_uses(tmp_path):
    def identity(added, limit):
        (tmp_path / "rules.py").write_text(RULES.format(added))
        path = os.pathsep.join([str(tmp_path), *sys.path])
        environment = {**os.environ, "PYTHONPATH": path, "PYTHONHASHSEED": "random"}
        command = [sys.executable, "-B", "-c", SCRIPT, str(limit)]
        return subprocess.check_output(command, env=environment, text=True).strip()

    first, again, edited, configured = (
        identity(0, 1),
        identity(0, 1),
        identity(1, 1),
        identity(0, 2),
    )
    assert first == again != "None"
    assert len({first, edited, configured}) == 3

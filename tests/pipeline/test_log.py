"""Decisions go to the logger `hfx`, and `-v` shows them."""

import logging
import re

import pytest

import hfx
from tests.support.checks import hfx_command, jsonl, numbered
from tests.support.hub_server import Fault


def test_the_plan_a_restart_and_the_commit_are_logged(tmp_path, out, caplog):
    rows = [{"id": n, "text": "x" * 1000} for n in range(20_000)] + [{"id": 0, "late": 1}]
    (tmp_path / "in.jsonl").write_bytes(jsonl(rows))
    with caplog.at_level(logging.INFO, "hfx"):
        hfx.convert(tmp_path / "in.jsonl", out)
    words = [record.getMessage().split()[0] for record in caplog.records if record.name == "hfx"]
    assert words == ["Planned", "Writing", "Committed"]


def test_a_retry_is_logged(hub, caplog):
    hub.server.faults.append(Fault("/commit/", 503))
    with caplog.at_level(logging.INFO, "hfx"):
        hfx.save(numbered(0, 3), hub.url)
    assert re.search(r"The Hub failed .*503.* Trying again in 0 s\.", caplog.text)


@pytest.mark.slow
@pytest.mark.parametrize("words", [("-v", "convert"), ("convert", "--verbose"), ("convert",)])
def test_only_the_flag_shows_the_log(tmp_path, out, words):
    (tmp_path / "in.jsonl").write_bytes(jsonl([{"id": 1}]))
    result = hfx_command(*words, tmp_path / "in.jsonl", out)
    assert result.returncode == 0
    assert ("hfx: Committed export" in result.stderr) == (len(words) == 2)

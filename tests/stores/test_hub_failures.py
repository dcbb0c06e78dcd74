"""What the Hub and its client do on a bad day, and how few calls hfx makes."""

import threading
from contextlib import nullcontext, suppress
from unittest import mock

import pytest
from huggingface_hub import HfApi, constants
from huggingface_hub.utils import are_progress_bars_disabled

import hfx
from hfx.common.errors import ConflictError, OutageError
from hfx.common.options import Access
from hfx.format.names import CARD
from hfx.stores import open_store
from hfx.stores.base import Change, Removal, Swap
from tests.support.checks import jsonl, numbered, span
from tests.support.hub_server import Fault


def api_calls(hub):
    return [path for _, path, _ in hub.server.requests if path.startswith("/api/")]


def test_a_proxys_page_in_place_of_json_is_retried(hub):
    fault = Fault("/validate-yaml", 502, times=2, page="<html>Bad Gateway</html>")
    hub.server.faults.append(fault)
    hfx.save(numbered(0, 3), hub.url)
    assert (fault.times, hub.rows()) == (0, {"train": span(0, 3)})


def test_many_lost_races_are_no_outage(hub):
    hub.server.faults += [Fault("/commit/", status, times=10) for status in (409, 412)]
    hfx.save(numbered(0, 3), hub.url)
    assert hub.rows() == {"train": span(0, 3)}


def test_endless_conflicts_end(hub, monkeypatch):
    monkeypatch.setattr("hfx.stores.requests._COLLISIONS", 3)
    hub.server.faults.append(Fault("/commit/", 412, times=99))
    with pytest.raises(OutageError, match="Other writers keep changing"):
        hfx.save(numbered(0, 3), hub.url)


def test_a_commit_that_another_follows_at_once_has_still_succeeded(hub):
    old = {f"old/{number}": b"x" for number in range(120)}
    hub.write({CARD: b"first", **old})
    commit, others = HfApi.create_commit, [{CARD: b"third"}]

    def followed(*arguments, **named):
        done = commit(*arguments, **named)
        if others:
            hub.write(others.pop())
        return done

    change = Change(
        "Mine", swap=Swap(CARD, b"first", b"second"), removals=[list(map(Removal, old))]
    )
    with mock.patch.object(HfApi, "create_commit", followed):
        open_store(hub.url, Access()).commit(change)
    assert hub.contents() == {CARD: b"third"}


def test_a_small_file_can_be_written_anew(hub):
    hub.write({"note": b"old"})
    open_store(hub.url, Access()).commit(Change("Note", {"note": b"new"}))
    assert hub.read("note") == b"new"


def test_racing_writers_lose_no_change_of_the_card(hub):
    hub.write({CARD: b""})

    def append(letter):
        store = open_store(hub.url, Access())
        while store.files() and (card := store.read(CARD)).count(letter) < 2:
            with suppress(ConflictError):
                store.commit(Change("Add", swap=Swap(CARD, card, card + letter)))

    threads = [threading.Thread(target=append, args=(b"%d" % n,)) for n in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert bytes(sorted(hub.read(CARD))) == b"0011223344556677"


@pytest.mark.parametrize("rule", ["*.parquet", ".hfx/*", "*.json"])
def test_files_that_git_ignores_are_refused(hub, rule):
    hub.write({".gitignore": rule.encode()})
    with pytest.raises(hfx.HfxError, match=r"\.gitignore of .* excludes"):
        hfx.save(numbered(0, 3), hub.url)
    assert not hub.shards()


@pytest.mark.parametrize("named", ["files", "folder", "glob"])
def test_reading_ten_files_takes_few_api_calls(hub, out, named):
    names = [f"raw/{n}.jsonl" for n in range(10)]
    hub.write({name: jsonl([{"id": n}]) for n, name in enumerate(names)})
    paths = {"files": names, "folder": ["raw"], "glob": ["raw/*.jsonl"]}[named]
    hub.server.requests.clear()
    assert hfx.convert([f"{hub.url}/{path}" for path in paths], out).rows == 10
    assert len(api_calls(hub)) <= 5


@pytest.mark.parametrize("status", [401, 403])
def test_a_gated_repository_says_so(hub, status):
    hfx.save(numbered(0, 3), hub.url)
    gate = {"X-Error-Code": "GatedRepo"}
    hub.server.faults.append(Fault("/resolve/", status, "GET", times=99, headers=gate))
    with pytest.raises(hfx.HfxError, match=r"is gated\. Ask for access"):
        hfx.load(hub.url)


def test_a_refused_read_does_not_speak_of_writing(hub):
    hfx.save(numbered(0, 3), hub.url)
    hub.server.faults.append(Fault("/tree/", 403, "GET", times=99))
    with pytest.raises(hfx.HfxError, match="no read access"):
        hfx.verify(hub.url)


def test_the_clients_own_bars_are_hidden_only_during_uploads(hub, monkeypatch, capfd):
    monkeypatch.setitem(
        are_progress_bars_disabled.__globals__, "HF_HUB_DISABLE_PROGRESS_BARS", None
    )
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_PROGRESS_BARS", None)
    hfx.save(numbered(800, 808, 50), hub.url, num_shards=4)
    assert capfd.readouterr().err == ""
    assert not are_progress_bars_disabled()


@pytest.fixture
def xet(hub, monkeypatch):
    pytest.importorskip("hf_xet")
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
    monkeypatch.setattr(hub.server, "offers_xet", True)
    return hub


@pytest.mark.parametrize("status", [401, 503])
def test_a_passing_failure_or_expired_token_of_xet_is_retried(xet, status):
    fault = Fault("/v1/xorbs/default", status, times=4)
    xet.server.faults.append(fault)
    hfx.save(numbered(status, status + 3, 50), xet.url)
    assert (fault.times, xet.rows()) == (0, {"train": span(status, status + 3)})


def test_a_refusal_of_xet_is_not_retried(xet):
    fault = Fault("/v1/xorbs/default", 403, times=99)
    xet.server.faults.append(fault)
    with pytest.raises(hfx.HfxError, match="refused"):
        hfx.save(numbered(403, 406, 50), xet.url)
    assert fault.times == 98


@pytest.mark.parametrize(
    ("words", "passes"),
    [
        ("Reqwest Error: HTTP status client error (401 Unauthorized), domain: cas", True),
        ("ReqwestMiddleware Error: Request failed after 5 retries", True),
        ("Reqwest Error: HTTP status client error (403 Forbidden), domain: cas", False),
    ],
)
def test_older_xet_clients_fail_with_a_runtime_error(hub, words, passes):
    error = RuntimeError(f"Data processing error: CAS service error : {words}")
    upload, errors = HfApi.preupload_lfs_files, [error, error]

    def failing(*arguments, **named):
        if errors and named["additions"][0].path_in_repo.endswith(".parquet"):
            raise errors.pop()
        return upload(*arguments, **named)

    outcome = nullcontext() if passes else pytest.raises(hfx.HfxError, match="refused")
    with mock.patch.object(HfApi, "preupload_lfs_files", failing), outcome:
        hfx.save(numbered(0, 3), hub.url)
    assert len(hub.shards()) == passes

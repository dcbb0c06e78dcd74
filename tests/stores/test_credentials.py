"""Credentials are read when they are needed, and the machine's own are never handed on."""

import dataclasses
import logging
import pickle
import time

import botocore.auth
import pytest
import requests
from botocore.credentials import Credentials

import hfx
from hfx.common.options import Access
from hfx.stores import open_store
from hfx.stores.hub import HubClient, Link
from tests.support.checks import numbered
from tests.support.hub_server import Fault
from tests.support.loopback import KEY, SECRET, TOKEN, free_port


@pytest.fixture(params=["hub", "bucket"])
def on_hub(request):
    place = request.getfixturevalue(request.param)
    hfx.save(numbered(0, 4), place.url)
    return place


def test_a_renewed_token_reaches_an_open_dataset(on_hub, monkeypatch):
    opened, server = hfx.load_from_disk(on_hub.url), on_hub.server
    monkeypatch.setattr(server, "settings", dataclasses.replace(server.settings, token="hf_new"))
    monkeypatch.setenv("HF_TOKEN", "hf_new")
    assert opened[3]["id"] == 3


@pytest.mark.parametrize("token", [None, True])
def test_no_pickle_holds_the_token_of_the_machine(on_hub, token):
    opened = hfx.load_from_disk(on_hub.url, token=token)
    assert opened[0]["id"] == 0
    pickled = pickle.dumps([opened, hfx.stream(on_hub.url, token=token)])
    assert TOKEN.encode() not in pickled
    assert pickle.loads(pickled)[0][3]["id"] == 3
    assert TOKEN not in open_store(on_hub.url, Access(token=token)).fsspec_options().values()


def test_a_given_token_reaches_workers_that_have_none(on_hub, monkeypatch):
    monkeypatch.delenv("HF_TOKEN")
    opened = hfx.load_from_disk(on_hub.url, token=TOKEN)
    assert pickle.loads(pickle.dumps(opened))[3]["id"] == 3


def test_the_implicit_token_can_be_turned_off(on_hub, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    with pytest.raises(hfx.HfxError, match="token is missing"):
        hfx.load_from_disk(on_hub.url)
    assert hfx.load_from_disk(on_hub.url, token=True)[3]["id"] == 3


@pytest.mark.parametrize("kept_in", ["variables", "file"])
def test_renewed_aws_keys_reach_an_open_store_and_file(s3, tmp_path, monkeypatch, kept_in):
    def use(key):
        if kept_in == "variables":
            monkeypatch.setenv("AWS_ACCESS_KEY_ID", key)
            return
        monkeypatch.delenv("AWS_ACCESS_KEY_ID", raising=False)
        monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(path := tmp_path / "credentials"))
        path.write_text(f"[default]\naws_access_key_id={key}\naws_secret_access_key={SECRET}\n")

    def spy(self, request):
        keys.append(self.credentials.access_key)
        self.credentials = Credentials(KEY, SECRET)  # The server knows only these.
        return sign(self, request)

    s3.write({"a": b"0123456789"})
    keys, sign = [], botocore.auth.SigV4Auth.add_auth
    monkeypatch.setattr(botocore.auth.SigV4Auth, "add_auth", spy)
    use("old")
    store = open_store(s3.url, Access())
    with store.open("a") as file:
        assert set(keys) == {"old"}
        use("renewed")
        keys.clear()
        assert file.read(3) == store.read_range("a", 0, 3) == b"012"
    assert keys == ["renewed"] * 2


def test_a_link_that_cannot_be_reached_is_not_shown(hub, monkeypatch):
    """Older clients of the Hub use requests, whose errors quote a path and its query."""
    hub.write({"a": b"0123456789"})
    store, closed = open_store(hub.url, Access()), f"http://127.0.0.1:{free_port()}"
    link = Link(f"{closed}/a?Expires=1&Signature=top-secret", 10, None)
    monkeypatch.setattr(HubClient, "resolve", lambda *_: link)
    monkeypatch.setattr("hfx.stores.hub.get_session", requests.Session)
    with pytest.raises(hfx.HfxError, match="cannot be reached") as caught:
        store.read_range("a", 0, 3)
    assert "top-secret" not in str(caught.value)


def test_a_log_of_requests_holds_no_signed_link(on_hub, monkeypatch, caplog):
    monkeypatch.setattr(on_hub.server, "signature", "top-secret")
    caplog.set_level(logging.INFO)
    assert hfx.load_from_disk(on_hub.url)[3]["id"] == 3
    assert any("/_lfs/" in path for _, path, _ in on_hub.server.requests)
    assert "top-secret" not in caplog.text


def test_the_warning_of_a_repeated_upload_holds_no_signed_link(hub, monkeypatch, caplog):
    monkeypatch.setattr(time, "sleep", lambda _: None)
    monkeypatch.setattr(hub.server, "signature", "top-secret")
    monkeypatch.setattr(logging.getLogger("huggingface_hub"), "propagate", True)
    caplog.set_level(logging.WARNING, "huggingface_hub")
    hub.server.faults.append(Fault("/_lfs/", 503, "PUT"))
    hfx.save([{"text": hub.url}], hub.url)  # The Hub asks only for content that it lacks.
    assert f"PUT {hub.server.url}/_lfs/" in caplog.text
    assert "top-secret" not in caplog.text


def test_the_log_of_a_request_without_a_signature_stays_whole(caplog):
    caplog.set_level(logging.INFO)
    logging.getLogger("httpx").info("GET %s", "http://localhost/a?page=2")
    assert caplog.messages == ["GET http://localhost/a?page=2"]

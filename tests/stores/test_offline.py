"""`hfx.load` of a repository that stock has cached, with the Hub out of reach."""

import datasets
import huggingface_hub.utils
import pytest
from datasets import Dataset, DatasetDict, load_dataset

import hfx
from tests.support.checks import numbered, span


@pytest.fixture
def go_offline(hub, monkeypatch):
    # Older clients read the setting when they make a session.
    reset = getattr(huggingface_hub.utils, "reset_sessions", lambda: None)

    def switch():
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
        monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
        reset()
        hub.server.requests.clear()

    yield switch
    assert not hub.server.requests
    monkeypatch.undo()
    reset()


def test_what_was_loaded_online_loads_the_same_offline(hub, go_offline):
    other = Dataset.from_dict({"id": ["07"]})
    data = DatasetDict({"train": numbered(0, 3), "test-2": other, "empty": numbered(0, 0)})
    with pytest.warns(UserWarning, match="."):
        hfx.save(data, hub.url)
    hfx.load(hub.url)
    go_offline()
    loaded = {name: split.to_list() for name, split in hfx.load(hub.url).items()}
    assert loaded == {name: split.to_list() for name, split in data.items()}
    assert hfx.load(hub.url, split="train[1:]")["id"] == [1, 2]
    with pytest.raises(hfx.HfxError, match="offline mode"):
        hfx.load(hub.url, streaming=True)


def test_a_cache_that_only_stock_has_warmed(hub, go_offline):
    hfx.save(numbered(0, 3), hub.url)
    load_dataset(hub.repo)
    go_offline()
    with pytest.warns(UserWarning, match="Only load_dataset has cached"):
        assert hfx.load(hub.url, split="train")["id"] == span(0, 3)


def test_another_revision_is_never_given_instead(hub, go_offline):
    for start, url in enumerate([hub.url, f"{hub.url}@v2"]):
        hfx.save(numbered(start, start + 3), url)
        hfx.load(url)
    go_offline()
    assert hfx.load(hub.url, revision="v2", split="train")["id"] == span(1, 4)
    with pytest.raises(hfx.HfxError, match="another version"):
        hfx.load(hub.url)


def test_a_cold_cache(hub, go_offline):
    hfx.save(numbered(0, 3), hub.url)
    go_offline()
    with pytest.raises(hfx.HfxError, match="offline mode"):
        hfx.load(hub.url)

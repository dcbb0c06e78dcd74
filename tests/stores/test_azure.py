import pytest

import hfx
from hfx.common.errors import MissingError, OutageError
from hfx.common.options import Access
from hfx.stores import open_store
from tests.support import other_servers
from tests.support.checks import contents, ids, jsonl, numbered, parquet_bytes

URL = "az://box/some"


@pytest.fixture
def azure():
    with other_servers.azure() as server:
        yield server


@pytest.fixture
def arrow(azure, out):
    numbered(0, 3).save_to_disk(out)
    azure.blobs |= {f"some/{name}": data for name, data in contents(out).items()}
    return azure.blobs["some/data-00000-of-00001.arrow"]


@pytest.mark.parametrize("path", ["a.jsonl", "*.jsonl"])
def test_a_file_as_the_source(azure, out, path):
    azure.blobs |= {"some/a.jsonl": jsonl([{"id": 1}]), "some/b/c.jsonl": jsonl([{"id": 2}])}
    hfx.convert(f"{URL}/{path}", out, storage_options=azure.options)
    assert ids(out) == {"train": [1]}
    assert open_store(f"{URL}/a.jsonl", Access(azure.options)).files() == {}


def test_a_source_is_removed_only_when_its_copy_is_whole(azure, arrow):
    hfx.migrate(URL, storage_options=azure.options, keep_source=True)
    assert "some/data-00000-of-00001.arrow" not in azure.blobs
    assert arrow in azure.blobs.values()


def test_a_source_stays_when_its_copy_fails(azure, arrow):
    azure.copies_end = "failed"
    with pytest.raises(hfx.HfxError, match="did not finish copying"):
        hfx.migrate(URL, storage_options=azure.options, keep_source=True)
    assert azure.blobs["some/data-00000-of-00001.arrow"] == arrow


@pytest.mark.parametrize(
    ("refusal", "cause"),
    [
        ({"GET": (403, "AuthenticationFailed")}, "was denied"),
        ({"PUT": (403, "AuthorizationPermissionMismatch")}, "was denied"),
        ({"PUT": (400, "InvalidBlobType")}, "refused"),
    ],
)
def test_a_refusal_is_no_outage(azure, refusal, cause):
    azure.refusals = refusal
    with pytest.raises(hfx.HfxError, match=cause) as caught:
        hfx.save(numbered(0, 3), URL, storage_options=azure.options)
    assert not isinstance(caught.value, OutageError)


def test_a_missing_container(azure):
    with pytest.raises(MissingError, match="ContainerNotFound"):
        hfx.save(numbered(0, 3), "az://mistyped/some", storage_options=azure.options)


def test_an_etag_is_the_same_with_and_without_quotes(azure, monkeypatch):
    # As adlfs before 2026.5 passes them on.
    monkeypatch.setattr("adlfs.spec._normalize_etag_quotes", lambda etag: etag, raising=False)
    azure.blobs["some/train.parquet"] = parquet_bytes(numbered(1, 2))
    assert hfx.load_from_disk(URL, storage_options=azure.options)["train"][0]["id"] == 1

import errno

import fsspec
import pytest

import hfx
from hfx.common.options import Access
from hfx.stores import open_store
from tests.support import other_servers
from tests.support.checks import assert_no_leftovers, ids, jsonl, numbered, span, splits
from tests.support.other_servers import PASSWORD
from tests.support.servers import until

OPTIONS = {"allow_agent": False, "look_for_keys": False}


@pytest.fixture
def server(sftp_server):
    return sftp_server


@pytest.fixture
def url(server, local):
    return f"sftp://me:{PASSWORD}@127.0.0.1:{server.port}{local.root}"


def test_save_replace_and_load(server, url, local):
    hfx.save(numbered(0, 3), url, storage_options=OPTIONS)
    data = numbered(3, 303, 2000)
    export = hfx.save(data, url, storage_options=OPTIONS, num_shards=3, verify=True)
    assert local.rows() == {"train": span(3, 303)}
    assert hfx.load_from_disk(url, storage_options=OPTIONS, split="train")[299]["id"] == 302
    assert PASSWORD not in f"{export} {export.to_dict()}"
    assert all(path.endswith(".partial") for path in server.written)
    assert_no_leftovers(local)
    assert not [path for path in (local.root / ".hfx").iterdir() if path.is_dir()]


@pytest.mark.skipif(fsspec.__version__ < "2026", reason="stock fails with older SFTP clients")
def test_loading_through_stock(url, local):
    hfx.save(numbered(0, 3), local.url)
    assert hfx.load(url, split="train", storage_options=OPTIONS)["id"] == span(0, 3)
    with pytest.raises(hfx.HfxError, match=r"cannot stream .* hfx\.load_from_disk"):
        hfx.load(url, streaming=True, storage_options=OPTIONS)


def test_migrating_in_place(url, local):
    splits(train=(0, 3), test=(3, 5)).save_to_disk(local.root)
    hfx.migrate(url, storage_options=OPTIONS, keep_source=True)
    assert local.rows() == {"train": span(0, 3), "test": span(3, 5)}
    assert not (local.root / "train").exists()
    assert len(list(local.root.rglob("*.arrow"))) == 2


def test_no_file_of_a_source_is_passed_over(url, local, out):
    local.write({"raw/0.jsonl": jsonl([{"id": 0}]), "elsewhere": jsonl([{"id": 1}])})
    (local.root / "raw/1.jsonl").symlink_to("../elsewhere")
    hfx.convert(f"{url}/raw", out, storage_options=OPTIONS)
    assert ids(out) == {"train": [0, 1]}
    local.write({"raw/forbidden/2.jsonl": jsonl([{"id": 2}])})
    with pytest.raises(hfx.HfxError, match="denied"):
        hfx.convert(f"{url}/raw", out, storage_options=OPTIONS)


def test_a_dropped_connection_is_replaced(server, url, local):
    local.write({"a": b"0123456789"})
    store = open_store(url, Access(OPTIONS))
    assert store.read_range("a", 2, 5) == b"234"
    for connection in server.connections:
        connection.close()
    until(lambda: not any(connection.is_alive() for connection in server.connections))
    assert store.read_range("a", 2, 5) == b"234"
    with pytest.raises(hfx.HfxError, match="cut short"):
        store.read_range("a", 8, 15)


def test_a_wrong_password(url):
    with pytest.raises(hfx.HfxError, match="did not accept the login") as caught:
        hfx.verify(url.replace(PASSWORD, "a-wrong-one"), storage_options=OPTIONS)
    assert "a-wrong-one" not in str(caught.value)


def test_private_files_give_private_files(url, local, tmp_path):
    (lines := tmp_path / "a.jsonl").write_bytes(jsonl([{"id": 0}]))
    lines.chmod(0o600)
    hfx.convert(lines, url, storage_options=OPTIONS)
    assert {(local.root / name).stat().st_mode & 0o777 for name in local.names()} == {0o600}


def test_failed_requests_leave_no_connection_open(server, url, local, monkeypatch):
    def fail(operation):
        raise OSError(errno.EIO, operation)

    store, before = open_store(url, Access(OPTIONS)), len(server.connections)
    monkeypatch.setattr(other_servers, "before_write", fail)
    for _ in range(3):
        with pytest.raises(hfx.HfxError, match="failed"):
            store.remove("a")
    assert len(server.connections) >= before + 2
    until(lambda: not any(each.is_alive() for each in server.connections[before:]))

import gzip
import pickle
import traceback

import pytest
from click.testing import CliRunner

import hfx
from hfx.cli import main
from hfx.common.options import Access
from hfx.stores import open_store
from tests.support import other_servers
from tests.support.checks import ids, jsonl, numbered, parquet_bytes, span
from tests.support.places import Local

# With all that a path, a glob or a client that tidies URLs would trip over.
SIGNATURE = "Credential=key%2F2026%2Fs3&Signature=top/secret%7E+%3D*&name=x.csv"
DATA = numbered(0, 300, 1000)
FILES = {
    "rows.jsonl": jsonl(DATA),
    "rows.jsonl.gz": gzip.compress(jsonl(DATA), 1),
    "rows.parquet": parquet_bytes(DATA),
}


@pytest.fixture
def web(tmp_path):
    Local(tmp_path / "site").write(FILES)
    with other_servers.web(tmp_path / "site") as server:
        server.url = f"http://127.0.0.1:{server.port}"
        yield server


@pytest.mark.parametrize("style", ["ranges", "whole", "no length"])
@pytest.mark.parametrize("name", FILES)
def test_a_signed_url_is_a_source_on_any_server(web, out, name, style):
    web.query, web.style = SIGNATURE, style
    export = hfx.convert(f"{web.url}/{name}?{SIGNATURE}", out, num_shards=3)
    assert ids(out) == {"train": span(0, 300)}
    assert web.ranges.count(None) == (style != "ranges")  # Whole downloads.
    assert "secret" not in f"{export} {export.to_dict()} {Local(out).contents()}"


@pytest.mark.parametrize("style", ["ranges", "whole"])
def test_opening_a_signed_parquet_file(web, style):
    web.query, web.style = SIGNATURE, style
    opened = hfx.load_from_disk(f"{web.url}/rows.parquet?{SIGNATURE}", split="train")
    assert opened[[299, 4]]["id"] == [299, 4]


def test_inspecting_a_signed_url(web):
    web.query = SIGNATURE
    result = CliRunner().invoke(main, ["inspect", f"{web.url}/rows.jsonl?{SIGNATURE}"])
    assert "hfx convert" in result.output
    assert "secret" not in result.output


def test_an_expired_signature_is_named_and_not_shown(web, out):
    web.query, url = "Signature=new", f"{web.url}/rows.jsonl?{SIGNATURE}"
    with pytest.raises(hfx.HfxError, match=r"rows\.jsonl was denied") as caught:
        hfx.convert(url, out)
    assert "secret" not in "".join(traceback.format_exception(caught.value))


def test_a_missing_file_with_a_signature(web, out):
    web.query = SIGNATURE
    with pytest.raises(hfx.HfxError, match=r"gone\.jsonl.*(missing|does not exist)") as caught:
        hfx.convert(f"{web.url}/gone.jsonl?{SIGNATURE}", out)
    assert "secret" not in str(caught.value)


def test_a_download_that_breaks_off_is_an_error(web, out):
    web.style = "cut"
    with pytest.raises(hfx.HfxError, match="failed or cannot be reached"):
        hfx.convert(f"{web.url}/rows.jsonl", out)


def test_urls_that_differ_only_in_their_query_are_not_taken_for_one(web, out):
    with pytest.raises(hfx.HfxError, match="differ only after"):
        hfx.convert([f"{web.url}/rows.jsonl?part={n}" for n in (1, 2)], out)


@pytest.mark.parametrize("style", ["ranges", "whole"])
def test_a_range_is_the_same_on_any_server(web, style):
    web.style, store = style, open_store(web.url, Access())
    for _ in range(2):
        assert store.read_range("rows.jsonl", 5, 50) == FILES["rows.jsonl"][5:50]
        store = pickle.loads(pickle.dumps(store))
    with pytest.raises(hfx.HfxError, match="cut short"):
        store.read_range("rows.jsonl", 10**7, 10**7 + 5)


@pytest.mark.parametrize("pattern", ["*.jsonl", "part%20?.jsonl", "**/*.jsonl", ""])
def test_a_glob_or_a_folder_follows_index_pages(web, out, pattern):
    files = {f"raw/part {n}.jsonl": jsonl([{"id": n}]) for n in range(3)}
    Local(web.root).write({**files, "raw/more/notes.md": b""})
    hfx.convert(f"{web.url}/raw/{pattern}", out)
    assert ids(out) == {"train": span(0, 3)}


def test_an_export_behind_index_pages(web):
    hfx.save(numbered(0, 6), web.root / "export", num_shards=2)
    assert hfx.verify(f"{web.url}/export").rows == 6
    assert hfx.load(f"{web.url}/export", split="train")["id"] == span(0, 6)


def test_a_web_server_is_no_destination(web):
    with pytest.raises(hfx.HfxError, match="can only be read"):
        hfx.save(DATA, f"{web.url}/export")

"""The promises, on every kind of target."""

import json
import warnings
from unittest import mock

import fsspec
import pytest
from datasets import DatasetDict, Features, Sequence, Value, load_dataset, load_from_disk

import hfx
from hfx.common.errors import MissingError
from hfx.common.options import Access
from hfx.stores import open_store
from tests.support.checks import (
    PUSHED_CARD,
    assert_no_leftovers,
    numbered,
    parquet_bytes,
    png,
    span,
    splits,
    stream,
)
from tests.support.crashes import every_crash, fused, killed_after, stores_a_shard

KINDS = ["local", "s3", "hub", "azure", "sftp"]
OLD, NEW = {"train": span(0, 5)}, {"train": span(10, 16)}


@pytest.fixture(params=KINDS)
def place(request):
    return request.getfixturevalue(request.param)


def rows_if_any(place):
    """None if stock finds no dataset."""
    try:
        return place.rows()
    except FileNotFoundError:
        return None


@pytest.fixture
def saved(tmp_path):
    splits(train=(0, 6), test=(6, 9)).save_to_disk(tmp_path / "saved")
    return tmp_path / "saved"


def test_same_data_and_never_stale(place):
    for start in (0, 100):
        export = hfx.save(
            splits(train=(start, start + 9), dev=(start, start + 2)), place.url, num_shards=2
        )
        expected = {"train": span(start, start + 9), "dev": span(start, start + 2)}
        for streaming in (False, True):
            assert place.rows(streaming=streaming) == expected
            if place.url.startswith("sftp:"):  # Stock fails there in part: see test_sftp.py.
                loaded = hfx.load_from_disk(place.url)
            else:
                loaded = hfx.load(place.url, streaming=streaming)
            assert {name: [row["id"] for row in rows] for name, rows in loaded.items()} == expected
        assert_no_leftovers(place)
    assert hfx.verify(place.url).splits["train"].shard_bytes == export.splits["train"].shard_bytes


def test_the_printed_call_works_without_hfx(place):
    if place.url.startswith("sftp:") and fsspec.__version__ < "2026":
        pytest.skip("stock fails with older SFTP clients")
    data = (
        numbered(0, 4)
        .add_column("pair", [[1, 2]] * 4)
        .cast_column("pair", Sequence(Value("int8"), 2))
    )
    call = hfx.save(data, place.url, config_name="other").load_call
    loaded = eval(call, {"load_dataset": load_dataset, "Features": Features})["train"]
    assert (loaded.features, loaded.to_list()) == (data.features, data.to_list())


def test_only_its_own_files(place):
    mine = {
        "notes.txt": b"mine",
        "data/plot.png": png(0),
        "README.md": b"---\nlicense: mit\n---\nHello\n",
    }
    place.write(mine)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        hfx.save(numbered(0, 3), place.url, config_name="first")
    hfx.save(numbered(3, 6), place.url)
    hfx.save(numbered(6, 9), place.url)
    hfx.save(numbered(9, 12), place.url, append=True)
    assert (place.rows("first"), place.rows()) == ({"train": span(0, 3)}, {"train": span(6, 12)})
    assert place.read("README.md").startswith(b"---\nlicense: mit\n")
    assert place.read("README.md").endswith(b"---\nHello\n")
    assert_no_leftovers(place, mine)


def test_a_stream_that_widens_after_its_first_shards(place):
    def rows():
        for n in range(3000):
            yield {"id": n, "text": f"{n:x}" * 100, **({"late": 1} if n == 2999 else {})}

    hfx.save(stream(rows), place.url, max_shard_size="20kB", verify=True)
    assert place.load(split="train")["late"] == [None] * 2999 + [1]
    assert_no_leftovers(place)


def test_a_handled_failure_leaves_everything_as_it_was(place):
    def rows():
        yield from numbered(0, 2500, 200)
        raise ZeroDivisionError

    place.write({"README.md": b"Hello"})
    with pytest.raises(ZeroDivisionError):
        hfx.save(stream(rows), place.url, max_shard_size="50kB")
    assert place.contents() == {"README.md": b"Hello"}


def test_verify_names_the_bad_file(place):
    hfx.save(numbered(0, 9), place.url, num_shards=3)
    name = place.shards()[1]
    data = place.read(name)
    place.write({name: data[:20] + bytes([data[20] ^ 1]) + data[21:]})
    with pytest.raises(hfx.HfxError, match=f"{name} has the wrong checksum") as caught:
        hfx.verify(place.url)
    assert place.shards()[0] not in str(caught.value)


@pytest.mark.parametrize("keep_source", [False, True])
def test_migrate_in_place(place, saved, tmp_path, keep_source):
    place.upload(saved)
    kept = {f".save_to_disk/{name}" for name in place.names() if keep_source}
    hfx.migrate(place.url, keep_source=keep_source, num_shards={"train": 4})
    assert place.rows() == {"train": span(0, 6), "test": span(6, 9)}
    assert len(place.shards()) == 5
    assert_no_leftovers(place, kept)
    assert hfx.migrate(place.url).rows == 9
    if keep_source:
        old = load_from_disk(place.download(tmp_path / "all") / ".save_to_disk")
        assert old["test"]["id"] == span(6, 9)


@pytest.mark.parametrize(
    "origin", ["local", *(pytest.param(kind, marks=pytest.mark.slow) for kind in KINDS[1:])]
)
def test_migrate_and_convert_from_any_place_to_any_other(request, origin, place, saved):
    source = request.getfixturevalue(origin).fresh()
    source.upload(saved)
    before = source.contents()
    hfx.migrate(source.url, place.url, verify=True)
    assert place.rows() == {"train": span(0, 6), "test": span(6, 9)}
    assert source.contents() == before

    corpus = source.fresh()
    corpus.write({f"raw/part_{n}.jsonl": json.dumps({"id": n}).encode() for n in (1, 2, 10)})
    hfx.convert(f"{corpus.url}/raw/*.jsonl", place.url, config_name="corpus")
    assert place.rows("corpus") == {"train": [1, 2, 10]}


@pytest.mark.parametrize("kind", [*KINDS, "bucket"])
def test_a_committed_file_is_copied_without_sending_it(request, kind):
    files = {"data/old.parquet": parquet_bytes(numbered(0, 5)), "notes/old.txt": b"small"}
    new = {name: f"more/{name.replace('old', 'new')}" for name in files}
    (place := request.getfixturevalue(kind)).write(files)
    store = open_store(place.url, Access())
    with store.session(".hfx"), fused(place, stores_a_shard) as fuse:
        receipts = {new[name]: store.copy(name, None, new[name]) for name in files}
        with pytest.raises(MissingError):
            store.copy("data/gone.parquet", None, "data/other.parquet")
        store.publish(json.loads(json.dumps(receipts)))
    assert not fuse.operations
    assert place.contents() == files | {new[name]: files[name] for name in files}
    store.remove("data/old.parquet")
    store.remove("data/old.parquet")  # It may be gone already.
    assert place.read("more/data/new.parquet") == files["data/old.parquet"]


@pytest.mark.parametrize("kind", ["local", "sftp"])
def test_a_copy_needs_no_hard_links(request, kind, sftp_server, monkeypatch):
    monkeypatch.setattr("os.link", mock.Mock(side_effect=PermissionError))
    monkeypatch.setattr(sftp_server, "has_links", False)
    (place := request.getfixturevalue(kind)).write({"old": b"rows"})
    store = open_store(place.url, Access())
    with store.session(".hfx"):
        store.copy("old", None, "data/new")
    assert place.contents() == {"old": b"rows", "data/new": b"rows"}


# Promise 3: kill the call at each of its operations in turn.


def step_for(place):
    """The slowest servers take a sample where another test has the same kinds of operation."""
    return 3 if place.url.startswith(("az:", "sftp:")) else 1


@pytest.mark.slow
def test_killed_first_export(place):
    def save(place):
        hfx.save(numbered(10, 16), place.url, num_shards=2, num_proc=1)

    for crashed in every_crash(place, lambda _: None, save):
        assert rows_if_any(crashed) in (NEW, None)
        save(crashed)
        assert crashed.rows() == NEW
        assert_no_leftovers(crashed)


@pytest.mark.parametrize("written_by", ["hfx", "push_to_hub"])
@pytest.mark.slow
def test_killed_replacement(place, written_by):
    def prepare(place):
        if written_by == "hfx":
            hfx.save(numbered(0, 5), place.url)
        else:
            shard = parquet_bytes(numbered(0, 5))
            place.write({"README.md": PUSHED_CARD, "data/train-00000-of-00001.parquet": shard})

    def save(place):
        overwrite = written_by != "hfx"
        hfx.save(numbered(10, 16), place.url, num_shards=2, num_proc=1, overwrite=overwrite)

    for crashed in every_crash(place, prepare, save, 1 if written_by == "hfx" else step_for(place)):
        assert crashed.rows(streaming=True) in (OLD, NEW)
        save(crashed)
        assert crashed.rows(streaming=True) == NEW
        assert_no_leftovers(crashed)


@pytest.mark.slow
def test_killed_append_is_applied_once(place):
    def append(place):
        hfx.save(numbered(5, 8), place.url, append=True)

    for crashed in every_crash(place, lambda place: hfx.save(numbered(0, 5), place.url), append):
        assert crashed.rows(streaming=True) in (OLD, {"train": span(0, 8)})
        append(crashed)
        assert crashed.rows(streaming=True) == {"train": span(0, 8)}
        assert_no_leftovers(crashed)


@pytest.mark.slow
def test_killed_edit_in_place_is_applied_once(place):
    def prepare(place):
        hfx.save(numbered(0, 6), place.url, num_shards=2)

    def edit(place):
        options = {"with_indices": True, "overwrite": True}
        hfx.map(place.url, None, place.url, filter=lambda row, number: number > 0, **options)

    before, after = {"train": span(0, 6)}, {"train": span(1, 6)}
    for crashed in every_crash(place, prepare, edit, step_for(place)):
        assert crashed.rows(streaming=True) in (before, after)
        edit(crashed)
        assert crashed.rows(streaming=True) == after
        assert_no_leftovers(crashed)


@pytest.mark.slow
def test_killed_edit_that_cannot_be_compared_is_not_applied_twice(local):
    def edit(place):
        hfx.save(hfx.load_from_disk(place.url).skip(1), place.url, overwrite=True)

    refusals = 0
    for crashed in every_crash(local, lambda place: hfx.save(numbered(0, 6), place.url), edit):
        if crashed.rows(streaming=True) == {"train": span(1, 6)}:
            hfx.save(numbered(0, 2), crashed.url, config_name="other")  # It leaves the evidence.
            with pytest.raises(hfx.HfxError, match="just after it had landed"):
                edit(crashed)
            assert hfx.load_from_disk(crashed.url)["id"] == span(1, 6)
            edit(crashed)
            assert hfx.load_from_disk(crashed.url)["id"] == span(2, 6)
            assert_no_leftovers(crashed)
            refusals += 1
    assert refusals


@pytest.mark.parametrize("is_dict", [False, True])
@pytest.mark.slow
def test_killed_migration(place, tmp_path, is_dict):
    data = splits(train=(0, 6), test=(6, 9)) if is_dict else numbered(0, 6)
    expected = {"train": span(0, 6), **({"test": span(6, 9)} if is_dict else {})}
    data.save_to_disk(tmp_path / "saved")

    def migrate(place):
        hfx.migrate(place.url, num_proc=1)

    step = step_for(place) if is_dict else 1
    for crashed in every_crash(place, lambda new: new.upload(tmp_path / "saved"), migrate, step):
        if crashed.names() & {"state.json", "dataset_dict.json"}:
            old = load_from_disk(crashed.download(tmp_path / "old"), keep_in_memory=True)
            old = old if isinstance(old, DatasetDict) else {"train": old}
            assert {name: split["id"] for name, split in old.items()} == expected
        else:
            assert crashed.rows(streaming=True) == expected
        migrate(crashed)
        assert crashed.rows(streaming=True) == expected
        assert_no_leftovers(crashed)


# Resuming.


@pytest.mark.parametrize("kind", ["shards", "sizes", "stream"])
@pytest.mark.slow
def test_killed_at_80_percent_writes_only_the_rest(place, kind):
    data = numbered(0, 400, 1000)
    options = {"num_shards": 20} if kind == "shards" else {"max_shard_size": "12kB"}
    options["num_proc"] = 2

    def save(place):
        return hfx.save(stream(data.to_list) if kind == "stream" else data, place.url, **options)

    total = save(place.fresh()).shards
    with killed_after(done := int(0.8 * total), place, stores_a_shard):
        save(place)
    with fused(place, stores_a_shard) as fuse:
        export = save(place)
    # A shard that was stored in the moment of the kill has no note yet. There is one for each task.
    assert total - done <= len(fuse.operations) <= total - done + 4 < total / 2
    assert any("Resumed" in note for note in export.notes)
    assert place.rows() == {"train": span(0, 400)}
    assert_no_leftovers(place)


@pytest.mark.slow
@pytest.mark.parametrize("as_stream", [False, True])
def test_a_fingerprint_is_no_proof(place, as_stream):
    first = numbered(0, 200, 1000)
    changed = first.map(
        lambda row: {"id": -1 if row["id"] == 50 else row["id"]}, new_fingerprint="x"
    )
    changed._fingerprint = first._fingerprint
    wrap = (lambda data: stream(data.to_list)) if as_stream else lambda data: data
    with killed_after(8, place, stores_a_shard):
        hfx.save(wrap(first), place.url, max_shard_size="12kB")
    hfx.save(wrap(changed), place.url, max_shard_size="12kB")
    assert place.load(split="train").to_list() == changed.to_list()
    assert_no_leftovers(place)


def test_other_options_reuse_nothing(place):
    with killed_after(3, place, stores_a_shard):
        hfx.save(numbered(0, 50), place.url, num_shards=5, num_proc=1)
    with fused(place, stores_a_shard) as fuse:
        hfx.save(numbered(0, 50), place.url, num_shards=5, compression="snappy")
    assert len(fuse.operations) == 5

import json
import random
import time
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from unittest import mock

import pytest
from datasets import ClassLabel, Dataset, load_dataset
from huggingface_hub import HfApi, constants
from tqdm.contrib.concurrent import thread_map

import hfx
from hfx.common.errors import OutageError
from hfx.common.options import Access
from hfx.format import names
from hfx.stores import compat, open_store
from tests.support import loopback
from tests.support.checks import assert_no_leftovers, numbered, span, splits, stream
from tests.support.crashes import fused, killed_after, stores_a_shard
from tests.support.hub_server import Fault


def at(hub, revision):
    loaded = load_dataset(hub.repo, revision=revision, split="train", streaming=True)
    return [row["id"] for row in loaded]


@pytest.mark.slow
def test_300_shards_take_few_commits_and_one_of_them_flips(hub):
    numbered(1000, 1005).push_to_hub(hub.repo)
    before, hub.server.requests[:] = len(hub.commits()), []
    hfx.save(numbered(0, 300), hub.url, num_shards=300)
    assert sum(path.startswith("/api/") for _, path, _ in hub.server.requests) < 1000
    commits = hub.commits()[:-before]
    assert len(commits) <= 8
    assert hub.rows() == {"train": span(0, 300)}
    for commit in commits[1:]:
        assert at(hub, commit.commit_id) == span(1000, 1005)
    assert_no_leftovers(hub)
    repo = hub.server.store.repos[hub.repo]
    trees = [set(hub.server.store.read_commit(repo, sha)["files"]) for sha in repo["commits"]]
    assert max(len(one ^ other) for one, other in pairwise(trees)) <= 100


def test_no_folder_passes_the_hubs_limit(hub, monkeypatch):
    monkeypatch.setattr(names, "SHARDS_PER_FOLDER", 4)
    export = hfx.save(numbered(0, 200, 1000), hub.url, max_shard_size="10kB")
    folders = [name.rpartition("/")[0] for name in hub.shards()]
    assert export.shards > 10
    assert max(map(folders.count, folders)) == 4
    assert hub.rows() == {"train": span(0, 200)}


def test_a_private_repository_a_branch_and_a_message(hub):
    hfx.save(numbered(0, 3), f"{hub.url}@v2", private=True, commit_message="Second version")
    hfx.save(numbered(3, 6), hub.url, revision="team/draft")
    assert hub.api.dataset_info(hub.repo).private
    assert (at(hub, "v2"), hub.names()) == (span(0, 3), set())
    assert hfx.load(f"{hub.url}@team%2Fdraft", split="train")["id"] == span(3, 6)
    history = hub.api.list_repo_commits(hub.repo, repo_type="dataset", revision="v2")
    assert history[0].title == "Second version"


@pytest.mark.parametrize("first_reply_is_lost", [False, True])
def test_a_pull_request_leaves_the_branch_alone(hub, first_reply_is_lost):
    hfx.save(numbered(0, 3), hub.url)
    if first_reply_is_lost:
        hub.server.faults.append(Fault("/commit/", 504, after=True))
    export = hfx.save(numbered(3, 6), hub.url, create_pr=True)
    assert 'revision="refs/pr/1"' in export.load_call
    assert (at(hub, "main"), at(hub, "refs/pr/1")) == (span(0, 3), span(3, 6))


@pytest.mark.parametrize("landed", [False, True])
@pytest.mark.parametrize("status", [409, 412, 429, 500, 503])
def test_commits_are_retried_and_never_repeated(hub, status, landed):
    hfx.save(numbered(0, 3), hub.url)
    before = len(hub.commits())
    # Every other attempt fails: each of the three commits meets one fault.
    hub.server.faults += [
        Fault("/commit/", status, skip=int(n and not landed), after=landed) for n in range(3)
    ]
    hfx.save(numbered(3, 6), hub.url, append=True, verify=True)
    assert not any(fault.times for fault in hub.server.faults)
    assert len(hub.commits()) == before + 3
    assert hub.rows() == {"train": span(0, 6)}


@pytest.mark.parametrize("fault", [None, "lost request", "lost reply"])
def test_a_small_append_takes_one_commit(hub, fault):
    hfx.save(numbered(0, 3), hub.url)
    before = len(hub.commits())
    hub.server.faults += [Fault("/commit/", 504, after=fault == "lost reply")] if fault else []
    for _ in range(2):  # The same rows again are meant, since the first call has returned.
        hfx.save(numbered(3, 6), hub.url, append=True, num_shards=2)
    assert len(hub.commits()) == before + 2
    assert hub.rows() == {"train": span(0, 6) + span(3, 6)}
    assert hfx.verify(hub.url).rows == 9
    assert_no_leftovers(hub)
    assert not open_store(hub.url, Access()).scratch().files()


def test_an_append_hides_its_shards_from_the_glob_of_push_to_hub(hub):
    numbered(0, 3).push_to_hub(hub.repo)
    hfx.save(numbered(3, 6), hub.url, append=True)
    assert hub.rows() == {"train": span(0, 6)}
    assert hfx.load_from_disk(hub.url, split="train")["id"] == span(0, 6)


def test_an_append_that_landed_during_an_outage_is_not_repeated(hub):
    hfx.save(numbered(0, 3), hub.url)
    commit = HfApi.create_commit

    def then_down(*arguments, **named):
        commit(*arguments, **named)
        hub.server.faults.append(Fault("/api/", 503, "GET", times=999))
        raise TimeoutError

    with mock.patch.object(HfApi, "create_commit", then_down), pytest.raises(OutageError):
        hfx.save(numbered(3, 6), hub.url, append=True)
    hub.server.faults.clear()
    for shards in (1, 2):
        hfx.compact(hub.url, num_shards=shards)
    assert "none were added" in str(hfx.save(numbered(3, 6), hub.url, append=True))
    assert hub.rows() == {"train": span(0, 6)}
    assert_no_leftovers(hub)


@pytest.mark.parametrize(
    ("headers", "words", "seconds"),
    [
        ({"Retry-After": "17"}, "", 17),
        ({"RateLimit": '"api";r=0;t=55'}, "", 55),
        ({}, "You can retry this action in 26 minutes.", 1560),
        ({"RateLimit": '"api";r=900;t=55'}, "You can retry this action in about 1 hour.", 3600),
    ],
)
def test_the_wait_of_a_rate_limit_is_obeyed_and_shown(
    hub, monkeypatch, caplog, headers, words, seconds
):
    waits, message = [], f"You have exceeded the rate limit for commits (128 per hour). {words}"
    monkeypatch.setattr(time, "sleep", waits.append)
    hub.server.faults.append(Fault("/commit/", 429, times=2, headers=headers, message=message))
    hfx.save(numbered(0, 3), hub.url)
    assert waits.count(seconds) == caplog.text.count(f"Trying again in {seconds} s.") == 2


@pytest.mark.parametrize("dry_run", [False, True])
def test_a_card_that_is_too_large_fails_before_any_upload(hub, monkeypatch, dry_run):
    monkeypatch.setattr("tests.support.hub_server.LARGEST_CARD", 5000)
    data = numbered(0, 3).cast_column("id", ClassLabel(500))
    with pytest.raises(hfx.HfxError, match=r"does not take this card .* ClassLabel"):
        hfx.save(data, hub.url, dry_run=dry_run)
    assert not [path for _, path, _ in hub.server.requests if "lfs" in path or "/commit/" in path]


def test_an_outage_keeps_the_old_data_and_the_uploads(hub):
    hfx.save(numbered(0, 3), hub.url)
    hub.server.faults.append(Fault("/commit/", 503, skip=1, times=99))
    with pytest.raises(hfx.HfxError, match="Hub failed"):
        hfx.save(numbered(3, 9), hub.url, num_shards=3)
    hub.server.faults.clear()
    assert hub.rows() == {"train": span(0, 3)}
    with fused(hub, stores_a_shard) as fuse:
        hfx.save(numbered(3, 9), hub.url, num_shards=3)
    assert (fuse.operations, hub.rows()) == ([], {"train": span(3, 9)})


def test_uploads_that_the_hub_has_dropped_are_sent_again(hub):
    data = numbered(700, 706, 50)
    with killed_after(1, hub, lambda operation: operation.startswith("create_commit")):
        hfx.save(data, hub.url)
    (note,) = [path for path in hub_notes(hub) if b"sha256" in path.read_bytes()]
    hub.server.store.blob_path(
        json.loads(note.read_bytes())["shards"][0]["receipt"]["sha256"]
    ).unlink()
    with pytest.raises(hfx.HfxError, match="Run again"):
        hfx.save(data, hub.url)
    hfx.save(data, hub.url)
    assert hub.rows() == {"train": span(700, 706)}
    assert not hub_notes(hub)


def hub_notes(hub):
    return list(Path(open_store(hub.url, Access()).scratch().url).rglob("*.note"))


def test_another_writers_commit_in_between_is_kept(hub):
    def rows():
        yield {"id": 1}
        numbered(5, 7).push_to_hub(hub.repo, config_name="theirs")
        hub.write({"notes.txt": b"theirs"})

    hfx.save(numbered(0, 3), hub.url)
    hfx.save(stream(rows), hub.url)
    assert (hub.rows(), hub.rows("theirs")) == ({"train": [1]}, {"train": [5, 6]})
    assert hub.read("notes.txt") == b"theirs"


def test_a_later_push_to_hub_is_followed_and_reported(hub):
    hfx.save(splits(train=(0, 3), test=(3, 5)), hub.url)
    numbered(7, 9).push_to_hub(hub.repo, split="train")
    assert hfx.load(hub.url, split="train")["id"] == [7, 8]
    with pytest.raises(hfx.HfxError, match="'train' is foreign"):
        hfx.verify(hub.url)
    hfx.save(numbered(9, 11), hub.url, split="train", append=True)
    assert hub.rows() == {"train": span(7, 11), "test": [3, 4]}
    assert hfx.verify(hub.url).rows == 6


@pytest.mark.parametrize(
    ("token", "fault", "cause"),
    [
        ("hf_wrong_token", None, "token is missing or wrong"),
        (False, None, "needs a token"),
        (None, Fault("/(commit|preupload)/", 403, times=9), "no write access"),
    ],
)
def test_credentials_are_checked_before_any_row_is_read(hub, token, fault, cause):
    hfx.save(numbered(0, 3), hub.url)
    before = hub.contents()
    hub.server.faults += [fault] if fault else []
    with pytest.raises(hfx.HfxError, match=cause) as caught:
        hfx.save(stream(lambda: pytest.fail("a row was read")), hub.url, token=token)
    assert "hf_wrong_token" not in str(caught.value)
    assert hub.contents() == before


def test_someone_elses_namespace(hub):
    with pytest.raises(hfx.HfxError, match="no write access"):
        hfx.save(numbered(0, 3), "hf://datasets/someone/else")


def test_an_unreachable_hub(monkeypatch):
    monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{loopback.free_port()}")
    with pytest.raises(hfx.HfxError, match="cannot be reached"):
        hfx.save(numbered(0, 3), "hf://datasets/user/name")


def test_nothing_is_created_by_a_dry_run_a_bare_name_or_a_missing_source(
    hub, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    assert hfx.save(numbered(0, 3), hub.url, dry_run=True).rows == 3
    hfx.save(numbered(0, 3), hub.repo)
    with pytest.raises(hfx.HfxError, match="does not exist"):
        hfx.migrate(hub.url)
    assert (tmp_path / hub.repo / "README.md").exists()
    assert hub.repo not in hub.server.store.repos


def test_a_saved_folder_inside_a_repository(hub, tmp_path):
    numbered(0, 3).save_to_disk(tmp_path / "upload/inner")
    hub.upload(tmp_path / "upload")
    with pytest.raises(hfx.HfxError, match="only at the top"):
        hfx.migrate(f"{hub.url}/inner")
    hfx.migrate(f"{hub.url}/inner", hub.url)
    assert hub.rows() == {"train": span(0, 3)}


def test_a_new_version_shares_most_of_its_bytes(hub):
    generator = random.Random(0)
    texts = [generator.randbytes(500).hex() for _ in range(12_000)]
    versions = []
    for rows in (texts, ["a new first row", *texts]):
        hfx.save(Dataset.from_dict({"text": rows}), hub.url)
        versions.append(hub.read(hub.shards()[0]))
    old, new = versions
    probes = [new[start : start + 256] for start in range(0, len(new), len(new) // 50)]
    assert sum(probe in old for probe in probes) > 0.7 * len(probes)


def test_an_upload_leaves_the_lock_that_other_uploads_use(monkeypatch):
    """Older clients delete the lock of their progress bars if they had to make it."""
    bars = import_module("huggingface_hub.utils.tqdm").tqdm
    for owner in bars.__mro__:
        if "_lock" in vars(owner):
            monkeypatch.delattr(owner, "_lock")
    with compat.without_progress_bars():
        thread_map(str, [1], tqdm_class=bars)
        assert bars._lock

import copy
import json
import os
import tempfile
import traceback

import pytest
from datasets import Image, load_dataset

import hfx
from hfx.stores import remote
from tests.support import loopback, servers
from tests.support.checks import FIXTURES, assert_no_leftovers, hfx_command, numbered, span, splits
from tests.support.crashes import before_s3_calls, killed_after

needs_minio = pytest.mark.skipif(not servers.MINIO, reason="moto does not check credentials")


def uploads(s3):
    return s3.client.list_multipart_uploads(Bucket=s3.bucket).get("Uploads", [])


@pytest.fixture
def large(monkeypatch):
    """A shard that takes several parts."""
    monkeypatch.setattr(remote, "_PART_SIZE", 5 << 20)
    return numbered(0, 60, 400_000)


def test_storage_options_are_used_and_never_changed_or_written(s3, monkeypatch):
    options = {"key": loopback.KEY, "secret": loopback.SECRET}
    options["client_kwargs"] = {"endpoint_url": os.environ["AWS_ENDPOINT_URL"]}
    before = copy.deepcopy(options)
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{loopback.free_port()}")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not-this-one")
    export = hfx.save(numbered(0, 3), s3.url, storage_options=options)
    assert hfx.load(s3.url, split="train", storage_options={"s3": options})["id"] == span(0, 3)
    assert hfx.verify(s3.url, storage_options=options).rows == 3
    assert options == before
    shown = f"{export} {export._repr_html_()} {export.to_dict()} {s3.contents()}"
    assert loopback.SECRET not in shown
    assert loopback.KEY not in shown
    names = {"load_dataset": load_dataset, "storage_options": copy.deepcopy(options)}
    assert eval(export.load_call, names)["train"]["id"] == span(0, 3)


@pytest.mark.slow
def test_a_profile(s3, tmp_path):
    file = tmp_path / "credentials"
    file.write_text(
        f"[work]\naws_access_key_id={loopback.KEY}\naws_secret_access_key={loopback.SECRET}\n"
    )
    numbered(0, 3).save_to_disk(tmp_path / "saved")
    env = {name: value for name, value in os.environ.items() if "ACCESS_KEY" not in name}
    env["AWS_SHARED_CREDENTIALS_FILE"] = str(file)
    arguments = ["migrate", tmp_path / "saved", "--to", s3.url]
    assert "No credentials" in hfx_command(*arguments, env=env).stderr
    assert hfx_command(*arguments, "--storage-option", "profile=work", env=env).returncode == 0
    assert s3.rows() == {"train": span(0, 3)}


def test_a_missing_bucket_is_named_and_not_created(s3):
    with pytest.raises(hfx.HfxError, match=r"bucket of s3://no-such-bucket/x does not exist"):
        hfx.save(numbered(0, 3), "s3://no-such-bucket/x")
    assert "no-such-bucket" not in str(s3.client.list_buckets())


def test_an_unreachable_endpoint():
    options = {"endpoint_url": f"http://127.0.0.1:{loopback.free_port()}"}
    with pytest.raises(hfx.HfxError, match=r"endpoint .* cannot be reached"):
        hfx.save(numbered(0, 3), "s3://bucket/x", storage_options=options)


@needs_minio
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"key": loopback.KEY, "secret": "a-wrong-secret"}, "credentials .* are wrong"),
        ({"key": "a-wrong-key", "secret": "a-wrong-secret"}, "credentials .* are wrong"),
        ({"anon": True}, "denied.* s3:PutObject"),
    ],
)
def test_wrong_credentials_and_no_write_access(s3, options, cause):
    hfx.save(numbered(0, 3), s3.url)
    before = s3.contents()
    readable = {"Effect": "Allow", "Principal": "*", "Action": ["s3:GetObject", "s3:ListBucket"]}
    readable["Resource"] = [f"arn:aws:s3:::{s3.bucket}{end}" for end in ("", "/*")]
    policy = json.dumps({"Version": "2012-10-17", "Statement": [readable]})
    s3.client.put_bucket_policy(Bucket=s3.bucket, Policy=policy)
    with pytest.raises(hfx.HfxError, match=cause) as caught:
        hfx.save(numbered(3, 6), s3.url, storage_options=options)
    assert "a-wrong" not in "".join(traceback.format_exception(caught.value))
    assert s3.contents() == before


def test_a_failed_upload_leaves_no_partial_object(s3, large):
    def fail(operation, arguments):
        if operation == "UploadPart" and arguments["PartNumber"] == 2:
            raise RuntimeError("connection lost")

    with before_s3_calls(fail), pytest.raises(hfx.HfxError, match="connection lost"):
        hfx.save(large, s3.url)
    assert (s3.shards(), uploads(s3)) == ([], [])


def test_the_next_run_aborts_its_own_orphaned_uploads_only(s3, large):
    theirs = s3.client.create_multipart_upload(Bucket=s3.bucket, Key=f"{s3.prefix}video.mp4")
    with killed_after(1, s3, lambda operation: operation.startswith("UploadPart")):
        hfx.save(large, s3.url)
    assert len(uploads(s3)) == 2
    hfx.save(large, s3.url, verify=True)
    assert [upload["Key"] for upload in uploads(s3)] == [theirs["Key"]]
    assert_no_leftovers(s3)


def test_the_card_is_written_on_condition(s3):
    hfx.save(numbered(0, 3), s3.url)
    edits = [b"Edited at the last moment.\n"]

    def edit(operation, arguments):
        if operation == "PutObject" and arguments["Key"].endswith("README.md") and edits:
            s3.write({"README.md": s3.read("README.md") + edits.pop()})

    with before_s3_calls(edit):
        hfx.save(numbered(3, 6), s3.url)
    assert s3.read("README.md").endswith(b"Edited at the last moment.\n")
    assert s3.rows() == {"train": span(3, 6)}


def test_migrating_streams_and_keeps_few_shards_on_disk(s3, tmp_path, monkeypatch):
    numbered(0, 2000, 1000).save_to_disk(tmp_path / "saved", num_shards=3)
    s3.upload(tmp_path / "saved")
    opened, most, temporary = [], [], tempfile.TemporaryFile

    def watched(*arguments, **named):
        opened.append(temporary(*arguments, **named))
        most.append(sum(not file.closed for file in opened))
        return opened[-1]

    monkeypatch.setattr(tempfile, "TemporaryFile", watched)
    monkeypatch.setattr(tempfile, "tempdir", str(scratch := tmp_path / "scratch"))
    scratch.mkdir()
    export = hfx.migrate(s3.url, max_shard_size="40kB", num_proc=1)
    assert len(opened) == export.shards > 20
    assert max(most) <= 4
    assert not list(scratch.iterdir())
    assert s3.rows() == {"train": span(0, 2000)}


def test_an_old_directory_with_indices(s3):
    s3.upload(FIXTURES / "saved/1.2.1/train_test_split")
    hfx.migrate(s3.url)
    expected = json.loads((FIXTURES / "saved/1.2.1/train_test_split.expected.json").read_bytes())
    assert {name: split.to_list() for name, split in s3.load().items()} == expected["splits"]


def test_a_cut_remote_shard_is_refused(s3, tmp_path):
    numbered(0, 3000).save_to_disk(tmp_path / "saved")
    s3.upload(tmp_path / "saved")
    name = "data-00000-of-00001.arrow"
    s3.write({name: s3.read(name)[:-8]})
    before = s3.contents()
    with pytest.raises(hfx.HfxError, match=f"{name} is cut short"):
        hfx.migrate(s3.url)
    assert s3.contents() == before


def test_remote_rows_cannot_name_local_files(s3, tmp_path):

    (secret := tmp_path / "secret").write_bytes(b"private")
    data = numbered(0, 1).add_column("image", [str(secret)]).cast_column("image", Image())
    data.to_parquet(tmp_path / "source" / "train.parquet")
    s3.upload(tmp_path / "source")
    with pytest.raises(hfx.HfxError, match="media file"):
        hfx.convert(s3.url, tmp_path / "out")


@pytest.mark.slow
def test_recursive_on_a_prefix(s3, tmp_path):
    numbered(0, 3).save_to_disk(tmp_path / "all/a")
    splits(train=(3, 5), test=(5, 6)).save_to_disk(tmp_path / "all/deep/b")
    s3.upload(tmp_path / "all")
    result = hfx_command("migrate", "--recursive", s3.url, "--json")
    assert [each["rows"] for each in json.loads(result.stdout)["results"]] == [3, 3]
    assert hfx.load(f"{s3.url}/deep/b", split="test")["id"] == [5]


def test_another_tools_files_are_never_stale(s3, tmp_path):
    for start in (0, 5):
        numbered(start, start + 2).to_parquet(tmp_path / "source/train.parquet")
        s3.upload(tmp_path / "source")
        assert hfx.load(s3.url, split="train")["id"] == span(start, start + 2)


def test_any_other_fsspec_url():
    hfx.save(numbered(0, 3), "memory://hfx/test", verify=True)
    hfx.save(numbered(3, 9), "memory://hfx/test", num_shards=2)
    assert hfx.verify("memory://hfx/test").rows == 6
    stream = hfx.load("memory://hfx/test", split="train", streaming=True)
    assert [row["id"] for row in stream] == span(3, 9)


def test_a_password_in_a_url_is_not_shown():
    with pytest.raises(hfx.HfxError) as caught:
        hfx.verify(f"ftp://me:hunter2@127.0.0.1:{loopback.free_port()}/data")
    assert "hunter2" not in str(caught.value)

"""S3 with few rights, with a paying requester, and with writers that collide."""

import json
from contextlib import contextmanager

import pytest
from botocore.exceptions import ClientError

import hfx
from hfx.common.options import Access
from hfx.format.names import CARD
from hfx.stores import open_store
from hfx.stores.base import Change, Removal, Swap
from tests.support import servers
from tests.support.checks import assert_no_leftovers, ids, jsonl, numbered, parquet_bytes, span
from tests.support.crashes import before_s3_calls

GET, LIST, PUT, DELETE = "s3:GetObject", "s3:ListBucket", "s3:PutObject", "s3:DeleteObject"
NEEDS = {"Get": GET, "Head": GET, "ListObjects": LIST, "Put": PUT, "Delete": DELETE}


def refusal(code, operation):
    return ClientError({"Error": {"Code": code, "Message": code}}, operation)


@contextmanager
def only(s3, *rights):
    """Yield options with these rights. moto checks none, so there the client is refused for it."""
    if servers.MINIO:
        allowed = {"Effect": "Allow", "Principal": "*", "Action": rights}
        ends = ("", "/*") if LIST in rights else ("/*",)
        allowed["Resource"] = [f"arn:aws:s3:::{s3.bucket}{end}" for end in ends]
        policy = json.dumps({"Version": "2012-10-17", "Statement": [allowed]})
        s3.client.put_bucket_policy(Bucket=s3.bucket, Policy=policy)
        yield {"anon": True}
        return

    def check(operation, arguments):
        needed = next((v for start, v in NEEDS.items() if operation.startswith(start)), None)
        is_missing = needed == GET and arguments["Key"].removeprefix(s3.prefix) not in s3.names()
        if needed not in rights or (is_missing and LIST not in rights):
            raise refusal("403" if operation == "HeadObject" else "AccessDenied", operation)

    with before_s3_calls(check):
        yield {}


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.parquet"])
def test_a_named_file_needs_only_the_right_to_get_it(s3, out, name):
    data = numbered(0, 3)
    s3.write({"rows.jsonl": jsonl(data), "rows.parquet": parquet_bytes(data)})
    with only(s3, GET) as options:
        hfx.convert(f"{s3.url}/{name}", out, storage_options=options)
        assert hfx.inspect(f"{s3.url}/{name}", storage_options=options).splits
        if name.endswith(".parquet"):
            opened = hfx.load_from_disk(f"{s3.url}/{name}", None, options, split="train")
            assert opened[2]["id"] == 2
        assert open_store(s3.url, Access(options)).read(CARD) is None
    assert ids(out) == {"train": span(0, 3)}


@pytest.mark.parametrize(("has", "lacks"), [([GET], LIST), ([LIST], GET), ([GET, LIST], PUT)])
def test_the_missing_right_is_named(s3, has, lacks):
    hfx.save(numbered(0, 3), s3.url)
    before = s3.contents()
    with only(s3, *has) as options, pytest.raises(hfx.HfxError, match=f"need the right {lacks} "):
        hfx.save(numbered(3, 6), s3.url, storage_options=options)
    assert s3.contents() == before


def test_a_refused_removal_names_its_right(s3):
    s3.write({"old": b""})
    with only(s3, GET, LIST, PUT) as options, pytest.raises(hfx.HfxError, match=DELETE):
        open_store(s3.url, Access(options)).commit(Change("", removals=[[Removal("old")]]))


def test_every_request_says_that_the_requester_pays(s3):
    options, unpaid, seen = {"requester_pays": True}, set(), set()

    def watch(operation, arguments):
        (seen if arguments.get("RequestPayer") == "requester" else unpaid).add(operation)

    with before_s3_calls(watch):
        for start in (0, 3):
            hfx.save(numbered(start, start + 3), s3.url, storage_options=options, verify=True)
        assert hfx.load(s3.url, split="train", storage_options=options)["id"] == span(3, 6)
    assert not unpaid
    assert seen >= {"ListObjectsV2", "HeadObject", "GetObject", "PutObject", "DeleteObject"}


@pytest.mark.parametrize("code", ["ConditionalRequestConflict", "OperationAborted"])
def test_requests_that_collide_are_repeated(s3, code):
    s3.write({CARD: b"old", "gone": b""})
    left = {"PutObject": 12, "DeleteObject": 2}

    def collide(operation, arguments):
        if left.get(operation):
            left[operation] -= 1
            raise refusal(code, operation)

    change = Change("", swap=Swap(CARD, b"old", b"new"), removals=[[Removal("gone")]])
    with before_s3_calls(collide):
        open_store(s3.url, Access()).commit(change)
    assert s3.contents() == {CARD: b"new"}


def test_without_the_right_to_delete_a_write_succeeds_and_warns(s3):
    hfx.save(numbered(0, 3), s3.url)
    with only(s3, GET, LIST, PUT) as options:
        for start, append in ((3, False), (6, True)):
            with pytest.warns(UserWarning, match=DELETE):
                hfx.save(numbered(start, start + 3), s3.url, append=append, storage_options=options)
        assert hfx.verify(s3.url, storage_options=options).rows == 6
    assert s3.rows() == {"train": span(3, 9)}
    hfx.save(numbered(9, 12), s3.url, append=True)
    assert s3.rows() == {"train": span(3, 12)}
    assert_no_leftovers(s3)


def test_without_the_right_to_delete_a_migration_can_be_finished_later(s3, out):
    numbered(0, 3).save_to_disk(out)
    s3.upload(out)
    with (
        only(s3, GET, LIST, PUT) as options,
        pytest.raises(hfx.HfxError, match=f"data is in place.*{DELETE}"),
    ):
        hfx.migrate(s3.url, storage_options=options)
    assert hfx.load(s3.url, split="train")["id"] == span(0, 3)
    hfx.migrate(s3.url)
    assert s3.rows() == {"train": span(0, 3)}
    assert_no_leftovers(s3)

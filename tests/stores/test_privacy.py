"""Nothing becomes more public than the user asked for, or than its source was."""

import os
import stat

import pytest

import hfx
from hfx.common.options import Access
from hfx.stores import open_store
from hfx.stores.base import Change, File
from tests.support.checks import jsonl, numbered


@pytest.fixture(params=["hub", "bucket"])
def on_hub(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("private", [None, True, False])
def test_a_new_place_on_the_hub_is_private_unless_told_otherwise(on_hub, private):
    planned = hfx.save(numbered(0, 3), on_hub.url, private=private, dry_run=True)
    export = hfx.save(numbered(0, 3), on_hub.url, private=private)
    expected = private is not False
    assert on_hub.is_private() == expected
    assert ("would be created as private. To publish" in " ".join(planned.notes)) == expected
    assert ("was created as private. To publish" in " ".join(export.notes)) == expected


@pytest.mark.parametrize("dry_run", [False, True])
def test_private_rows_never_go_to_a_public_place(on_hub, dry_run):
    on_hub.write({"README.md": b"public"})
    on_hub.server.requests.clear()
    with pytest.raises(hfx.HfxError, match="is public"):
        hfx.save(numbered(0, 3), on_hub.url, private=True, dry_run=dry_run)
    assert {method for method, _, _ in on_hub.server.requests} == {"GET"}


def test_a_place_that_exists_keeps_its_visibility(on_hub):
    hfx.save(numbered(0, 3), on_hub.url)
    assert "private" not in str(hfx.save(numbered(3, 6), on_hub.url).notes)
    assert "stays private" in str(hfx.save(numbered(6, 9), on_hub.url, private=False).notes)
    assert on_hub.is_private()
    (public := on_hub.fresh()).write({"README.md": b"public"})
    hfx.save(numbered(0, 3), public.url)
    assert not public.is_private()


def mode_after(folder):
    """The mode of a file that is written as private as all those in `folder`."""
    source, out = (open_store(path, Access()) for path in (folder, folder.with_name("out")))
    files = [File(source, name, info) for name, info in source.files().items()]
    out.as_private_as(files).commit(Change("", {"new": b""}))
    return stat.S_IMODE(os.stat(out.locate("new")).st_mode)


@pytest.fixture
def corpus(local):
    umask = os.umask(0o022)
    local.write({f"part/{number}.jsonl": jsonl([{"id": number}]) for number in range(150)})
    yield local.root
    os.umask(umask)


@pytest.mark.parametrize(
    ("name", "mode", "expected"),
    [
        ("part/0.jsonl", 0o644, 0o644),
        ("part/0.jsonl", 0o600, 0o600),
        ("part/149.jsonl", 0o640, 0o640),
        ("part", 0o750, 0o640),
        ("part", 0o744, 0o600),
        ("", 0o700, 0o600),
    ],
)
def test_the_strictest_source_or_folder_decides(corpus, name, mode, expected):
    (corpus / name).chmod(mode)
    assert mode_after(corpus) == expected


def test_a_link_is_as_private_as_the_folder_that_it_points_into(corpus, tmp_path):
    (tmp_path / "closed").mkdir(0o700)
    (tmp_path / "closed/rows.jsonl").touch()
    (corpus / "link.jsonl").symlink_to(tmp_path / "closed/rows.jsonl")
    assert mode_after(corpus) == 0o600


def test_what_one_group_may_read_is_not_opened_to_another(corpus):
    (corpus / "part").chmod(0o750)
    try:
        os.chown(corpus / "part", -1, max({*os.getgroups(), 1} - {os.getegid()}))
    except PermissionError:
        pytest.skip("this user has only one group")
    assert mode_after(corpus) == 0o600

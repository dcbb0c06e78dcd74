"""Plain text: each line is a row."""

import bz2
import gzip

import pytest
import xxhash
from datasets import load_dataset

import hfx
from hfx.common.options import Access
from hfx.sources.base import ReadContext
from hfx.sources.files import files_source
from hfx.sources.formats import Request
from hfx.sources.lines import content_of
from tests.support.inputs import converted, inspected, rejects, written

TEXT = '007\n\n  "é", x \t\r\nNA\u2028\x0c\rlast'.encode()
LINES = ["007", "", '  "é", x \t', "NA\u2028\x0c", "last"]


def test_the_rows_are_those_of_stock(tmp_path):
    assert converted(tmp_path, {"a.txt": TEXT}).to_pydict() == {"text": LINES}
    assert load_dataset(str(tmp_path / "in"), split="train")[:] == {"text": LINES}
    assert inspected(tmp_path / "in")["splits"][0]["features"] == {"text": "string"}


@pytest.mark.parametrize("end", [b"", b"\n", b"\r\n", b"\r"])
def test_a_mark_an_archive_and_the_blocks_change_nothing(tmp_path, end):
    written(tmp_path, {"a.txt.gz": gzip.compress(b"\xef\xbb\xbf" + TEXT + end)})
    (split,) = files_source(tmp_path, Request(), Access(), None).splits
    for size in range(1, 30):
        *batches, _ = split.parts[0].batches(ReadContext(split.types.schema, batch_bytes=size))
        assert [line for each in batches for line in each.table["text"].to_pylist()] == LINES


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"a\r\n\xe9\n", ", line 2: it is not UTF-8"),
        ("a\nb".encode("utf-16")[:-1], ", line 2: it is cut short, or in another encoding"),
        (gzip.compress(b"a\n" * 9)[:-4], r", line \d+: the archive is cut short"),
        (b"", " is empty"),
    ],
)
def test_bad_input_is_named_with_its_line(tmp_path, data, message):
    with pytest.raises(hfx.HfxError, match=rf"a\.txt{message}"):
        converted(tmp_path, {"a.txt": data})


@pytest.mark.parametrize("name", ["a.txt", "a.csv", "a.jsonl"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress, bz2.compress])
def test_the_last_batch_has_the_digest_of_the_inflated_bytes(tmp_path, name, pack):
    data = b'\xef\xbb\xbf{"a":null}\n' + b"".join(b'{"a":%d}\n' % n for n in range(40_000))
    (split,) = files_source(written(tmp_path, {name: pack(data)}), Request(), Access(), None).splits
    (part,) = split.parts
    *batches, last = part.batches(ReadContext(split.types.schema, split.types, batch_bytes=1 << 17))
    assert last.content == content_of(part.file) == xxhash.xxh3_128_hexdigest(data)
    assert content_of(part.file, 300_000) == xxhash.xxh3_128_hexdigest(data[:300_000])
    assert sum(each.weight for each in (*batches, last)) == part.weight


FORMATS = {
    "a.txt": "{}\n",
    "a.csv": "text\n{}\n",
    "a.jsonl": '{{"text": "{}"}}\n',
    "a.json": '[\n"{}"]',
}


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    ("word", "encoding"), [("Köln", "cp1252"), ("表", "shift_jis"), ("é", "utf-16-be")]
)
def test_an_encoding_is_named_and_never_guessed(tmp_path, name, word, encoding):
    files = {name: FORMATS[name].format(word).encode(encoding)}
    with pytest.raises(hfx.HfxError, match=r"line \d: .*encoding=") as caught:
        converted(tmp_path, files)
    assert "skip" not in str(caught.value)
    assert converted(tmp_path, files, encoding=encoding).to_pydict() == {"text": [word]}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_byte_order_mark_decides_by_itself(tmp_path, encoding):
    files = {"1.txt": "\ufeffé\n".encode(encoding), "2.txt": "ö\n".encode("cp1252")}
    assert converted(tmp_path, files, encoding="cp1252").to_pydict() == {"text": ["é", "ö"]}


@pytest.mark.parametrize(
    ("encoding", "cause"),
    [
        ("ascii", "line 2: .*another encoding"),
        ("utf-16", "another encoding"),
        ("hex", "none"),
        (8, "none"),
    ],
)
def test_a_wrong_encoding_is_refused(tmp_path, encoding, cause):
    with pytest.raises(hfx.HfxError, match=cause):
        converted(tmp_path, {"a.txt": "a\né\n\n".encode()}, encoding=encoding)


@pytest.mark.parametrize("name", ["a.txt", "a.csv", "a.jsonl"])
@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_very_short_lines_come_in_small_blocks(tmp_path, name, end):
    """Each takes memory of its own, however short it is."""
    row = FORMATS[name].format("x")
    written(tmp_path, {name: (row + end * 1_500_000 + row.removeprefix("text\n")).encode()})
    (split,) = files_source(tmp_path, Request(), Access(), None).splits
    batches = list(split.parts[0].batches(ReadContext(split.types.schema, split.types)))
    texts = [each.table["text"] for each in batches if len(each.table)]
    assert len(batches) > 3
    assert max(map(len, texts)) <= 1 << 19
    assert sum(map(len, texts)) == (1_500_002 if name == "a.txt" else 2)


def test_bad_lines_can_be_set_aside(tmp_path, out):
    with pytest.warns(UserWarning, match="1 bad line"):
        table = converted(tmp_path, {"a.txt": b"a\n\xe9\nb\n"}, on_error="skip")
    assert (table["text"].to_pylist(), rejects(out)[0]["line"]) == (["a", "b"], 2)

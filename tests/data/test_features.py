"""Promise 1 for every kind of feature."""

import datetime
import io
from decimal import Decimal

import datasets
import numpy as np
import PIL.Image
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import (
    Array2D,
    Array3D,
    Array5D,
    Audio,
    ClassLabel,
    Dataset,
    Features,
    Image,
    LargeList,
    TranslationVariableLanguages,
    Value,
    load_dataset,
)
from hypothesis import given, settings
from hypothesis import strategies as st

import hfx
from hfx.data.batches import Batches, FlatTable
from tests.support.checks import assert_same, png, shards, stream, values
from tests.support.features import dataset_of, features_and_row, has_dtype, list_of

MEDIA = [
    getattr(datasets, name)
    for name in ("Image", "Audio", "Video", "Pdf", "Nifti", "Mesh", "BioSequence", "BioStructure")
    if hasattr(datasets, name)
]


@pytest.mark.slow
@settings(max_examples=150)
@given(st.data())
def test_random_nested_features(tmp_path_factory, data):
    features, row = data.draw(features_and_row())
    rows = data.draw(st.lists(row, min_size=1, max_size=6))
    order = data.draw(st.none() | st.lists(st.integers(0, len(rows) - 1), min_size=1, max_size=6))
    dataset, out = dataset_of(features, rows), tmp_path_factory.mktemp("random")
    chosen = dataset if order is None else dataset.select(order, new_fingerprint="chosen")
    hfx.save(chosen, out, verify=True, num_shards=min(2, len(chosen)))
    assert_same(out, dataset if order is None else dataset_of(features, [rows[n] for n in order]))


LABEL = ClassLabel(names=["a", "b"])
CASES = {
    "units beside a label": (
        {
            "s": {
                "t": Value("timestamp[s]"),
                "c": Value("time32[s]"),
                "d": Value("date64"),
                "label": LABEL,
            }
        },
        {"s": {"t": 1, "c": 2, "d": 86_400_123, "label": 1}},
    ),
    "negative scale": ({"d": Value("decimal128(38, -3)")}, {"d": Decimal("12E3")}),
    "a view in a struct": (
        {"s": {"v": Value("string_view")}},
        {"s": {"v": "long enough not to be inlined"}},
    ),
    "named _type": (
        {"_type": Value("string"), "s": {"_type": list_of(LABEL)}},
        {"_type": "List", "s": {"_type": [0]}},
    ),
    "a null list of fixed length": ({"v": list_of(Value("float32"), 2)}, {"v": None}),
    "labels that YAML would read otherwise": (
        {"l": ClassLabel(names=["\x85z", "no", "1", "null", "\n---\n", " ", "\U0001f600"])},
        {"l": 0},
    ),
    "arrays": (
        {"a": Array3D((1, 1, 2), "uint8"), "b": Array5D((None, 1, 1, 1, 1), "bool")},
        {"a": [[[1, 2]]], "b": None},
    ),
    "languages": (
        {"t": TranslationVariableLanguages(["de", "en"])},
        {"t": {"language": ["de"], "translation": ["ja"]}},
    ),
    "media settings": (
        {"a": Audio(sampling_rate=8000, decode=False), "i": Image(mode="L", decode=False)},
        {"a": {"bytes": b"a", "path": "deep/a.wav"}, "i": None},
    ),
    "odd column names": (
        {name: Value("int8") for name in ("", " ", "a.b", "self", "1", "a\nb")},
        dict.fromkeys(("", " ", "a.b", "self", "1", "a\nb"), 1),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_what_plain_parquet_would_change(out, case):
    if case == "a view in a struct" and not has_dtype("string_view"):
        pytest.skip("this release of datasets has no views")
    features, row = CASES[case]
    dataset = dataset_of(features, [row, row])
    hfx.save(dataset, out, verify=True)
    assert_same(out, dataset)


def test_a_list_in_brackets_comes_back_in_the_usual_spelling(out):
    rows = [{"v": [0, 1]}, {"v": []}]
    hfx.save(dataset_of({"v": [LABEL]}, rows), out, verify=True)
    assert_same(out, dataset_of({"v": list_of(LABEL)}, rows))


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        (pa.table({"s": [{}]}), "'s'.* struct without fields"),
        (pa.table({"s": [[{"x": {}}]]}), r"'s\[\].x'"),
        (pa.table({}), "no columns"),
        *(
            (pa.table({name: [1]}), name)
            for name in ("__filename", "__fragment_index", "__batch_index")
        ),
        (pa.table({"d": pa.array([None], pa.decimal256(76, -1))}), "76 digits"),
    ],
)
def test_what_parquet_cannot_hold_is_refused_before_anything_is_written(out, table, cause):
    with pytest.raises(hfx.HfxError, match=cause):
        hfx.save(Dataset(table, fingerprint="fixed"), out)
    assert not out.exists()


@pytest.mark.parametrize("kind", MEDIA)
def test_media_by_path_is_embedded_at_any_depth(out, tmp_path, kind):
    (file := tmp_path / "file.bin").write_bytes(b"\x89 on disk")
    media = kind(decode=False)
    features = {
        "top": media,
        "deep": list_of({"pair": list_of(media, 2)}),
        "large": LargeList(media),
    }

    def rows(by_path):
        inside = {"bytes": b"inside", "path": "keeps/its/path"}
        row = {
            "top": by_path,
            "deep": [None, {"pair": [inside, by_path]}],
            "large": [None, by_path],
        }
        return [dict.fromkeys(features), row, {**row, "top": None}]

    hfx.save(dataset_of(features, rows({"bytes": None, "path": str(file)})), out, verify=True)
    file.unlink()
    loaded = load_dataset(str(out), split="train")
    assert values(loaded) == values(
        dataset_of(features, rows({"bytes": b"\x89 on disk", "path": "file.bin"}))
    )


def test_a_missing_media_file_is_named(out, tmp_path):
    data = Dataset.from_dict({"image": [str(tmp_path / "gone.png")]}).cast_column("image", Image())
    with pytest.raises(hfx.HfxError, match=r"'image' names the media file .*gone\.png"):
        hfx.save(data, out)
    assert not out.exists()


def test_defaults_of_the_encoding(out):
    rows = range(300)
    columns = {"image": [png(n) for n in rows], "text": [f"{n} " * 200 for n in rows]}
    columns |= {"id": list(rows), "language": ["de", "fr"] * 150}
    hfx.save(Dataset.from_dict(columns).cast_column("image", Image()), out)
    group = pq.read_metadata(shards(out)[0]).row_group(0)
    found = {
        chunk.path_in_schema: (chunk.compression, chunk.has_dictionary_page, chunk.is_stats_set)
        for chunk in map(group.column, range(group.num_columns))
    }
    assert found["image.bytes"] == ("UNCOMPRESSED", False, False)
    assert found["text"] == ("ZSTD", False, False)
    assert found["id"] == ("ZSTD", False, True)
    assert found["language"] == ("ZSTD", True, True)
    assert all(group.column(n).has_offset_index for n in range(group.num_columns))


# Streams without features.


def test_late_keys_and_nulls_widen_a_stream(out):
    rows = [{"id": 0, "note": None, "tags": [], "head": {"a": 1}}] * 1500
    rows += [{"head": {"b": "x"}, "note": "late", "tags": ["t"], "day": datetime.date(2020, 1, 2)}]
    hfx.save(stream(lambda: rows), out, verify=True)
    assert load_dataset(str(out), split="train")[-2:] == {
        "id": [0, None],
        "note": [None, "late"],
        "tags": [[], ["t"]],
        "head": [{"a": 1, "b": None}, {"a": None, "b": "x"}],
        "day": [None, datetime.date(2020, 1, 2)],
    }


def test_a_key_that_the_given_features_lack_is_not_dropped(out):
    with pytest.raises(hfx.HfxError, match="row 1, the key 'y' is not in the features"):
        hfx.save(stream(lambda: [{"x": 1}, {"x": 2, "y": 3}], Features(x=Value("int8"))), out)


def test_numpy_and_decoded_images_in_a_stream(out):
    PIL.Image.open(io.BytesIO(png(0, 32))).save(jpeg := io.BytesIO(), "JPEG")
    image, matrix = PIL.Image.open(jpeg), np.arange(4, dtype="float32").reshape(2, 2)
    hfx.save(stream(lambda: [{"image": image, "m": matrix, "n": np.int8(1)}] * 2), out)
    loaded = load_dataset(str(out), split="train")
    assert loaded.features == Features(
        image=Image(), m=list_of(list_of(Value("float32"))), n=Value("int8")
    )
    assert loaded[1]["image"].tobytes() == image.tobytes()
    assert loaded[1]["m"] == matrix.tolist()


def test_a_typed_stream_keeps_its_media_bytes_and_labels(out, tmp_path):
    (file := tmp_path / "a.png").write_bytes(png(1))
    features = Features(image=Image(), label=LABEL, m=Array2D((1, 2), "int8"))
    row = {"image": str(file), "label": "b", "m": np.array([[1, 2]])}
    hfx.save(stream(lambda: [row], features), out, verify=True)
    hfx.save(load_dataset(str(out), split="train", streaming=True), out)
    loaded = load_dataset(str(out), split="train")
    assert loaded.features == features
    assert values(loaded) == {
        "image": [{"bytes": png(1), "path": "a.png"}],
        "label": [1],
        "m": [[[1, 2]]],
    }


_FLAT_VALUES = {
    pa.string(): st.text(max_size=30),
    pa.large_string(): st.text(max_size=3),
    pa.binary(): st.binary(min_size=11, max_size=14),
    pa.large_binary(): st.binary(max_size=30),
    pa.bool_(): st.booleans(),
    pa.float32(): st.floats(width=32),
}


@settings(max_examples=200)
@given(st.data())
def test_scattered_rows_of_flat_columns(data):
    """Short values lie inside a view, and longer ones in the buffer of their own batch."""
    arrow_type = data.draw(st.sampled_from(list(_FLAT_VALUES)))
    chunk = st.lists(st.none() | _FLAT_VALUES[arrow_type], min_size=2, max_size=20)
    chunks = [pa.array(each, arrow_type)[1:] for each in data.draw(st.lists(chunk, min_size=1))]
    table = pa.table({"x": pa.chunked_array(chunks)})
    rows = np.array(data.draw(st.lists(st.integers(0, len(table) - 1), min_size=1)))
    assert FlatTable.can_hold(table)
    (taken := FlatTable(table).take(rows)).validate(full=True)
    assert values(taken) == values(table.take(rows))
    assert values(Batches(table.to_batches(), table.schema).take(rows)) == values(taken)


@pytest.mark.skipif(not has_dtype("string_view"), reason="This release has no views.")
def test_a_null_among_lists_of_fixed_length_with_views_and_media(out):
    item = {"image": Image(decode=False), "text": Value("string_view")}
    features = Features(x=list_of([item], 2))
    rows = [[[{"image": None, "text": text}] for text in "ab"], None] * 2
    table = pa.table({"x": rows}, schema=features.arrow_schema)
    hfx.save(Dataset(table, fingerprint="x"), out, verify=True)
    assert load_dataset(str(out), split="train").data["x"].to_pylist() == rows

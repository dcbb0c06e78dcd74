"""`hfx.map` gives what `filter`, `map` and `hfx.save` give."""

import asyncio
import datetime
import io
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from datasets import Array2D, ClassLabel, Dataset, DatasetDict, Features, Image, Sequence, Value
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from PIL import Image as Pillow

import hfx
from hfx.data.compat import HAS_JSON_FEATURE
from hfx.pipeline import write
from tests.support.checks import assert_same, ids, numbered, png, span, splits, values

FEATURES = Features(
    id=Value("int64"),
    text=Value("string"),
    label=ClassLabel(names=["a", "b", "c"]),
    score=Value("float32"),
    tags=Sequence(Value("int16")),
    meta={"at": Value("timestamp[s]"), "n": Value("int8")},
)


def table_of(count):
    rows = [
        {
            "id": n,
            "text": None if n % 11 == 10 else f"{n} " * (n % 5),
            "label": n % 3,
            "score": n / 7,
            "tags": [n] * (n % 3),
            "meta": {"at": datetime.datetime(2020, 1, 1 + n % 28), "n": n % 100},
        }
        for n in range(count)
    ]
    return Dataset(pa.Table.from_pylist(rows, FEATURES.arrow_schema))


def in_place(row):
    row["tags"].append(7)
    row["extra"] = row.pop("score")
    return row


def packed(batch):
    return {"ids": [batch["id"][at : at + 3] for at in range(0, len(batch["id"]), 3)]}


def without_some_batches(batch):
    is_dropped = batch["id"][0] % 3 == 1
    return {name: [] if is_dropped else list(cells) for name, cells in batch.items()}


ALL = list(FEATURES)
MAPS = [
    (None, {}),
    (None, {"remove_columns": ["text"]}),
    (lambda row: None, {}),
    (lambda row: {"size": len(row["text"] or "")}, {}),
    (lambda row: {"label": 0 if row["id"] == 7 else row["label"]}, {}),
    (lambda row: {"label": "c"}, {}),
    (lambda row: {"score": row["score"] * 0.1, "tags": [*row["tags"], 1]}, {}),
    (lambda row: {**row, "id": str(row["id"]) + "x"}, {}),
    (lambda row: {"id": row["id"] + 0.5}, {"remove_columns": "meta"}),
    (lambda row: row | {"a": 1}, {}),
    (in_place, {}),
    (lambda row, n, add: {"n": n + add}, {"with_indices": True, "fn_kwargs": {"add": 2}}),
    (lambda n, text: {"both": f"{n}{text}"}, {"input_columns": ["id", "text"]}),
    (lambda n: {"text": "new"} if n % 4 == 1 else {}, {"input_columns": "id"}),
    (
        lambda row: {"input_ids": [row["id"]] * 3, "attention_mask": [1] * 3},
        {"remove_columns": ALL},
    ),
    (lambda batch: {"first": [batch["id"][0]] * len(batch["id"])}, {"batched": True}),
    (lambda batch, at: {"at": np.array(at) * 0.5}, {"batched": True, "with_indices": True}),
    (lambda batch: batch, {"batched": True, "remove_columns": ["tags"]}),
    (lambda batch: {k: v[::-2] for k, v in batch.items()}, {"batched": True}),
    (lambda batch: {k: v[::-1] for k, v in batch.items()}, {"batched": True}),
    (lambda n: {"label": [k % 2 for k in n]}, {"batched": True, "input_columns": "id"}),
    (packed, {"batched": True, "remove_columns": ALL}),
    (
        lambda row: {"kind": "yes", "id": row["id"]},
        {
            "remove_columns": ALL[1:],
            "features": Features(id=Value("int32"), kind=ClassLabel(names=["no", "yes"])),
        },
    ),
    (without_some_batches, {"batched": True}),
    (lambda b: without_some_batches(b) if b["id"][0] % 3 == 1 else {}, {"batched": True}),
    (lambda b: without_some_batches({**b, "n": b["id"]}), {"batched": True}),
]


def predicate_for(options, is_kept):
    names, is_batched = options.get("input_columns"), options.get("batched")

    def predicate(first, *others):
        numbers = first if names else first["id"]
        return list(map(is_kept, numbers)) if is_batched else is_kept(numbers)

    return predicate


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Split 'train' has too few rows for num_shards")
@settings(max_examples=100)
@given(st.data())
def test_any_map_of_any_rows(tmp_path_factory, data):
    folder, draw = tmp_path_factory.mktemp("map"), data.draw
    count, (function, options) = draw(st.integers(12, 150)), draw(st.sampled_from(MAPS))
    options = {**options, "batch_size": draw(st.sampled_from([1, 4, 25, 1000, None]))}
    is_kept = draw(st.sampled_from([None, None, lambda n: n != 9, lambda n: n % 20 < 5]))
    view = draw(
        st.sampled_from(
            [lambda d: d, lambda d: d, lambda d: d.shuffle(1), lambda d: d.select(range(3, count))]
        )
    )
    expected = view(whole := table_of(count))
    hfx.save(whole, folder / "in", num_shards=draw(st.integers(1, 5)))
    opened = draw(st.sampled_from([whole, *[hfx.load_from_disk(folder / "in")] * 3]))
    predicate = is_kept and predicate_for(options, is_kept)
    if predicate:
        shared = ("batched", "batch_size", "with_indices", "input_columns")
        expected = expected.filter(predicate, **{k: v for k, v in options.items() if k in shared})
    expected = expected.map(function, **options)
    assume(len(expected))
    how = draw(
        st.sampled_from([{}, {"max_shard_size": "6kB"}, {"verify": True}, {"num_shards": 2}])
    )
    dest = folder / draw(st.sampled_from(["in", "out"]))

    with ThreadPoolExecutor(3) as threads, mock.patch.object(write, "_WORTH_COPYING", 0):
        where = draw(st.sampled_from([{}, {}, {"executor": threads}]))
        arguments = {**options, **how, **where, "filter": predicate, "overwrite": True}
        hfx.map(view(opened), function, dest, **arguments)

    result = hfx.load_from_disk(dest)
    assert (result.column_names, result.features) == (expected.column_names, expected.features)
    assert values(result) == values(expected)


@pytest.mark.parametrize(("function", "options"), MAPS)
@pytest.mark.parametrize("batch_size", [1, 5])
def test_each_map_in_small_batches(out, function, options, batch_size):
    hfx.map(data := table_of(40), function, out, batch_size=batch_size, **options)
    expected = data.map(function, batch_size=batch_size, **options)
    assert values(hfx.load_from_disk(out)) == values(expected)


@pytest.mark.parametrize(("function", "options"), [MAPS[n] for n in (0, 10, 13, 14, 21)])
def test_processes_give_the_same_and_stock_loads_it(tmp_path, out, function, options):
    hfx.save(whole := table_of(300), tmp_path / "in", num_shards=3)
    hfx.map(tmp_path / "in", function, out, num_proc=2, batch_size=7, **options)
    assert_same(out, whole.map(function, batch_size=7, **options))


@pytest.mark.parametrize(
    ("format", "function"),
    [
        ("numpy", lambda batch: {"twice": batch["id"] * 2}),
        ("arrow", lambda table: table.append_column("twice", pc.multiply(table["id"], 2))),
        ("pandas", lambda frame: frame[frame["id"] > 2].reset_index(drop=True)[["id"]]),
    ],
)
@pytest.mark.parametrize("batched", [False, True])
def test_the_function_sees_the_format(out, format, function, batched):
    data = table_of(30).select(range(3, 30)).remove_columns("meta").with_format(format)
    hfx.map(data, function, out, batched=batched, batch_size=8)
    result, expected = hfx.load_from_disk(out), data.map(function, batched=batched, batch_size=8)
    assert (result.format["type"], result.features) == (format, expected.features)
    assert values(result) == values(expected)


def test_in_this_process_each_batch_comes_once_and_in_order(out):
    hfx.save(numbered(0, 100), out, num_shards=7)
    seen = []

    def noted(batch):
        seen.append(batch["id"])
        return {"call": [len(seen)] * len(batch["id"])}

    hfx.map(out, noted, out, batched=True, batch_size=30)
    assert seen == [span(0, 30), span(30, 60), span(60, 90), span(90, 100)]
    assert list(hfx.load_from_disk(out)["call"]) == [1 + n // 30 for n in range(100)]


def test_coroutines_are_awaited_together(out):
    everybody = asyncio.Barrier(20) if hasattr(asyncio, "Barrier") else None

    async def answered(row):
        await (everybody.wait() if everybody else asyncio.sleep(0.01))
        return {"twice": 2 * row["id"]}

    async def is_even(row):
        return row["id"] % 2 == 0

    hfx.map(numbered(0, 40), answered, out, filter=is_even)
    assert list(hfx.load_from_disk(out)["twice"]) == list(range(0, 80, 4))


@pytest.mark.parametrize("options", [{}, {"max_shard_size": "8kB"}, {"num_proc": 2}])
def test_late_values_widen_the_features_without_another_call(tmp_path, out, options):
    def late(row):
        with open(tmp_path / "calls", "ab") as calls:
            calls.write(b".")
        if row["id"] < 590:
            return {"a": None, "b": 1, "c": {"x": []}, "input_ids": [1], "text": None}
        return {
            "a": "x",
            "b": 0.5,
            "c": {"x": [1], "y": 2},
            "input_ids": [2**40],
            "text": 1,
            "d": 3,
        }

    hfx.map(numbered(0, 600, 200), late, out, **options)
    assert (tmp_path / "calls").stat().st_size == 600
    result = datasets.load_dataset(str(out), split="train")
    early = {"a": None, "b": 1.0, "c": {"x": [], "y": None}, "input_ids": [1], "text": None}
    assert result[0] == {"id": 0, **early, "d": None}
    assert result[599] == {"id": 599, **late({"id": 599})}


def test_a_value_that_does_not_fit_its_column_is_not_forced(out):
    def function(row):
        is_late = row["id"] == 99
        return {"label": 7 if is_late else row["label"], "id": "007", "tags": [70_000 * is_late]}

    hfx.map(table_of(100), function, out)
    result = hfx.load_from_disk(out)
    assert (result[99]["label"], result[99]["id"], result[99]["tags"]) == (7, "007", [70_000])
    assert result.features["label"] == Value("int64")


@pytest.mark.parametrize("is_given", [False, True])
def test_lists_of_integers_keep_a_fixed_length(out, is_given):
    features = Features(x=Sequence(Value("int32"), length=3))
    data = Dataset.from_dict({"x": [[1, 2, 3]]}, features)
    hfx.map(data, lambda row: {"x": [4, 5, 6]}, out, features=features if is_given else None)
    result = hfx.load_from_disk(out)
    assert (result.features, result[0]) == (features, {"x": [4, 5, 6]})


@pytest.mark.skipif(not HAS_JSON_FEATURE, reason="needs Json")
@pytest.mark.parametrize("other", [True, np.True_])
def test_a_bool_among_integers_stays_one(out, other):
    hfx.map(numbered(0, 2), lambda row: {"x": [5, other]}, out)
    assert repr(hfx.load_from_disk(out)[1]["x"]) == "[5, True]"


@pytest.mark.skipif(not HAS_JSON_FEATURE, reason="needs Json")
def test_json_and_arrays_that_are_looked_at_stay_as_they_are(tmp_path, out):
    hfx.save([{"any": "5"}, {"any": 0.1 + 0.2}, {"any": {"a": [1]}}], tmp_path / "in")
    data = hfx.load_from_disk(tmp_path / "in")
    data = data.add_column("grid", [[[1, 2]]] * 3).cast_column("grid", Array2D((1, 2), "int8"))
    hfx.map(data, lambda row: dict(row), out)
    assert hfx.load_from_disk(out).features == data.features
    assert list(hfx.load_from_disk(out)["any"]) == ["5", 0.1 + 0.2, {"a": [1]}]


@pytest.mark.parametrize("batched", [False, True])
def test_only_images_that_changed_are_encoded_again(out, batched):
    Pillow.open(io.BytesIO(png(0, 32))).save(jpeg := io.BytesIO(), "JPEG")
    cells = [{"bytes": jpeg.getvalue(), "path": None}] * 3
    data = Dataset.from_dict({"id": [0, 1, 2], "image": cells}).cast_column("image", Image())

    def draw_on_one(row):
        if row["id"] == 1:
            row["image"].putpixel((0, 0), (1, 2, 3))
        return {"width": row["image"].width, "small": row["image"].resize((2, 2))}

    def draw_in_batch(batch):
        rows = [draw_on_one({"id": n, "image": batch["image"][n]}) for n in batch["id"]]
        return {name: [row[name] for row in rows] for name in rows[0]}

    hfx.map(data, draw_in_batch if batched else draw_on_one, out, batched=batched)
    result = hfx.load_from_disk(out)
    stored = [cell["bytes"] == jpeg.getvalue() for cell in values(result)["image"]]
    assert stored == [True, False, True]
    assert (result[1]["image"].getpixel((0, 0)), result[2]["small"].size) == ((1, 2, 3), (2, 2))


def test_paths_that_a_function_returns_are_embedded(tmp_path, out):
    (tmp_path / "a.png").write_bytes(png(1))
    features, path = Features(id=Value("int64"), text=Image()), str(tmp_path / "a.png")
    hfx.map(numbered(0, 2), lambda row: {"text": path}, out, features=features)
    assert values(hfx.load_from_disk(out))["text"] == [{"bytes": png(1), "path": "a.png"}] * 2


def test_remote_text_does_not_become_a_local_file(s3, tmp_path, out):
    (tmp_path / "secret.png").write_bytes(png(1))
    hfx.save([{"image": str(tmp_path / "secret.png")}], s3.url)
    with pytest.raises(hfx.HfxError, match="may not name local files"):
        hfx.map(s3.url, None, out, features=Features(image=Image()))


@pytest.mark.filterwarnings("ignore:Split .* is empty")
def test_splits_configs_and_columns(tmp_path, out):
    data = DatasetDict(splits(train=(0, 9), test=(9, 12), none=(0, 0)))
    hfx.save(data, tmp_path / "in", config_name="de")
    late = lambda row: {"n": 0.5 if row["id"] == 10 else 1}  # noqa: E731
    hfx.map(tmp_path / "in", late, out, name="de", columns=["n", "id"])
    assert ids(out, "de") == {"train": span(0, 9), "test": span(9, 12)}
    assert hfx.load_from_disk(out)["train"].features == {
        "n": Value("float64"),
        "id": Value("int64"),
    }
    hfx.map(tmp_path / "in", late, out, name="de", split="test", columns=["n", "id"], append=True)
    assert ids(out, "de")["test"] == span(9, 12) * 2


@pytest.mark.filterwarnings("ignore:Split .* is empty", "ignore:No split has rows")
def test_nothing_left_keeps_the_features(out):
    hfx.map(table_of(9), lambda row: {}, out, filter=lambda row: False, remove_columns="meta")
    result = hfx.load_from_disk(out)
    assert (len(result), result.column_names) == (0, ALL[:-1])


def test_nothing_is_cached_and_a_dry_run_writes_nothing(tmp_path, out, cache):
    hfx.save(numbered(0, 3000, 100), tmp_path / "in")
    options = {"filter": lambda batch: [n % 2 for n in batch["id"]], "batched": True}
    plan = hfx.map(tmp_path / "in", lambda batch: {}, out, dry_run=True, **options)
    assert not out.exists()
    export = hfx.map(tmp_path / "in", lambda batch: {}, out, **options)
    assert plan.rows == pytest.approx(1500, rel=0.05)
    assert export.rows == 1500
    assert sum(file.stat().st_size for file in cache.rglob("*") if file.is_file()) == 0


@pytest.mark.parametrize("is_kept", [lambda row: row["id"] < 2500, lambda row: row["id"] >= 2500])
def test_a_dry_run_samples_all_over_the_rows(out, is_kept):
    plan = hfx.map(numbered(0, 5000), None, out, filter=is_kept, dry_run=True)
    assert plan.rows == pytest.approx(2500, rel=0.05)


def test_split_chooses_what_is_read(tmp_path, out):
    hfx.save(numbered(0, 30), source := tmp_path / "in")
    hfx.map(source, None, out, split="train[:5]")
    assert ids(out) == {"train": span(0, 5)}
    with pytest.raises(hfx.HfxError, match="no split 'trian'"):
        hfx.map(source, None, source, split="trian", overwrite=True)


def test_an_edit_goes_to_the_split_and_config_that_were_opened(out):
    parts = Dataset(numbered(0, 10).data, split="train").train_test_split(3, shuffle=False)
    hfx.save(parts, out, config_name="de")
    hfx.map(hfx.load_from_disk(out, split="test"), lambda row: {"id": -row["id"]}, out)
    assert ids(out, "de") == {"train": span(0, 7), "test": [-7, -8, -9]}

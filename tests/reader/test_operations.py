"""Whatever is done to an open dataset gives what it gives after `load_from_disk`."""

import copy
import errno
import inspect
import io
import pickle
import sqlite3

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import ClassLabel, Dataset, Features, Image, Value
from hypothesis import given, reject, settings
from hypothesis import strategies as st

import hfx
from hfx.parquet import encode as page_size
from hfx.reader import table as lazy_table
from tests.support.checks import png, streamed_values, values
from tests.support.features import dataset_of, features_and_row, list_of


def unchanged(table):
    return table


def two_of_three(_, numbers):
    return [number % 3 > 0 for number in numbers]


def first(dataset):
    return dataset.column_names[0]


def rows_of(dataset, random, most=9):
    return random.integers(0, max(1, len(dataset)), random.integers(1, most)).tolist()


def renamed(dataset):
    return dataset.rename_columns({n: f"{n}{dataset.num_columns}" for n in dataset.column_names})


def beside(*pair):
    """Stock's order of the columns depends on which rows were added later."""
    joined = datasets.concatenate_datasets(list(pair), axis=1)
    return joined.select_columns(sorted(joined.column_names))


def cached_columns(cache):
    files = [file for file in cache.rglob("*") if file.is_file() and file.stat().st_size]
    return {name for file in files for name in pa.ipc.open_stream(file.read_bytes()).schema.names}


def in_arrow(dataset, method, *arguments, **options):
    return getattr(dataset.with_format("arrow"), method)(*arguments, **options).with_format(None)


# Each takes a dataset and a random generator.
STEPS = {
    "shuffle": lambda d, r: d.shuffle(int(r.integers(9))),
    "select": lambda d, r: d.select(rows_of(d, r)),
    "range": lambda d, r: d.select(range(*sorted(r.integers(0, len(d) + 1, 2).tolist()))),
    "shard": lambda d, r: d.shard(2, int(r.integers(2)), bool(r.integers(2))),
    "split": lambda d, r: d.train_test_split(0.3, seed=1)["train"],
    "columns": lambda d, r: d.select_columns(r.permutation(d.column_names)[:2].tolist()),
    "remove": lambda d, r: d.remove_columns(d.column_names[1:2]),
    "rename": lambda d, r: d.rename_column(first(d), f"{first(d)}_"),
    "filter": lambda d, r: in_arrow(d, "filter", two_of_three, with_indices=True, batched=True),
    "map": lambda d, r: in_arrow(d, "map", unchanged, batched=True, batch_size=3),
    "flatten": lambda d, r: d.flatten(),
    "add_column": lambda d, r: d.add_column(f"new{d.num_columns}", list(range(len(d)))),
    "concatenate": lambda d, r: datasets.concatenate_datasets([d, d.take(1)]),
    "beside": lambda d, r: beside(d, renamed(d).shuffle(1)),
    "interleave": lambda d, r: datasets.interleave_datasets([d.shuffle(2), d]),
    "repeat": lambda d, r: d.repeat(2),
    "in_memory": lambda d, r: datasets.concatenate_datasets([Dataset.from_dict({"own": [1]}), d]),
    "add_item": lambda d, r: d.add_item({"own": 2}),
    "pickle": lambda d, r: pickle.loads(pickle.dumps(d)),
}


def readings(dataset, random):
    """The rows, by every way of asking for them."""
    arrow, count = dataset.with_format("arrow"), len(dataset)
    found = [dataset.features, dataset.column_names, count, values(arrow[:]), values(arrow[[]])]
    if count:
        keys = -1, rows_of(dataset, random), slice(1, 4), slice(None, None, -2)
        found += [values(arrow[key]) for key in keys]
        found.append(values(pa.table({"": arrow[first(dataset)]})))
        found += [values(batch) for batch in arrow.iter(4)]
        found += [values(arrow[row]) for row in range(count)]
    return found


@pytest.mark.slow
@settings(max_examples=50)
@given(st.data())
def test_random_chains_on_random_features(tmp_path_factory, data):
    features, row = data.draw(features_and_row())
    rows = data.draw(st.lists(row, min_size=1, max_size=4)) * data.draw(st.integers(1, 4))
    steps = data.draw(st.lists(st.sampled_from(list(STEPS)), max_size=4))
    seed, folder = data.draw(st.integers(0, 99)), tmp_path_factory.mktemp("chain")

    def run(dataset):
        random = np.random.default_rng(seed)
        for step in steps:
            dataset = STEPS[step](dataset, random)
        return dataset, readings(dataset, random)

    saved = dataset_of(features, rows)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(datasets.config, "HF_DATASETS_CACHE", folder / "cache")
        patch.setattr(page_size, "_SMALLEST", data.draw(st.sampled_from([1, 20, 32 << 10])))
        hfx.save(saved, folder / "export", num_shards=min(len(rows), seed % 3 + 1))
        opened = hfx.load_from_disk(folder / "export")
        assert values(opened) == values(saved)
        try:
            saved.save_to_disk(folder / "saved")
            stock = datasets.load_from_disk(folder / "saved")
            is_intact, (_, expected) = values(stock) == values(saved), run(stock)
        except (ValueError, IndexError, TypeError, pa.ArrowException):
            reject()  # `datasets` itself cannot do this.
        if not is_intact:  # `save_to_disk` cuts the paths of media.
            reject()
        changed, found = run(opened)
    assert found == expected
    assert not list(folder.rglob("*-whole.arrow"))
    assert "map" in steps or cached_columns(folder / "cache") <= {"indices"}
    if isinstance(changed.data, lazy_table.LazyTable):
        hfx.save(changed, folder / "again")
        assert values(hfx.load_from_disk(folder / "again")) == values(changed)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    features = {
        "id": Value("int64"),
        "label": ClassLabel(names=["a", "b"]),
        "text": Value("string"),
        "meta": {"tags": list_of(Value("string")), "score": Value("float64")},
        "picture": {"bytes": Value("binary"), "path": Value("string")},
    }
    rows = [
        {
            "id": n,
            "label": n % 2,
            "text": f"t{n % 5}",
            "meta": {"tags": ["x"] * (n % 3), "score": n / 2},
            "picture": {"bytes": png(n, 2), "path": None},
        }
        for n in range(12)
    ]
    dataset, folder = Dataset.from_list(rows, Features(features)), tmp_path_factory.mktemp("both")
    dataset.save_to_disk(folder / "saved")
    hfx.save(dataset, folder / "export", num_shards=3)
    return folder


def written(dataset, method):
    getattr(dataset.remove_columns("picture"), method)(buffer := io.BytesIO())
    return pq.read_table(buffer).to_pydict() if method == "to_parquet" else buffer.getvalue()


def in_sql(dataset):
    dataset.select_columns(["id", "text"]).to_sql("rows", database := sqlite3.connect(":memory:"))
    rows = database.execute("select * from rows").fetchall()
    database.close()
    return rows


def in_place(method, *arguments):
    return lambda d: (getattr(d := copy.deepcopy(d), method)(*arguments), d.format, str(d[1]))


def formatted_as(dataset):
    with dataset.formatted_as("numpy", ["id"]):
        return dataset[:2]["id"].tolist()


def saved_again(dataset):
    dataset.save_to_disk("memory://again", num_shards=2)
    return datasets.load_from_disk("memory://again", keep_in_memory=True)


def only_ids(batch):
    return {"ids": batch["id"]}


WRITE_NO_ROWS = {
    "__getitem__": lambda d: [
        d[0],
        d[-1],
        d[2:5],
        d[[3, 1, 3]],
        d[[]],
        list(d["id"]),
    ],
    "__getitems__": lambda d: d.__getitems__([4, 2]),
    "__iter__": list,
    "__len__": len,
    "add_column": lambda d: d.add_column("new", list(range(len(d)))),
    "add_item": lambda d: d.add_item(d[0]),
    "cast_column": lambda d: [row["picture"].size for row in d.cast_column("picture", Image())],
    "cleanup_cache_files": lambda d: (d.cleanup_cache_files() >= 0, d[0]),
    "filter": lambda d: d.filter(lambda row: row["id"] % 3),
    "flatten": lambda d: d.flatten(),
    "formatted_as": formatted_as,
    "iter": lambda d: [*d.iter(5), *d.iter(5, drop_last_batch=True)],
    "remove_columns": lambda d: [d.remove_columns("id")[0], len(d.remove_columns(d.column_names))],
    "rename_column": lambda d: d.rename_column("id", "n").rename_column("text", "id"),
    "rename_columns": lambda d: d.rename_columns({"id": "text", "text": "id"}),
    "repeat": lambda d: d.repeat(2),
    "reset_format": in_place("reset_format"),
    "save_to_disk": saved_again,
    "select": lambda d: d.select(range(2, 7)).select([3, 0]),
    "select_columns": lambda d: d.select_columns(["text", "id"]),
    "set_format": in_place("set_format", "numpy", ["id"]),
    "set_transform": in_place("set_transform", only_ids),
    "shard": lambda d: d.shard(3, 1),
    "shuffle": lambda d: d.shuffle(3),
    "skip": lambda d: d.skip(4),
    "sort": lambda d: d.sort(["text", "id"], reverse=True),
    "take": lambda d: d.take(4),
    "to_csv": lambda d: written(d, "to_csv"),
    "to_dict": lambda d: d.to_dict(),
    "to_iterable_dataset": lambda d: streamed_values(d.to_iterable_dataset(3)),
    "to_json": lambda d: written(d, "to_json"),
    "to_list": lambda d: d.to_list(),
    "to_pandas": lambda d: d.to_pandas().to_csv(),
    "to_parquet": lambda d: written(d, "to_parquet"),
    "to_polars": lambda d: d.to_polars().to_dicts(),
    "to_sql": in_sql,
    "train_test_split": lambda d: d.train_test_split(4, stratify_by_column="label", seed=0)["test"],
    "unique": lambda d: [d.unique("text"), d.select([3, 1]).unique("id")],
    "with_format": lambda d: d.with_format("arrow")["id"].to_pylist(),
    "with_transform": lambda d: d.with_transform(only_ids)[1:3],
}
WRITE_THEIR_OUTPUT = {
    "align_labels_with_mapping": lambda d: d.align_labels_with_mapping({"b": 0, "a": 1}, "label"),
    "batch": lambda d: d.batch(5),
    "cast": lambda d: d.cast(Features(d.features | {"id": Value("float32")})),
    "class_encode_column": lambda d: d.class_encode_column("text"),
    "flatten_indices": lambda d: d.flatten_indices(),
    "map": lambda d: d.map(lambda row: {"twice": 2 * row["id"]}, remove_columns="text"),
}
MAY_UNPACK = {"data": lambda d: values(d.data.table)}
METHODS = WRITE_NO_ROWS | WRITE_THEIR_OUTPUT | MAY_UNPACK
ELSEWHERE = {
    "tests/stores/test_reading.py": "push_to_hub",
    # These need a service or a large library. They get their rows by indexing and iterating.
    "by __getitem__ and __iter__": "add_elasticsearch_index add_faiss_index to_tf_dataset "
    "get_nearest_examples get_nearest_examples_batch",
    "without rows": "add_faiss_index_from_external_arrays drop_index get_index "
    "is_index_initialized list_indexes load_elasticsearch_index load_faiss_index save_faiss_index "
    "search search_batch",
}


def test_every_public_method_was_tried():
    methods = {
        name
        for name, member in inspect.getmembers(Dataset, inspect.isfunction)
        if not name.startswith("_")
        if not isinstance(inspect.getattr_static(Dataset, name), staticmethod)
    }
    assert len(methods) > 50
    assert methods - METHODS.keys() - set(" ".join(ELSEWHERE.values()).split()) == set()


def comparable(result):
    is_dataset = isinstance(result, Dataset)
    return (result.features, result.format, values(result)) if is_dataset else result


@pytest.mark.parametrize("name", METHODS)
def test_a_method_gives_what_stock_gives(folder, cache, caplog, name):
    opened, stock = hfx.load_from_disk(folder / "export"), datasets.load_from_disk(folder / "saved")
    method, before = METHODS[name], set((folder / "export").rglob("*"))
    for change in unchanged, lambda dataset: dataset.skip(1).shuffle(0):
        assert comparable(method(change(opened))) == comparable(method(change(stock)))
    assert (cached_columns(cache) <= {"indices"}) == (name in WRITE_NO_ROWS)
    assert caplog.text.count("unpacks") == (name in MAY_UNPACK)
    assert set((folder / "export").rglob("*")) == before


def test_properties_are_those_of_stock(folder, cache):
    opened, stock = hfx.load_from_disk(folder / "export"), datasets.load_from_disk(folder / "saved")
    names = {name for name, _ in inspect.getmembers(Dataset, lambda it: isinstance(it, property))}
    for name in names - {"cache_files", "data"}:
        assert getattr(opened, name) == getattr(stock, name)
    assert (repr(opened), Dataset(opened.data)[3]) == (repr(stock), stock[3])
    assert "12 rows" in repr(opened.data)


def test_unpacking_is_done_once_even_on_a_mount_without_locks(folder, cache, caplog, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", refuse)
    opened = hfx.load_from_disk(folder / "export")
    assert opened.data.table["id"].to_pylist() == list(range(12))
    assert pickle.loads(pickle.dumps(opened.skip(9))).data.table["id"].to_pylist() == [9, 10, 11]
    assert caplog.text.count("unpacks") == 1


@pytest.mark.skipif(not hasattr(datasets, "Json"), reason="This release has no Json.")
def test_chats_with_and_without_tool_calls_mix_without_a_copy(tmp_path, cache):
    question = {"role": "user", "content": "Time?"}
    rows = [[question], None, [question, {"role": "assistant", "tool_calls": [{"n": 0.7}]}]]
    hfx.save([{"messages": each} for each in rows[:2]], tmp_path / "plain")
    hfx.save([{"messages": rows[2]}], tmp_path / "tools")
    plain, tools = (hfx.load_from_disk(tmp_path / name) for name in ("plain", "tools"))
    cast = plain.cast_column("messages", datasets.List(datasets.Json()))
    mixed = pickle.loads(pickle.dumps(datasets.concatenate_datasets([cast, tools])))
    hfx.save(mixed, tmp_path / "mixed")
    assert mixed[:]["messages"] == hfx.load_from_disk(tmp_path / "mixed")[:]["messages"] == rows
    assert (plain[0]["messages"], cached_columns(cache)) == (rows[0], set())


@pytest.mark.skipif(not hasattr(datasets, "Json"), reason="This release has no Json.")
def test_json_within_a_value_that_is_cast_to_json_is_encoded_once(out):
    chat = [{"content": "hi", "p": 0.1234567890123}, {"content": [{"text": "hi"}], "p": 0.5}]
    hfx.save([{"chat": chat, "turn": turn} for turn in chat], out)
    opened = hfx.load_from_disk(out)
    assert opened.features["chat"].feature["content"] == datasets.Json()
    assert opened.cast_column("chat", datasets.List(datasets.Json()))[0]["chat"] == chat
    assert opened.cast_column("turn", datasets.Json())[:]["turn"] == chat


def test_adding_in_a_loop_nests_no_deeper(folder, cache):
    grown = hfx.load_from_disk(folder / "export", columns=["id"])
    for number in range(12, 40):
        grown = grown.add_item({"id": number})
    assert (list(grown["id"]), len(grown.data.source.members)) == (list(range(40)), 29)


def test_a_request_too_large_for_memory_is_mapped(folder, cache, caplog, monkeypatch):
    monkeypatch.setattr(lazy_table, "_MOST_IN_MEMORY", 1000)
    opened = hfx.load_from_disk(folder / "export")
    assert (opened[3]["id"], caplog.text) == (3, "")
    assert list(opened.shuffle(0).sort("id")["id"]) == list(range(12))
    assert "unpacks 12 rows" in caplog.text

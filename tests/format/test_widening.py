"""Features that widen for an append, or for the splits of one config."""

from datetime import date
from decimal import Decimal

import datasets
import pyarrow as pa
import pytest
from datasets import Dataset, DatasetDict, load_dataset

import hfx
from tests.support.checks import contents, jsonl, shards


def column(values, type=None):
    return Dataset(pa.table({"x": pa.array(values, type)}))


def loaded(out, split="train"):
    plain, streamed = (
        load_dataset(str(out), split=split, streaming=each) for each in (False, True)
    )
    assert plain.to_list() == list(streamed) == hfx.load_from_disk(out, split=split).to_list()
    hfx.verify(out)
    return plain.to_list()


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (column([1], pa.int32()), column([2**40]), [1, 2**40]),
        (column([1]), column([0.5]), [1, 0.5]),
        (column([None]), column([[{"a": "b"}]]), [None, [{"a": "b"}]]),
        (
            column([Decimal("1.5")]),
            column([Decimal("100.25")]),
            [Decimal("1.5"), Decimal("100.25")],
        ),
        (
            column([[{"a": 1}]]),
            column([[{"b": 2}]]),
            [[{"a": 1, "b": None}], [{"a": None, "b": 2}]],
        ),
    ],
)
def test_an_append_widens_without_rewriting(out, old, new, expected):
    hfx.save(DatasetDict(train=old, test=old), out)
    before = set(shards(out))
    with pytest.warns(UserWarning, match="The features widen"):
        hfx.save(new, out, split="train", append=True)
    assert before < set(shards(out))
    assert [row["x"] for row in loaded(out)] == expected
    assert [row["x"] for row in loaded(out, "test")] == expected[:1]


def test_appended_files_bring_a_column_and_lack_another(tmp_path, out):
    (tmp_path / "1.jsonl").write_bytes(jsonl([{"id": 1, "old": "a"}]))
    (tmp_path / "2.jsonl").write_bytes(jsonl([{"new": True, "id": 2}]))
    hfx.convert(tmp_path / "1.jsonl", out)
    with pytest.warns(match=r"'new' \(new, now bool\)"), pytest.warns(match="lack 'old'"):
        hfx.convert(f"{tmp_path}/*.jsonl", out, append=True)
    assert loaded(out) == [{"id": 1, "old": "a", "new": None}, {"id": 2, "old": None, "new": True}]


def test_old_shards_are_rewritten_where_stock_needs_it(out):
    days = [date(2020, 1, 1), date(2021, 1, 1)]
    hfx.save(column(days[:1], pa.date32()), out)
    before = set(shards(out))
    with pytest.warns(UserWarning, match="Rewrote the older shards of train, .* 'x'"):
        hfx.save(column(days[1:], pa.date64()), out, append=True)
    assert not before & set(shards(out))
    assert [row["x"] for row in loaded(out)] == days


@pytest.mark.skipif(not hasattr(datasets, "Json"), reason="this datasets has no Json")
@pytest.mark.parametrize(
    "rows",
    [
        [{"chat": [{"role": "user", "content": "hi"}]}, {"chat": [{"role": "user", "name": "n"}]}],
        [{"tools": [{"arguments": {"city": "Oslo"}}]}, {"tools": [{"arguments": {"a": 1}}]}],
    ],
)
def test_appended_chats_do_not_get_each_others_keys(tmp_path, out, rows):
    for name, row in zip("ab", rows, strict=True):
        (tmp_path / f"{name}.jsonl").write_bytes(jsonl([row]))
    hfx.convert(tmp_path / "a.jsonl", out)
    with pytest.warns(UserWarning, match="Rewrote the older shards"):
        hfx.convert(tmp_path / "b.jsonl", out, append=True)
    hfx.save(Dataset.from_list(rows[:1]), out, append=True)
    assert list(load_dataset(str(out), split="train")) == [*rows, rows[0]]


@pytest.mark.parametrize("large", [2**53 + 1, 2**60])
def test_an_append_that_would_change_an_old_value_is_refused(out, large):
    hfx.save(column([large]), out)
    before = contents(out)
    with pytest.raises(hfx.HfxError, match="do not hold the values"):
        hfx.save(column([0.5]), out, append=True)
    assert contents(out) == before


@pytest.mark.parametrize("together", [True, False])
@pytest.mark.parametrize("narrow", [column([None]), column([1], pa.int8()), column([1])])
def test_splits_share_the_wider_features(out, narrow, together):
    data = DatasetDict(test=narrow, train=column([0.5]))
    with pytest.warns(UserWarning, match="wide"):  # noqa: PT031
        for some in [data] if together else data:
            hfx.save(data, out) if together else hfx.save(data[some], out, split=some)
    stock = load_dataset(str(out))
    assert stock["test"].features == data["train"].features
    assert {name: split.to_list() for name, split in stock.items()} == {
        name: split.to_list() for name, split in data.items()
    }
    assert hfx.load_from_disk(out, split="test").features == narrow.features


@pytest.mark.parametrize(
    "pair", [(column([0.5]), column([2**53 + 1])), (column([{"a": 1}]), column([{"a": "b"}]))]
)
def test_a_split_whose_values_would_change_keeps_a_config_of_its_own(out, pair):
    with pytest.warns(UserWarning, match="config of its own"):
        hfx.save(DatasetDict(train=pair[0], test=pair[1]), out)
    assert load_dataset(str(out), "default-test", split="test").to_list() == pair[1].to_list()

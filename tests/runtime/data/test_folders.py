"""Folders with splits, against what `datasets` reads from them."""

import json

import pytest

from llmctl.recipes.errors import InputError
from llmctl.runtime.data.corpus import check_calibration_texts, read_texts

datasets = pytest.importorskip("datasets")

CARD = """---
configs:
- config_name: old
  data_files: [{split: train, path: old/*}]
- config_name: new
  default: true
  data_files: [{split: train, path: [a.jsonl, b*]}, {split: test, path: "new/**/*.jsonl"}]
---
"""


def write(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps({"text": name}) if name.endswith("l") else name)


@pytest.mark.parametrize(
    ("names", "card"),
    [
        (["test-00000-of-00001.jsonl", "train-00000-of-00002.jsonl", "train-00001-of-00002.jsonl"], ""),
        (["data/test/0.jsonl", "data/train/0.jsonl", "data/dev/0.jsonl", "stats.jsonl"], "# Notes"),
        (["wiki.test.txt", "wiki.train.txt"], ""),
        (["my_eval.jsonl", "my_training_2.jsonl", "contest.jsonl"], ""),
        (["a.jsonl", "b1.jsonl", "new/x/0.jsonl", "old/train.jsonl"], CARD),
    ],
)
def test_a_downloaded_folder_is_read_by_its_split(tmp_path, monkeypatch, names, card):
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    write(folder := tmp_path / "set", *names)
    (folder / "README.md").write_text(card)
    expected = datasets.load_dataset(str(folder), cache_dir=str(tmp_path / "cache"))
    for split in ("train", "test"):
        assert list(read_texts(folder, split)) == list(expected[split]["text"])


def test_a_saved_data_set_is_read_by_its_split_without_what_lies_beside_it(tmp_path):
    splits = {name: datasets.Dataset.from_dict({"text": [name, "2", "3"]}) for name in ("test", "train")}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "set", num_shards={"train": 2, "test": 1})
    datasets.load_from_disk(tmp_path / "set").map(lambda row: {"text": "mapped"})
    assert list(read_texts(tmp_path / "set")) == ["train", "2", "3"]
    assert list(read_texts(tmp_path / "set", "test")) == ["test", "2", "3"]
    assert list(read_texts(tmp_path / "set/test")) == ["test", "2", "3"]


def test_a_missing_split_is_replaced_with_a_warning(tmp_path, caplog):
    write(tmp_path, "test.jsonl", "validation.jsonl")
    assert list(read_texts(tmp_path)) == ["validation.jsonl"]
    assert "has no train split" in caplog.text


def test_a_document_named_like_a_split_makes_none(tmp_path):
    write(tmp_path, "essay.txt", "training.md")
    assert list(read_texts(tmp_path)) == ["essay.txt", "training.md"]


def test_several_subsets_are_not_mixed(tmp_path):
    write(tmp_path, "a.jsonl", "old/train.jsonl")
    (tmp_path / "README.md").write_text(CARD.replace("  default: true\n", ""))
    with pytest.raises(InputError, match=r"several subsets \(old, new\)"):
        list(read_texts(tmp_path))


def test_the_early_check_reads_what_calibration_will(tmp_path):
    (tmp_path / "test.jsonl").write_text("{broken")
    (tmp_path / "train.jsonl").write_text('{"article": "", "highlights": "h"}\n{"article": "a"}\n{"text": 3}')
    check_calibration_texts(str(tmp_path), 1)
    with pytest.raises(InputError, match=r"train\.jsonl:3"):
        check_calibration_texts(str(tmp_path), 2)

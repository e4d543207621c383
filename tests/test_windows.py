"""Stores, their indexes and their windows."""

import json
import os
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
from helpers import snapshot
from hypothesis import given, settings
from hypothesis import strategies as st
from stores import edit_manifest, poke, sentences_of, windows_of, write_store

from analysis_lib.core.errors import InputError
from analysis_lib.corpus import checking
from analysis_lib.corpus.windows import SentenceWindowDataset, prepare_indexes
from analysis_lib.runner.verifying import verify_run

SENTENCES = sentences_of([5, 12, 2, 9, 4])


@pytest.fixture
def store(tmp_path):
    return write_store(tmp_path / "store", SENTENCES, SENTENCES[:2])


@settings(max_examples=60)
@given(st.lists(st.integers(2, 30), max_size=25), st.integers(1, 12), st.booleans(), st.integers(1, 9))
def test_windows_are_those_of_the_definition(tmp_path_factory, lengths, context, wide, block):
    folder, sentences = tmp_path_factory.mktemp("case"), sentences_of(lengths, 70_000 if wide else 4)
    write_store(folder / "store", [], validation=sentences, wide=wide)
    with pytest.MonkeyPatch.context() as patch:  # so that sentences and blocks overlap in every way
        patch.setattr(checking, "_SENTENCE_BLOCK", block)
        patch.setattr(checking, "_TOKEN_BLOCK", 3 * block)
        manifest = prepare_indexes(folder / "store", folder / "index", context)
    expected = windows_of(sentences, context)
    with SentenceWindowDataset(folder / "store", folder / "index", "validation") as dataset:
        assert list(dataset) == expected
        assert manifest["splits"]["validation"]["windows"] == len(dataset) == len(expected)
        assert dataset.window_lengths(range(len(dataset))).tolist() == [len(item["labels"]) for item in expected]
        assert dataset.first.tolist() == [n - 1 for n, item in enumerate(expected) if item["window_start"] == context]
        pairs = [pair for item in dataset for pair in zip(item["input_ids"], item["labels"], strict=True)]
    assert pairs == [pair for sentence in sentences for pair in zip(sentence, sentence[1:], strict=False)]


def test_items_are_plain_and_indices_are_checked(store, tmp_path):
    manifest = prepare_indexes(store, tmp_path / "index", np.int64(4))
    assert manifest == json.loads((tmp_path / "index/manifest.json").read_text())
    dataset = SentenceWindowDataset(store, tmp_path / "index")
    assert json.loads(json.dumps(dataset[np.int64(2)])) == dataset[2] == windows_of(SENTENCES, 4)[2]
    assert dataset[-1] == dataset[len(dataset) - 1]
    assert dataset.window_lengths([]).tolist() == [] and dataset.window_lengths([-1]).tolist() == [3]
    for index in (len(dataset), -len(dataset) - 1):
        pytest.raises(IndexError, dataset.__getitem__, index)
        pytest.raises(IndexError, dataset.window_lengths, [0, index])
    for indices in ([0.5], [True, False], [[0]]):
        pytest.raises(InputError, dataset.window_lengths, indices)
    with pytest.raises(InputError, match="Did you mean 'validation'"):
        SentenceWindowDataset(store, tmp_path / "index", "valid")


def test_the_index_does_not_grow_with_short_sentences(tmp_path):
    write_store(tmp_path / "store", sentences_of([4] * 5000 + [30]))
    prepare_indexes(tmp_path / "store", tmp_path / "index", 8)
    assert sum(path.stat().st_size for path in (tmp_path / "index").glob("train.*")) == 3 * 2 * 8


def test_a_pickle_is_small_and_close_lets_the_files_go(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    prepare_indexes(write_store(Path("store"), sentences_of([9] * 5000)), "index", 4)
    dataset = SentenceWindowDataset("store", "index")
    item, pickled = dataset[7], pickle.dumps(dataset)

    def held():
        process = psutil.Process()
        return [file.path for file in process.memory_maps() + process.open_files() if str(tmp_path) in file.path]

    assert len(pickled) < 6000 and held()
    dataset.close()
    assert not held()
    monkeypatch.chdir("/")
    assert pickle.loads(pickled)[7] == dataset[7] == item


DAMAGE = {
    "train.tokens.bin is truncated": lambda s: os.truncate(s / "train.tokens.bin", 61),
    "validation.offsets.bin is truncated": lambda s: os.truncate(s / "validation.offsets.bin", 16),
    "train.sources.bin is too long": lambda s: os.truncate(s / "train.sources.bin", 6),
    "test.tokens.bin is missing": lambda s: (s / "test.tokens.bin").unlink(),
    "train.tokens.bin, token 7: id 60000 is out of range": lambda s: poke(s / "train.tokens.bin", "<H", 7, 60_000),
    "validation.tokens.bin, token 1: id": lambda s: poke(s / "validation.tokens.bin", "<H", 1, 65_535),
    "train.offsets.bin: the offsets run from 1 ": lambda s: poke(s / "train.offsets.bin", "<Q", 0, 1),
    "train.offsets.bin: the offsets run from 0 to 64": lambda s: poke(s / "train.offsets.bin", "<Q", 5, 64),
    "train.offsets.bin, sentence 1: its offsets do not rise": lambda s: poke(s / "train.offsets.bin", "<Q", 2, 4),
    "train.offsets.bin, sentence 1: its end offset is outside": lambda s: poke(s / "train.offsets.bin", "<Q", 2, 2**63),
    "train.offsets.bin, sentence 1: it does not start with bos": lambda s: poke(s / "train.offsets.bin", "<Q", 1, 6),
    "train.offsets.bin, sentence 4: it does not end with eos": lambda s: poke(s / "train.tokens.bin", "<H", 31, 9),
    "train.sources.bin, sentence 3: its source": lambda s: poke(s / "train.sources.bin", "B", 3, 7),
    "manifest.json is damaged": lambda s: os.truncate(s / "manifest.json", 50),
    "has no manifest.json": lambda s: (s / "manifest.json").unlink(),
    "status: .*'running'": lambda s: edit_manifest(s, lambda m: m.update(status="running")),
    "format: .*tokens_v2": lambda s: edit_manifest(s, lambda m: m.update(format="vimeml_sentence_tokens_v2")),
    "offset_unit: .*'bytes'": lambda s: edit_manifest(s, lambda m: m.update(offset_unit="bytes")),
    "token_dtype: .*'uint16_be'": lambda s: edit_manifest(s, lambda m: m.update(token_dtype="uint16_be")),
    "does not fit token_dtype": lambda s: edit_manifest(s, lambda m: m.update(vocab_size=65_537)),
    "special_ids.eos: Field required": lambda s: edit_manifest(s, lambda m: m["special_ids"].pop("eos")),
    "special_ids.pad is 60000": lambda s: edit_manifest(s, lambda m: m["special_ids"].update(pad=60_000)),
    "train.prediction_pairs": lambda s: edit_manifest(s, lambda m: m["splits"]["train"].update(prediction_pairs=9)),
    "max_sequence_tokens": lambda s: edit_manifest(s, lambda m: m["splits"]["train"].update(max_sequence_tokens=11)),
}


@pytest.mark.parametrize("verification", ["sha256", "metadata"])
@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_store_is_refused_by_name(store, tmp_path, message, verification):
    DAMAGE[message](store)
    with pytest.raises(InputError, match=message):
        prepare_indexes(store, tmp_path / "index", 4, verification)
    with pytest.raises(InputError, match=message):
        verify_run(store)
    assert not (tmp_path / "index/manifest.json").exists()


def test_only_sha256_compares_with_the_manifests_hashes(tmp_path):
    store = write_store(tmp_path / "store", SENTENCES, hashed=True)
    assert "matches the 9 hashes" in verify_run(store)
    poke(store / "train.tokens.bin", "<H", 1, 99)
    prepare_indexes(store, tmp_path / "index", 4, "metadata")
    with pytest.raises(InputError, match="train.tokens.bin has changed"):
        prepare_indexes(store, tmp_path / "index", 4, "sha256")
    pytest.raises(InputError, prepare_indexes, store, tmp_path / "index", 4, "none").match("verification must be")


@pytest.mark.parametrize("verification", ["sha256", "metadata"])
def test_an_index_is_bound_to_its_store(store, tmp_path, verification):
    index = tmp_path / "index"
    prepare_indexes(store, index, 4, verification)
    before, pickled = snapshot(index), pickle.dumps(SentenceWindowDataset(store, index))
    twin = write_store(tmp_path / "twin", sentences_of([12, 5, 2, 9, 4]), SENTENCES[:2])
    assert (twin / "manifest.json").read_bytes() == (store / "manifest.json").read_bytes()
    times = (store / "train.tokens.bin").stat()
    poke(store / "train.tokens.bin", "<H", 1, 99)
    os.utime(store / "train.tokens.bin", ns=(times.st_atime_ns, times.st_mtime_ns))
    for other in (twin, store):
        pytest.raises(InputError, SentenceWindowDataset, other, index).match("another store.*train.tokens.bin")
        pytest.raises(InputError, prepare_indexes, other, index, 4, verification).match("another store")
    pytest.raises(InputError, pickle.loads(pickled).__getitem__, 0).match("another store")
    pytest.raises(InputError, prepare_indexes, store, index, 5).match("context_length = 4, not 5")
    assert snapshot(index) == before


def test_a_store_and_its_index_can_be_copied_and_are_then_read_only_once(store, tmp_path, monkeypatch):
    prepare_indexes(store, tmp_path / "index", 4)
    copies = [shutil.copytree(folder, tmp_path / "copy" / folder.name) for folder in (store, tmp_path / "index")]
    edit_manifest(copies[0], lambda manifest: manifest.update(comment="added later"))
    assert list(SentenceWindowDataset(*copies)) == windows_of(SENTENCES, 4)
    prepare_indexes(*copies, 4, "metadata")
    before = snapshot(copies[1])
    for name in ("_crc32", "sha256_file"):
        monkeypatch.setattr(checking, name, None)
    prepare_indexes(*copies, 4, "metadata")
    assert len(SentenceWindowDataset(*copies)) == 8 and snapshot(copies[1]) == before


def test_a_damaged_or_unfinished_index_is_refused_and_then_rebuilt(store, tmp_path):
    index = tmp_path / "index"
    pytest.raises(InputError, SentenceWindowDataset, store, index).match("holds no index")
    prepare_indexes(store, index, 4)
    for damage in (
        lambda: poke(index / "train.first.bin", "<q", 1, 2),
        (index / "train.last.bin").unlink,
        lambda: edit_manifest(index, lambda manifest: manifest.update(status="running")),
    ):
        damage()
        pytest.raises(InputError, SentenceWindowDataset, store, index).match("prepare_indexes again")
        prepare_indexes(store, index, 4)
        assert list(SentenceWindowDataset(store, index)) == windows_of(SENTENCES, 4)
    assert "matches its manifest" in verify_run(index)


def test_callers_that_start_together_share_one_index(store, tmp_path):
    with ThreadPoolExecutor(4) as pool:
        manifests = list(pool.map(lambda _: prepare_indexes(store, tmp_path / "index", 4), range(4)))
    assert all(manifest == manifests[0] for manifest in manifests)


def test_the_stores_own_folder_is_no_place_for_an_index(store):
    before = snapshot(store)
    pytest.raises(InputError, prepare_indexes, store, store, 4)
    assert snapshot(store) == before

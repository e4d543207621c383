"""Prefix crops, and the loader."""

import pickle
import random
from collections import Counter
from itertools import permutations

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import chi2_contingency, chisquare
from stores import sentences_of, windows_of, write_store
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Subset

from analysis_lib.core.errors import InputError
from analysis_lib.core.random_draws import Permutation, stream
from analysis_lib.corpus import loader as loader_module
from analysis_lib.corpus.crops import PrefixCropWindowDataset
from analysis_lib.corpus.loader import make_loader
from analysis_lib.corpus.windows import SentenceWindowDataset, prepare_indexes

LENGTHS = st.lists(st.integers(2, 30), max_size=40)


def prepared(folder, lengths, context, pad=0):
    write_store(folder / "store", sentences_of(lengths), sentences_of(lengths), pad=pad)
    prepare_indexes(folder / "store", folder / "index", context, "metadata")
    return folder / "store", folder / "index"


def listed(loader):
    return [{name: tensor.tolist() for name, tensor in batch.items()} for batch in loader]


@pytest.fixture(scope="module")
def dirs(tmp_path_factory):
    return prepared(tmp_path_factory.mktemp("store"), random.Random(0).choices(range(2, 40), k=300), 24)


@settings(max_examples=50)
@given(
    LENGTHS,
    st.integers(1, 16),
    st.sampled_from([0, 0.3, 1]),
    st.integers(1, 9),
    st.integers(0, 2**70),
    st.integers(0, 99),
)
def test_a_crop_is_a_suffix_of_an_eligible_window(tmp_path_factory, lengths, context, chance, minimum, seed, epoch):
    dataset = PrefixCropWindowDataset(
        *prepared(tmp_path_factory.mktemp("case"), lengths, context), chance, minimum, seed
    )
    items = [dataset[epoch, index] for index in reversed(range(len(dataset)))][::-1]
    for item, whole in zip(items, windows_of(sentences_of(lengths), context), strict=True):
        offset, spare = item["crop_offset"], len(whole["labels"]) - minimum
        assert item == whole | {name: whole[name][offset:] for name in ("input_ids", "labels")} | {
            "crop_offset": offset
        }
        eligible = whole["window_start"] == 0 and spare > 0
        assert type(offset) is int and (chance == 1) <= offset <= spare if eligible and chance else offset == 0
    dataset.set_epoch(epoch)
    assert list(dataset) == list(pickle.loads(pickle.dumps(dataset))) == items
    assert dataset.window_lengths(np.arange(len(items))).tolist() == [len(item["labels"]) for item in items]


def test_draws_are_uniform_and_independent(tmp_path):
    dirs = prepared(tmp_path, [14] * 4000, 16)  # 13 labels, so offsets from 1 to 5

    def offsets(epoch=0, **options):
        dataset = PrefixCropWindowDataset(*dirs, **options)
        dataset.set_epoch(epoch)
        return 13 - dataset.window_lengths(range(4000))

    many = np.concatenate([offsets(epoch) for epoch in range(25)])
    assert chisquare(np.bincount(many), np.array([0.7, *[0.06] * 5]) * len(many)).pvalue > 1e-3
    related = [(offsets(0), offsets(1)), (offsets(seed=1), offsets(seed=2)), (many[1:], many[:-1])]
    related += [(offsets(1, seed=0), offsets(0, seed=1)), (offsets(0)[1:], offsets(1)[:-1])]
    for one, other in related:
        assert chi2_contingency(np.bincount(6 * one + other).reshape(6, 6)).pvalue > 1e-3
    fewer, more = offsets(probability=0.2), offsets(probability=0.6)
    assert (fewer == more)[fewer > 0].all()


@given(st.integers(0, 3000), st.integers(0, 2**64 - 1))
def test_a_permutation_has_every_number_once(count, key):
    assert sorted(Permutation(count, key)(np.arange(count))) == list(range(count))


def test_shuffles_are_even():
    orders = Counter(tuple(Permutation(3, stream("test", seed))(np.arange(3))) for seed in range(600))
    assert chisquare([orders[order] for order in permutations(range(3))]).pvalue > 1e-3
    places = np.arange(100_000)
    numbers = Permutation(100_000, stream("test"))(places)
    for one, other in ((places, numbers), (numbers[1:], numbers[:-1])):
        assert chisquare(np.bincount(one // 5000 * 20 + other // 5000)).pvalue > 1e-3


def collated(items, pad):
    """A batch, by torch's own padding."""
    rows = {name: [torch.tensor(item[name]) for item in items] for name in ("input_ids", "labels")}
    labels = pad_sequence(rows["labels"], True, -100)
    batch = {"input_ids": pad_sequence(rows["input_ids"], True, pad), "labels": labels, "attention_mask": labels >= 0}
    batch["lengths"] = (labels >= 0).sum(1)
    return batch | {name: torch.tensor([item[name] for item in items]) for name in items[0].keys() - rows.keys()}


@settings(max_examples=60)
@given(LENGTHS, st.integers(1, 7), st.integers(0, 5), st.booleans(), st.booleans(), st.data())
def test_batches_hold_each_item_once_and_resume_anywhere(tmp_path_factory, lengths, size, pool, shuffle, crop, data):
    dirs = prepared(tmp_path_factory.mktemp("case"), lengths, 12, pad=1)
    dataset = PrefixCropWindowDataset(*dirs, 0.5, 2) if crop else SentenceWindowDataset(*dirs, "validation")
    indices = data.draw(st.none() | st.lists(st.integers(0, len(dataset) - 1))) if len(dataset) else None
    wanted = list(range(len(dataset))) if indices is None else indices
    loader = make_loader(dataset, size, indices=indices, shuffle=shuffle, bucket_multiplier=pool)
    loader.batch_sampler.set_epoch(3)
    keys, batches = list(loader.batch_sampler), list(loader)
    assert len(batches) == len(loader) and all(len(batch) == size for batch in keys[:-1])
    for batch, members in zip(batches, keys, strict=True):
        torch.testing.assert_close(batch, collated([dataset[3, index] for _, index in members], 1), rtol=0, atol=0)
        assert type(batch) is dict and ("crop_offset" in batch) == crop
    order = [index for batch in keys for _, index in batch]
    assert sorted(order) == sorted(wanted) and (shuffle or pool > 1 or order == wanted)
    for start in range(0, len(batches), pool) if pool > 1 else ():
        rows = sorted(batch["lengths"].tolist() for batch in batches[start : start + pool])
        spans = sorted((min(row), max(row)) for row in rows)
        assert all(low[1] <= high[0] for low, high in zip(spans, spans[1:], strict=False))
        inside = slice(start * size, (start + pool) * size)
        assert shuffle or sorted(order[inside]) == sorted(wanted[inside])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loader_module, "_PLANNED_AT_ONCE", data.draw(st.integers(1, 40)))
        for start in range(len(batches) + 1):
            loader.batch_sampler.set_epoch(3, start)
            assert listed(loader) == listed(batches[start:]) and len(loader) == len(batches) - start


def test_set_epoch_replaces_the_start_and_leaves_other_loaders_alone(dirs):
    dataset = PrefixCropWindowDataset(*dirs)
    whole, late = make_loader(dataset, 16), make_loader(dataset, 16, start_batch=5)
    first = listed(whole)
    assert listed(late) == listed(late) == first[5:]
    running = iter(late)
    late.batch_sampler.set_epoch(1)
    second = listed(late)
    assert listed(running) == first[5:] and listed(whole) == first != second and len(second) == len(first)
    dataset.set_epoch(1)
    assert listed(whole) == second != listed(make_loader(dataset, 16, seed=1))
    widths = [len(batch["labels"][0]) for batch in first]
    assert widths[:-1] != sorted(widths[:-1])


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize(("method", "workers"), [("fork", 1), ("fork", 3), ("spawn", 2)])
def test_persistent_workers_give_the_same_batches_in_every_epoch(dirs, method, workers):
    dataset = PrefixCropWindowDataset(*dirs)
    plain, loader = (make_loader(dataset, 16, count, bucket_multiplier=4) for count in (0, workers))
    loader.multiprocessing_context = method
    state, processes = torch.get_rng_state(), set()
    for epoch, start in ((0, 0), (1, 7), (2, 0)):
        next(iter(loader))  # an abandoned epoch leaves batches on their way
        for each in (plain, loader):
            each.batch_sampler.set_epoch(epoch, start)
        batches = list(loader)
        assert type(batches[0]) is dict and listed(batches) == listed(plain)
        processes |= {worker.pid for worker in loader._iterator._workers}
    assert len(processes) == workers and torch.equal(torch.get_rng_state(), state)


def test_a_batch_can_be_changed_and_torchs_own_loader_gets_items(dirs):
    dataset = PrefixCropWindowDataset(*dirs)
    loader, seen = make_loader(dataset, 8), []
    for batch in loader:
        assert all(tensor.is_contiguous() for tensor in batch.values())
        seen += listed([batch])
        for tensor in batch.values():
            tensor.zero_()
    assert seen == listed(loader)
    assert next(iter(DataLoader(dataset, 3, collate_fn=list))) == [dataset[0], dataset[1], dataset[2]]


@pytest.mark.parametrize(
    "options",
    [{"probability": p} for p in (-0.1, 30, float("nan"), "0.3", True)] + [{"min_remaining_tokens": 0}, {"seed": 1.5}],
)
def test_bad_crop_settings_are_refused(dirs, options):
    pytest.raises(InputError, PrefixCropWindowDataset, *dirs, **options).match(next(iter(options)))


def test_bad_loader_settings_are_refused(dirs):
    dataset = SentenceWindowDataset(*dirs)
    for name, value in {"batch_size": 0, "num_workers": -1, "start_batch": 999, "indices": [10**6]}.items():
        pytest.raises(InputError, make_loader, dataset, **{"batch_size": 8} | {name: value}).match(name)
    pytest.raises(InputError, make_loader(dataset, 8).batch_sampler.set_epoch, -1).match("epoch")

    class Reversed(SentenceWindowDataset):
        def __getitem__(self, key):
            return super().__getitem__(-1 - key)

    for other in (Subset(dataset, [0]), Reversed(*dirs)):
        pytest.raises(InputError, make_loader, other, 8).match("cannot serve")


def test_the_constructors_start_is_for_one_epoch(dirs):
    dataset = PrefixCropWindowDataset(*dirs)
    whole, loader, counts = len(make_loader(dataset, 4)), make_loader(dataset, 4, start_batch=5), []
    for epoch in (2, 2, 3):
        dataset.set_epoch(epoch)
        counts += [len(loader), len(listed(loader))]
    assert counts == [whole - 5] * 4 + [whole] * 2

"""Labels on whole records, and the test for standing out, against plain references and known truths."""

from dataclasses import replace
from itertools import product

import numpy as np
import polars as pl
import pytest
import torch
from scipy import stats

from analysis_lib.core.files import sample_path
from analysis_lib.routing.joining import label_routing
from analysis_lib.routing.probe import probe_labels
from analysis_lib.routing.report.analysis_findings import routing_findings
from analysis_lib.routing.results import analysis_of
from analysis_lib.routing.specialists import find_specialists
from analysis_lib.routing.stats import context
from analysis_lib.routing.stats.simulation import simulate_routing, with_lengths, with_record_labels


def chosen(labelled, record):
    ids = labelled.store[record.idx].topk_ids.numpy()
    return (ids[..., None] == np.arange(labelled.num_experts)).any(axis=2).reshape(len(ids), -1).astype(float)


def rows_of(labelled, label="on"):
    return find_specialists(labelled).specialists.filter(label=label).sort("layer", "expert")


def read_twice(seed, groups, moved):
    """Each chain twice. The second reading has expert 0 of layer 0 on a share `moved` more of its tokens."""
    simulated, random = with_lengths(simulate_routing(seed, groups=groups), lambda _: 100), np.random.default_rng(seed)
    records, store = [], {}
    for first, *_ in simulated.groups.values():
        for name, share in (("off", 0), ("on", moved)):
            ids = simulated.store[first.idx].topk_ids.clone()
            noise = random.random(len(ids)) < 0.1  # the two readings differ a little everywhere
            ids[noise] = torch.from_numpy(random.random((noise.sum(), 2, 16)).argsort()[..., :4]).short()
            ids[torch.from_numpy(random.random(len(ids)) < share) & ~(ids[:, 0] == 0).any(dim=1), 0, 0] = 0
            records.append(replace(first, idx=f"{first.idx} {name}"))
            store[records[-1].idx] = replace(simulated.store[first.idx], topk_ids=ids)
    return with_record_labels(replace(simulated, store=store, records=records), lambda r: r.idx.endswith("on"))


def test_pairs_give_the_paired_t_interval_and_the_sign_flip_test():
    labelled = read_twice(0, groups=10, moved=0.15)
    assert {record.length for record in labelled.records} == {100}
    by_token = np.array([chosen(labelled, on) - chosen(labelled, off) for off, on in labelled.groups.values()])
    sums, discordant, found = by_token.sum(axis=1), (by_token**2).sum(axis=(0, 1)), rows_of(labelled)
    error = np.maximum(stats.sem(sums / 100), np.sqrt(np.maximum(discordant, 9)) / 1000)
    np.testing.assert_allclose(found["risk_difference"], sums.mean(axis=0) / 100, atol=1e-12)
    np.testing.assert_allclose(found["ci_high"] - found["risk_difference"], stats.t.ppf(0.975, 9) * error)
    flipped = np.abs(np.array(list(product([1, -1], repeat=10))) @ sums) / np.sqrt((sums**2).sum(0) + discordant + 4)
    own = np.array([(flipped[:, flipped[0] <= value].max(axis=1) >= value - 1e-9).mean() for value in flipped[0]])
    exact = [own[flipped[0] >= value].max() for value in flipped[0]]
    np.testing.assert_allclose(found["q_value"], exact, atol=0.05)
    assert found["q_value"][0] < 0.02 and found["within_token_difference"].equals(
        found["risk_difference"], check_names=False
    )


def test_a_small_shift_in_every_pair_is_found_and_named():
    analysis = analysis_of(read_twice(1, groups=16, moved=0.04))
    sentences = routing_findings(analysis)
    assert "layer 0 expert 0" in sentences[0] and "below the 5 points" in sentences[0]
    assert any("The design is paired" in text and "16 groups" in text for text in sentences)


def test_a_strong_effect_does_not_hide_a_weaker_one():
    """One record in four has the label, so one shuffle in 18 misses it in all ten groups, and mirrors the effects."""
    template, random, records, store = read_twice(0, groups=6, moved=0), np.random.default_rng(0), [], {}
    first = template.records[0]
    for group, number in product(range(10), range(4)):
        records.append(replace(first, idx=f"{group}.{number}", group=str(group), token_ids=None))
        rates = (0.95, 0.6) if number == 0 else (0.05, 0.4)
        ids = torch.from_numpy(random.random((100, 2)) >= rates).short()[..., None]
        store[records[-1].idx] = replace(template.store[first.idx], topk_ids=ids)
    labelled = with_record_labels(replace(template, store=store, records=records), lambda r: r.idx.endswith(".0"))
    assert rows_of(labelled).filter(expert=0)["q_value"].max() < 0.01


def test_groups_with_one_side_do_not_bear_on_a_paired_label():
    pairs, others = read_twice(0, groups=8, moved=0.1), simulate_routing(5)
    extra = [replace(r, group=f"only {r.group}", spans=np.array([(0, r.length, 1)])) for r in others.records]
    both = replace(pairs, records=pairs.records + extra, store=pairs.store | others.store)
    columns = pl.exclude("n_tokens", "n_groups", "rate", "npmi")
    assert rows_of(both).select(columns).equals(rows_of(pairs).select(columns))


def test_a_rare_expert_in_unequal_sides_is_not_a_discovery():
    """One record in eight has expert 0. The lone record on the label nearly always has less than the rest."""
    template, found = read_twice(0, groups=6, moved=0), []
    for seed in range(30):
        random, records, store = np.random.default_rng(seed), [], {}
        for group in range(10):
            for number, has_it in enumerate(random.permutation(8) == 0):
                records.append(replace(template.records[0], idx=f"{group}.{number}", group=str(group)))
                ids = torch.full((100, 2, 1), 0 if has_it else 1, dtype=torch.int16)
                store[records[-1].idx] = replace(template.store[template.records[0].idx], topk_ids=ids)
        labelled = replace(template, store=store, records=[replace(r, token_ids=None) for r in records])
        found.append(rows_of(with_record_labels(labelled, lambda r: r.idx.endswith(".0")))["q_value"].min() < 0.05)
    assert np.mean(found) <= 0.1


def drifting(seed, is_long):
    """Expert 0 of layer 0 has every token from position 60 on. The records that are `is_long` are cut later."""
    labelled, random = simulate_routing(seed, groups=20, sentences=30), np.random.default_rng(seed)
    for routing in labelled.store.values():
        late = routing.topk_ids[60:, 0]
        late[~(late == 0).any(dim=1), 0] = 0
    cut = with_lengths(labelled, lambda record: int(random.uniform(1, 2) * (150 if is_long(record) else 50)))
    return with_record_labels(cut, is_long)


@pytest.mark.parametrize(
    ("design", "is_long"), [("between groups", lambda r: int(r.group) % 2), ("paired", lambda r: r.idx.endswith(".1"))]
)
def test_longer_chains_are_a_finding_about_length_and_not_about_experts(design, is_long):
    labelled = drifting(0, is_long)
    analysis = analysis_of(labelled)
    assert analysis.tables["verdicts"].is_empty() and set(analysis.tables["labels"]["design"]) == {design}
    assert any("Chains with “on” are longer" in sentence for sentence in routing_findings(analysis))
    on, off = ([r.length for r in labelled.records if is_long(r) == side] for side in (True, False))
    row = analysis.tables["lengths"].row(1, named=True)
    assert row["mean_tokens"] == np.mean(on) and row["ci_low"] < np.mean(on) - np.mean(off) < row["ci_high"]


def test_between_groups_is_least_squares_with_a_dummy_for_each_position():
    simulated = simulate_routing(0, groups=12, sentences=40)
    cut = with_lengths(simulated, lambda record: (20, 35, 50)[int(record.group) % 3])
    labelled = with_record_labels(cut, lambda record: int(record.group) in (0, 1, 2, 4, 5, 8))
    stops = {20: 15, 35: 27, 50: 38}  # without the last quarter
    dummies = np.concatenate([np.eye(38)[: stops[r.length]] for r in labelled.records])
    on = np.concatenate([r.mask(2)[: stops[r.length], 1:] for r in labelled.records])
    y = np.concatenate([chosen(labelled, r)[: stops[r.length]] for r in labelled.records])
    expected = np.linalg.lstsq(np.hstack([on, dummies]), y)[0][0]
    np.testing.assert_allclose(rows_of(labelled)["risk_difference"], expected, atol=1e-10)


def test_the_order_of_the_records_changes_nothing():
    labelled = drifting(0, lambda record: record.idx.endswith(".1"))
    one, other = rows_of(labelled), rows_of(replace(labelled, records=labelled.records[::-1]))
    np.testing.assert_allclose(one.drop("label").to_numpy(), other.drop("label").to_numpy(), atol=1e-9)


def one_label(labelled, mask_of):
    records = []
    for record in labelled.records:
        edges = np.flatnonzero(np.diff(mask_of(record), prepend=False, append=False)).reshape(-1, 2)
        records.append(replace(record, spans=np.column_stack([edges, np.zeros(len(edges), dtype=int)])))
    return replace(labelled, labels=["x"], records=records)


@pytest.mark.parametrize(
    "mask_of",
    [
        lambda record: np.append(False, record.token_ids[:-1] == 1),
        lambda record: np.isin(np.arange(record.length), record.sentence_starts),
    ],
    ids=["after a token", "first in a sentence"],
)
def test_a_label_that_its_context_decides_does_not_stand_out(mask_of):
    labelled = one_label(simulate_routing(0), mask_of)
    for record in labelled.records:
        ids = labelled.store[record.idx].topk_ids
        ids[torch.from_numpy(mask_of(record)) & ~(ids[:, 0] == 5).any(dim=1), 0, 0] = 5
    assert find_specialists(labelled).verdicts.filter(layer=0, expert=5)["verdict"].to_list() == ["beyond the token"]


@pytest.mark.parametrize("word", ["the", "is", "and", "of"])
def test_the_word_after_a_word_does_not_stand_out_in_real_routing(word):
    found = find_specialists(label_routing(sample_path("capture"), patterns={"x": rf"(?<=\b{word} )\w+"}))
    assert set(found.verdicts["verdict"]) == {"preferred", "beyond the token"}


def test_an_effect_that_every_word_has_does_not_stand_out():
    """Each of 40 words sends its sentence to an expert of its own. The label is one of those words."""
    labelled = simulate_routing(0, shape=(40, 8, 1))

    def has(word, record):
        return np.isin(record.sentences, record.sentences[record.token_ids == word])

    for record, word in product(labelled.records, range(40)):
        moved = has(10 + word, record) & (np.arange(record.length) % (3 if word == 5 else 2) == 0)
        labelled.store[record.idx].topk_ids[moved, word, 0] = 7
    found = find_specialists(one_label(labelled, lambda record: has(15, record)))
    assert found.verdicts.filter(layer=5, expert=7)["verdict"].to_list() == ["beyond the token"]
    assert (
        len(found.calibration) >= 100 and found.labels["in_context_bar"][0] == found.calibration["surest_effect"].max()
    )


def test_a_planted_specialist_stands_out_in_a_sample_of_a_large_store(monkeypatch):
    monkeypatch.setattr(context, "MAX_TOKENS", 20_000)
    labelled = simulate_routing(0, groups=80, sentences=15, planted={("b", 1, 3): 0.2})
    assert 20_000 <= len(context.Sample(labelled).mask) < 22_000 < labelled.tokens / 2
    row = find_specialists(labelled).verdicts.filter(label="b", layer=1, expert=3).row(0, named=True)
    assert row["verdict"] == "stands out" and row["in_context_ci_low"] < 0.2 < row["in_context_ci_high"]


@pytest.mark.parametrize("is_short", [lambda r: int(r.group) % 2, lambda r: r.idx.endswith(".1")])
def test_a_short_chains_ending_is_not_compared_with_a_long_ones_middle(is_short):
    random = np.random.default_rng(0)
    simulated = simulate_routing(0, groups=40, sentences=60)
    labelled = with_lengths(simulated, lambda r: random.integers(60, 100) if is_short(r) else random.integers(200, 300))
    for routing in labelled.store.values():
        routing.topk_ids[:, 0] = torch.arange(1, 5)
        routing.topk_ids[-15:, 0, 0] = 0
    labelled = replace(with_record_labels(labelled, is_short), labels=["off", "on", "held out"])
    found = find_specialists(labelled)
    assert abs(found.specialists.filter(label="on", layer=0, expert=0)["risk_difference"].item()) < 0.005
    assert found.verdicts.is_empty() and probe_labels(labelled)["gap_ci_low"].max() < 0


def test_one_span_in_each_record_is_compared_as_a_span():
    pairs = read_twice(0, groups=12, moved=0)
    records = [replace(r, spans=np.array([(40, 60, r.spans[0, 2])])) for r in pairs.records]
    for record in records[1::2]:
        pairs.store[record.idx].topk_ids[40:60, 0] = torch.arange(4)
        pairs.store[record.idx].topk_ids[:40, 1] = torch.arange(4)  # outside the span
    labelled = replace(pairs, records=records)
    off, on = (np.mean([chosen(labelled, r)[40:60] for r in records[side::2]], axis=(0, 1)) for side in (0, 1))
    np.testing.assert_allclose(rows_of(labelled)["risk_difference"], on - off, atol=1e-12)
    assert probe_labels(labelled)["accuracy"][0] == 1


@pytest.mark.parametrize("is_on", [lambda r: int(r.group) % 2, lambda r: r.idx.endswith(".1")])
def test_a_pattern_does_not_bring_in_records_whose_field_is_null(is_on):
    labelled = with_record_labels(simulate_routing(0, groups=30, sentences=15), is_on)
    records = [replace(r, spans=r.spans[: int(not r.idx.endswith(".2"))]) for r in labelled.records]
    matched = [replace(r, spans=np.vstack([r.spans, (3, 12, 2)])) for r in records]
    alone = find_specialists(replace(labelled, records=records))
    both = find_specialists(replace(labelled, labels=["off", "on", "pattern"], records=matched))
    columns = ["layer", "expert", "risk_difference", "ci_low", "within_token_ci_low"]
    assert both.specialists.filter(label="on")[columns].equals(alone.specialists.filter(label="on")[columns])
    assert both.lengths.equals(alone.lengths)


def test_a_label_on_nearly_all_of_every_record_is_compared_by_token():
    labelled = one_label(simulate_routing(0), lambda record: np.arange(record.length) > 0)
    assert find_specialists(labelled).labels["design"].to_list() == ["tokens"]


@pytest.mark.parametrize("groups", [5, 6, 7, 8])
def test_a_large_effect_in_a_few_pairs_is_found_beside_another_label(groups):
    pairs = read_twice(0, groups=groups, moved=1)
    for record in pairs.records[::2]:
        pairs.store[record.idx].topk_ids[:, 0] = torch.arange(1, 5)
    records = [replace(r, spans=np.vstack([r.spans, (3, 12, 2)])) for r in pairs.records]
    assert rows_of(replace(pairs, labels=["off", "on", "pattern"], records=records))["q_value"][0] < 0.05


def test_a_label_without_a_bar_is_not_said_to_have_failed_it():
    analysis = analysis_of(simulate_routing(seed=1, planted={("b", 1, 3): 0.25}))
    assert any(text.startswith("“b”") and "1 standing out" in text for text in routing_findings(analysis))
    analysis.tables["labels"] = analysis.tables["labels"].with_columns(in_context_bar=None)
    analysis.tables["verdicts"] = analysis.tables["verdicts"].with_columns(verdict=pl.lit("beyond the token"))
    sentences = routing_findings(analysis)
    assert "too few placebos" in sentences[0] and not any("0 standing out" in text for text in sentences)


def test_a_short_label_in_every_chain_has_its_placebos():
    """An answer is in each chain once, more evenly than any word."""
    labels = find_specialists(label_routing(sample_path("capture"))).labels
    assert "answer" in labels["label"] and labels["placebos"].to_list() == [20 * 7] * 7

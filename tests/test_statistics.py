"""Every statistic against a plain reference, and the inference against simulations whose truth is known."""

from collections import Counter
from dataclasses import replace
from itertools import permutations, product

import numpy as np
import polars as pl
import pytest
import torch
from scipy import stats

from analysis_lib.core.errors import InputError
from analysis_lib.core.files import sample_path
from analysis_lib.routing import probe
from analysis_lib.routing.joining import label_routing
from analysis_lib.routing.labelled import LabelledRecord, LabelledRouting
from analysis_lib.routing.shards import RecordRouting
from analysis_lib.routing.specialists import find_specialists
from analysis_lib.routing.stats.effects import effect_table, estimate_effects
from analysis_lib.routing.stats.simulation import simulate_routing, with_lengths, with_moved_labels, with_record_labels
from analysis_lib.routing.usage import expert_usage

COLUMNS = (
    "label layer expert n_tokens n_groups rate risk_difference ci_low ci_high q_value npmi within_token_difference"
)
COLUMNS += " within_token_ci_low within_token_ci_high within_token_q_value"


def effects_of(labelled):
    return effect_table(labelled, estimate_effects(labelled, []), labelled.labels)


@pytest.fixture(scope="module")
def small():
    """Seven groups with scattered records, overlapping labels, unlabelled tokens, uneven gates and missing layers."""
    labelled, random = simulate_routing(3, groups=7, sentences=10, shape=(3, 6, 2), lexical=1), np.random.default_rng(0)
    records = [
        replace(r, spans=np.vstack([r.spans[random.random(len(r.spans)) < 0.8], [(3, 25, 3)]]))
        for r in labelled.records
    ]
    generator = torch.Generator().manual_seed(0)
    store = {
        idx: replace(r, topk_gates=torch.rand(r.topk_ids.shape, generator=generator))
        for idx, r in labelled.store.items()
    }
    return replace(labelled, store=store, records=list(random.permutation(records)), layers=[1, 4, 5])


def flat(labelled):
    """A row for each token: labels, chosen cells, token id and group."""
    x = np.concatenate([record.mask(len(labelled.labels)) for record in labelled.records])
    ids = np.concatenate([labelled.store[record.idx].topk_ids for record in labelled.records])
    y = (ids[..., None] == np.arange(labelled.num_experts)).any(axis=2).reshape(len(x), -1)
    tokens = np.concatenate([record.token_ids for record in labelled.records])
    groups = np.concatenate([[record.group] * record.length for record in labelled.records])
    kept = x.any(axis=1) | (x.shape[1] == 1)
    return x[kept].astype(float), y[kept].astype(float), tokens[kept], groups[kept]


def demeaned(values, strata):
    result = values.copy()
    for stratum in set(strata):
        result[strata == stratum] -= values[strata == stratum].mean(axis=0)
    return result


def reference(x, y, strata, groups):
    """The slope of each column of y on x, its interval and its p-value, by refitting without each group."""

    def slope(rows):
        residual = demeaned(x[rows], strata[rows])
        return residual @ demeaned(y[rows], strata[rows]) / (residual @ residual)

    estimate, residual = slope(slice(None)), demeaned(x, strata)
    count = min(len(set(groups[side])) for side in (residual > 1e-9, residual < -1e-9))
    if count < 5:
        return estimate, *[estimate * np.nan] * 3
    left_out = np.array([slope(groups != group) for group in set(groups)])
    rates, weight = y - demeaned(y, strata), residual @ residual
    floor = np.maximum(y.mean(axis=0) * (1 - y.mean(axis=0)), residual**2 @ (rates * (1 - rates)) / weight) / weight
    floor = np.maximum(floor, (1.5 / weight) ** 2)
    error = np.sqrt(np.maximum((len(left_out) - 1) * left_out.var(axis=0), floor))
    margin = stats.t.ppf(0.975, count - 1) * error
    return estimate, estimate - margin, estimate + margin, 2 * stats.t.sf(abs(estimate) / error, count - 1)


def benjamini_hochberg(p_values):
    tested = p_values[~np.isnan(p_values)]
    scaled = np.array([p * len(tested) / (tested <= p).sum() for p in tested])
    return [np.nan if np.isnan(p) else scaled[tested >= p].min() for p in p_values]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("labels", [6, 1])
def test_effects_are_those_of_refitting_without_each_group(small, labels):
    records = [replace(record, spans=record.spans[record.spans[:, 2] < labels]) for record in small.records]
    labelled = replace(small, records=records, labels=small.labels[:labels])
    found, (x, y, tokens, groups) = find_specialists(labelled).specialists, flat(labelled)
    assert found.columns == COLUMNS.split()
    assert found.group_by("label").agg(pl.col("risk_difference").diff().max() <= 0)["risk_difference"].all()
    found = found.sort("label", "layer", "expert")
    assert found.select("label", "layer", "expert").rows() == list(product(labelled.labels, [1, 4, 5], range(6)))

    def same(name, expected):
        np.testing.assert_allclose(found[name].to_numpy(), np.ravel(expected), atol=1e-9, err_msg=name)

    on = x.T.astype(bool)
    same("n_tokens", [[rows.sum()] * 18 for rows in on])
    same("n_groups", [[len(set(groups[rows]))] * 18 for rows in on])
    same("rate", [y[rows].mean(axis=0) for rows in on])
    same("risk_difference", [y[rows].mean(axis=0) - y[~rows].mean(axis=0) for rows in on])
    joint = x.T @ y / len(x)
    npmi = np.log(joint / np.outer(x.mean(axis=0), y.mean(axis=0))) / -np.log(joint)
    same("npmi", np.where((joint == 0) & np.outer(x.any(axis=0), y.any(axis=0)), -1, npmi))
    for name, prefix, strata in [
        ("risk_difference", "", tokens * 0),
        ("within_token_difference", "within_token_", tokens),
    ]:
        estimate, low, high, p_values = np.stack([reference(column, y, strata, groups) for column in x.T], axis=1)
        assert np.isfinite(low).any() and (labels == 1 or np.isnan(low).any())
        for column, expected in {name: estimate, f"{prefix}ci_low": low, f"{prefix}ci_high": high}.items():
            same(column, expected)
        same(f"{prefix}q_value", benjamini_hochberg(p_values.ravel()))


def test_a_placebo_is_estimated_as_a_label_would_be(small):
    late = [
        replace(r, spans=np.array([(0, r.length // 2 + r.length % 2, 0), (r.length - r.length // 2, r.length, 1)]))
        for r in small.records
    ]
    found = find_specialists(replace(small, records=late, labels=["early", "late"]))
    numbers = found.specialists.filter(label="late").drop("label")
    assert found.placebos.filter(placebo="last 1/2 of the chain").drop("placebo", "kind")[
        "within_token_ci_low"
    ].to_list() == pytest.approx(numbers["within_token_ci_low"].to_list())


def test_a_label_that_is_only_a_position_does_not_stand_out():
    labelled = simulate_routing(0)
    records = [
        replace(r, spans=np.array([(0, r.length // 4, 0), (r.length // 4, r.length, 1)])) for r in labelled.records
    ]
    for record in records:
        early = labelled.store[record.idx].topk_ids[: record.length // 4, 0]
        early[~(early == 5).any(dim=1), 0] = 5
    verdicts = find_specialists(replace(labelled, records=records, labels=["setup", "rest"])).verdicts
    assert verdicts.filter(label="setup", layer=0, expert=5)["verdict"].to_list() == ["beyond the token"]


def test_min_effect_changes_the_verdicts_and_not_the_table():
    labelled = simulate_routing(1, planted={("b", 1, 3): 0.25})
    low, high = (find_specialists(labelled, min_effect=least) for least in (0.05, 0.4))
    assert low.specialists.equals(high.specialists) and (len(low.verdicts), len(high.verdicts)) == (1, 0)


def test_usage_is_what_a_loop_over_tokens_counts(small):
    load, mass, pairs, repeats, followed, places, by_token, best = (Counter() for _ in range(8))
    seen, in_bin = Counter(), Counter()
    for record in small.records:
        ids, gates = (
            array.tolist() for array in (small.store[record.idx].topk_ids, small.store[record.idx].topk_gates)
        )
        for position, token in enumerate(record.token_ids.tolist()):
            start = 2 ** position.bit_length() // 2
            seen[token] += 1
            in_bin[start] += 1
            for column, layer in enumerate(small.layers):
                pairs.update((layer, i, layer, j) for i, j in permutations(ids[position][column], 2))
                for later, others in zip(small.layers[column + 1 :][:1], ids[position][column + 1 :], strict=False):
                    pairs.update((layer, i, later, j) for i, j in product(ids[position][column], others))
                for expert, gate in zip(ids[position][column], gates[position][column], strict=True):
                    load[layer, expert] += 1
                    mass[layer, expert] += gate
                    places[layer, expert, start] += 1
                    by_token[layer, expert, token] += 1
                    best[layer, expert, record.idx] = max(best[layer, expert, record.idx], gate)
                    if position + 1 < record.length:
                        followed[layer, expert] += 1
                        repeats[layer, expert] += expert in ids[position + 1][column]

    usage, total = expert_usage(small), small.tokens
    for layer, expert, tokens, rate, gate_mass, *_ in usage.load.rows():
        assert (tokens, rate, gate_mass) == pytest.approx(
            (load[layer, expert], load[layer, expert] / total, mass[layer, expert])
        )
    found = pl.concat([usage.coactivation, usage.transitions]).rows()
    assert {row[:4]: row[4] for row in found} == pairs
    assert all(row[5:] == (row[4] / load[row[:2]], load[row[2:4]] / total) for row in found)
    for row in usage.persistence.filter(pl.col("tokens") > 0).rows():
        assert row[-1] == repeats[row[:2]] / followed[row[:2]]
    for layer, expert, start, _, tokens, rate in usage.positions.rows():
        assert (tokens, rate) == (in_bin[start], places[layer, expert, start] / in_bin[start])
    for cell in load:
        above = [token for token, count in seen.items() if by_token[*cell, token] * total > count * load[cell]]
        level = 2 * stats.norm.cdf(2) - 1
        least = {t: stats.binomtest(by_token[*cell, t], seen[t]).proportion_ci(level, "wilson").low for t in above}
        top = usage.top_tokens.filter(layer=cell[0], expert=cell[1])
        assert [least[token] for token in top["token_id"]] == pytest.approx(sorted(least.values(), reverse=True)[:10])
        assert top["tokens"].to_list() == [by_token[*cell, token] for token in top["token_id"]]
        contexts = usage.top_contexts.filter(layer=cell[0], expert=cell[1])
        assert contexts["gate"].to_list() == sorted((g for key, g in best.items() if key[:2] == cell), reverse=True)[:5]
        for idx, position, gate in contexts.select("idx", "position", "gate").rows():
            assert gate in small.store[idx].topk_gates[position, small.layers.index(cell[0])].tolist()


@pytest.mark.parametrize("wrong", [-1, 6, "twice"])
def test_ids_that_cannot_be_counted_are_refused(small, wrong):
    idx = small.records[0].idx
    ids = small.store[idx].topk_ids.clone()
    ids[4, 1, 0] = ids[4, 1, 1] if wrong == "twice" else wrong
    for statistic in (expert_usage, find_specialists):
        with pytest.raises(InputError, match=f"Record '{idx}': token 4"):
            statistic(replace(small, store=small.store | {idx: replace(small.store[idx], topk_ids=ids)}))


def null_rates(tables, prefix):
    frames = [table.drop_nulls(f"{prefix}q_value") for table in tables]
    discoveries = np.mean([(frame[f"{prefix}q_value"] < 0.05).any() for frame in frames])
    return discoveries, pl.concat(frames).select(
        ((pl.col(f"{prefix}ci_low") <= 0) & (pl.col(f"{prefix}ci_high") >= 0)).mean()
    ).item()


def test_correlation_within_records_is_not_a_discovery():
    tables = [effects_of(simulate_routing(seed, sentences=40)) for seed in range(60)]
    for prefix in ("", "within_token_"):
        discoveries, coverage = null_rates(tables, prefix)
        assert discoveries <= 0.05 and 0.94 <= coverage <= 0.99


def test_real_routing_with_moved_labels_is_not_a_discovery():
    real = label_routing(sample_path("capture"), group_field="topic")
    real = replace(real, store=dict(real.store))
    tables = [effects_of(with_moved_labels(real, seed)) for seed in range(20)]
    for prefix in ("", "within_token_"):
        discoveries, coverage = null_rates(tables, prefix)
        assert discoveries <= 0.05 and 0.94 <= coverage <= 0.998
    assert (effects_of(real)["q_value"] < 0.05).sum() > 100


def test_a_lexical_effect_is_found_but_not_within_token():
    tables = [effects_of(simulate_routing(seed, sentences=40, lexical=1.5)) for seed in range(40)]
    assert null_rates(tables, "")[0] == 1
    assert null_rates(tables, "within_token_")[0] <= 0.05


def test_planted_specialists_are_found():
    rows = pl.concat(
        effects_of(simulate_routing(seed, planted={("b", 1, 3): 0.2})).filter(label="b", layer=1, expert=3)
        for seed in range(20)
    )
    assert (rows["q_value"] < 0.05).mean() >= 0.85 and (rows["within_token_q_value"] < 0.05).mean() >= 0.85


@pytest.mark.parametrize("width", [6, 90])
def test_the_probe_is_ridge_tuned_without_the_fold_that_it_predicts(width):
    random = np.random.default_rng(0)
    labels, folds = random.integers(3, size=60), np.arange(60) % 5
    features = random.normal(size=(60, width)) + np.eye(3, width)[labels]

    def fitted(train, test, penalty):
        centre, targets = features[train].mean(axis=0), np.eye(3)[labels[train]]
        centred = features[train] - centre
        weights = np.linalg.solve(centred.T @ centred + penalty * np.eye(width), centred.T @ targets)
        return ((features[test] - centre) @ weights + targets.mean(axis=0)).argmax(axis=1)

    def inner_hits(fold, penalty):
        others = [other for other in range(5) if other != fold]
        return sum(
            (fitted((folds != fold) & (folds != n), folds == n, penalty) == labels[folds == n]).sum() for n in others
        )

    found = probe.nested_predictions(np.column_stack([features, np.ones(60)]), labels, folds)
    for fold in range(5):
        penalty = max(probe._PENALTIES, key=lambda penalty: inner_hits(fold, penalty))  # noqa: B023
        for other in range(5):
            train = (folds != fold) & (folds != other)
            assert found[other, folds == fold].tolist() == fitted(train, folds == fold, penalty).tolist()


def test_the_probe_cannot_learn_a_label_by_recognising_its_group():
    labelled = simulate_routing(0, groups=30, sentences=30, shape=(4, 16, 4))
    records = [
        replace(r, spans=np.column_stack([r.spans[:, :2], [int(r.group) % 2] * len(r.spans)])) for r in labelled.records
    ]
    for record in records:  # each group gets experts of its own
        ids = labelled.store[record.idx].topk_ids
        ids[:] = torch.from_numpy(np.random.default_rng(int(record.group)).permutation(16))[ids.long()]
    labelled = replace(labelled, records=records, labels=["even", "odd"])
    leaky = replace(labelled, records=[replace(record, group=record.idx) for record in records])
    honest, inflated = (probe.probe_labels(data).row(0, named=True) for data in (labelled, leaky))
    assert honest["ci_low"] < 0.5 < inflated["ci_low"]


def test_noise_does_not_predict_a_label_that_goes_with_length():
    random, store, records = np.random.default_rng(0), {}, []
    for number in range(200):
        ids = torch.from_numpy(random.random((100 + 200 * (number % 2), 4, 32)).argsort()[..., :2])
        store[number] = RecordRouting(number, ids, ids)
        records.append(LabelledRecord(number, str(number), len(ids), np.array([(0, len(ids), number % 2)])))
    routing, majority = probe.probe_labels(
        LabelledRouting(store, list(range(4)), 32, 2, ["a", "b"], records)
    ).to_dicts()
    assert routing["ci_low"] < 0.5 == majority["accuracy"]


def test_the_bag_of_tokens_gets_credit_for_a_lexical_label():
    routing, tokens, majority = probe.probe_labels(simulate_routing(0, lexical=1.5))["accuracy"]
    assert tokens > routing > majority + 0.1


def test_the_words_do_not_give_a_records_length_away():
    simulated = simulate_routing(0, groups=40, sentences=40)
    cut = with_lengths(simulated, lambda record: 40 + 200 * (int(record.group) % 2))
    _, words, majority = probe.probe_labels(with_record_labels(cut, lambda record: int(record.group) % 2)).to_dicts()
    assert majority["accuracy"] <= words["accuracy"] < 0.7


def test_the_probes_interval_covers_chance_and_no_baseline_is_below_it():
    covered = []
    for seed in range(30):  # every sentence has its group's label, but for the first
        simulated = simulate_routing(seed, groups=12, sentences=6)
        for record in simulated.records:
            record.spans[:, 2] = (int(record.group) + (record.spans[:, 0] == 0)) % 2
        routing, words, majority = probe.probe_labels(replace(simulated, labels=["even", "odd"])).to_dicts()
        assert words["accuracy"] >= majority["accuracy"]
        covered.append(routing["ci_low"] <= 0.5 <= routing["ci_high"])
    assert np.mean(covered) >= 0.93


def test_each_source_of_labels_has_a_probe_of_its_own():
    labelled = label_routing(sample_path("capture"), label_field="spans", patterns={"x": r"\d+", "y": "the"})
    found, alone = probe.probe_labels(labelled), probe.probe_labels(label_routing(sample_path("capture")))
    assert found.filter(source="spans").equals(alone) and len(found.filter(source="patterns")) == 3


def test_no_interval_is_a_point_or_leaves_its_range():
    labelled = simulate_routing(0, groups=8, sentences=20, shape=(1, 8, 1))
    for record in labelled.records:  # expert 0 is exactly label a, and experts from 2 on are never chosen
        labelled.store[record.idx].topk_ids[:, 0, 0] = torch.from_numpy(~record.mask(6)[:, 0])
        record.spans[:, 2] = record.spans[:, 2] > 0
    table = find_specialists(replace(labelled, labels=["a", "rest"])).specialists
    for prefix in ("", "within_token_"):
        low, high = table.select(f"{prefix}ci_low", f"{prefix}ci_high").drop_nulls()
        assert (low < high).all() and (low.min(), high.max()) == (-1, 1)

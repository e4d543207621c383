"""No interval has zero width, or leaves the range of what it estimates."""

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from analysis_lib.scoring.bootstrap import measure_rows
from analysis_lib.scoring.perplexity import perplexity_figures
from analysis_lib.scoring.score_tables import score_tables
from analysis_lib.yamlbert.evaluation import accuracy


def answers(right, families=None):
    label = 1 - np.asarray(right, dtype=int)
    family = np.arange(len(label)) if families is None else families
    rows = pl.DataFrame({"dataset": "d", "family": family, "label": label, "logits": [[2.0, 0]] * len(label)})
    return rows.with_columns(target=pl.concat_list(1.0 - pl.col("label"), 1.0 * pl.col("label")))


@pytest.mark.parametrize("right", [0, 1, 50, 99, 100])
def test_independent_answers_get_the_binomial_interval_and_none_is_a_point(right):
    rows = answers(np.arange(100) < right).with_columns(
        panel=pl.lit("a"), type=pl.lit("noul"), code_mass=1.0, skipped=None
    )
    rows = rows.with_columns(options=pl.lit(["no", "yes"]), choices=pl.lit([0]), chosen_places=pl.lit([0]))
    folds = pl.concat([rows.with_columns(fold=pl.lit(fold)) for fold in ("temperature", "development")])
    fitted, tables = score_tables(folds, 200, 0)
    for table in (tables["measures"], tables["reliability"]):
        found = table.select("ci_low", "ci_high").row(0)
        assert found == pytest.approx(stats.binomtest(right, 100).proportion_ci(), abs=0.002)
        assert (table["ci_high"] - table["ci_low"]).min() > 1e-6
    low, high = fitted["temperature_interval"]
    assert low is None or 0.01 <= low < high <= 100


def test_an_accuracy_near_one_is_covered_although_families_go_together():
    random, covered = np.random.default_rng(0), []
    for _ in range(200):
        right = random.random(80) < random.beta(4.85, 0.15, 20).repeat(4)
        found = measure_rows(answers(right, np.arange(80) // 4), 1, 100, 0)[0]
        covered.append(found["ci_low"] <= 0.97 <= found["ci_high"] <= 1)
    assert np.mean(covered) >= 0.93


@given(st.lists(st.tuples(st.integers(1, 50), st.booleans(), st.booleans()), min_size=5, max_size=8))
def test_the_gain_over_a_count_table_stays_within_its_range(documents):
    rows = [(keys, keys * own, keys, keys * baseline, 0) for keys, own, baseline in documents]
    found = accuracy(pl.DataFrame(rows, ["keys", "top1", "top5", "baseline_top1", "unknown_targets"], orient="row"))
    low, high = found["gain_interval"]
    assert -1 <= low < high <= 1 and low <= found["top1"] - found["baseline_top1"] <= high


def test_passages_that_are_all_alike_give_no_interval():
    figures = perplexity_figures(pl.DataFrame({"nats": [31.7] * 6, "tokens": 10, "bytes": 40}))
    assert (figures["perplexity_interval"], figures["bits_per_byte_interval"]) == (None, None)

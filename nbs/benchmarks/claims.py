"""The inputs of validity.ipynb, each a function from a seed to what one analysis claimed.

It uses public names and the simulation alone, so that an earlier revision of the package can run it too:
`python claims.py ANCHORS PAIRS` prints every rate as JSON, given granite's captures of Thought Anchors and of the
samples under two system prompts.
"""

import json
import multiprocessing
import sys
import warnings
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import polars as pl
import torch

from analysis_lib.core.files import sample_path
from analysis_lib.routing.joining import label_routing
from analysis_lib.routing.probe import probe_labels
from analysis_lib.routing.specialists import find_specialists
from analysis_lib.routing.stats.simulation import simulate_routing, with_lengths, with_moved_labels, with_record_labels

SHAPE = (4, 32, 4)
WORDS = "the|a|is|of|to|and|so|that|I|in|it|we|by|for|are|be|with|at|not|this"
stores = {"samples": sample_path("capture")}


@cache
def real(name):
    fields = {"anchors": {"group_field": "problem_id"}, "pairs": {"label_field": "system", "group_field": "problem"}}
    labelled = label_routing(stores[name], **fields.get(name, {}))
    return replace(labelled, store=dict(labelled.store))


def verdicts(labelled, is_null=True):
    """Whether any expert got each verdict, and if the truth is zero, the share of intervals that cover it."""
    found = find_specialists(labelled)
    claims = {"preferred": len(found.verdicts) > 0, "stands out": "stands out" in found.verdicts["verdict"]}
    if is_null:
        for name, prefix in (("coverage", ""), ("coverage within token", "within_token_")):
            covers = (pl.col(f"{prefix}ci_low") <= 0) & (pl.col(f"{prefix}ci_high") >= 0)
            claims[name] = found.specialists.select(covers.mean()).item()
        claims["discovery"] = (found.specialists["q_value"] < 0.05).any()
    return claims


def coin(seed, names):
    """Half of `names`, at random."""
    names = sorted(set(names))
    return set(np.random.default_rng(seed).permutation(names)[: len(names) // 2])


def without_group_field(labelled):
    """`labelled` through files, in which only a shared prompt shows a group."""
    with TemporaryDirectory() as folder:
        ids = torch.cat([labelled.store[record.idx].topk_ids for record in labelled.records])
        shard = {
            "sample_ids": [r.idx for r in labelled.records],
            "sample_lengths": [r.length for r in labelled.records],
        }
        torch.save(shard | {"topk_ids": dict(enumerate(ids.unbind(1)))}, Path(folder, "shard_0000.pt"))
        rows = [
            {"idx": r.idx, "prompt": f"Problem {r.group}", "token_ids": r.token_ids.tolist(), "on": int(r.spans[0, 2])}
            for r in labelled.records
        ]
        Path(folder, "records.json").write_text(json.dumps(rows))
        joined = label_routing(folder, Path(folder, "records.json"), label_field="on", num_experts=labelled.num_experts)
        return replace(joined, store=dict(joined.store))


def source(kind, seed, tokens=1000, **options):
    """Simulated routing, or the first `tokens` of each of granite's real chains."""
    if kind == "simulated":
        return simulate_routing(seed, shape=SHAPE, **options)
    return with_lengths(real(kind), lambda record: tokens)


def rollouts(kind, seed):
    labelled = source(kind, seed, groups=14, sentences=20)
    on = coin(seed, labelled.groups)
    return verdicts(without_group_field(with_record_labels(labelled, lambda record: record.group in on)))


def by_pattern(pattern, seed):
    return verdicts(
        label_routing(stores["samples"], patterns={"x": pattern.format(WORDS.split("|")[seed])}), is_null=False
    )


def marked(labelled, mask_of):
    """`labelled` with one label, on the tokens where `mask_of` a record is true."""
    records = []
    for record in labelled.records:
        edges = np.flatnonzero(np.diff(mask_of(record), prepend=False, append=False)).reshape(-1, 2)
        records.append(replace(record, spans=np.column_stack([edges, np.zeros(len(edges), dtype=int)])))
    return replace(labelled, labels=["x"], records=records)


def common_words(labelled):
    counts = np.bincount(np.concatenate([record.token_ids for record in labelled.records]))
    texts = labelled.token_texts
    return [n for n in np.argsort(-counts).tolist() if texts.get(n, "").strip().isalpha() and len(texts[n]) > 2]


def sentence_numbers(record):
    return np.searchsorted(record.sentence_starts, np.arange(record.length), side="right") - 1


def after_a_token(kind, seed):
    labelled = source(kind, seed, tokens=2000)
    word = common_words(labelled)[seed]
    return verdicts(marked(labelled, lambda record: np.append(False, record.token_ids[:-1] == word)), is_null=False)


def place_in_sentence(kind, seed):
    def mask_of(record):
        return np.arange(record.length) - record.sentence_starts[sentence_numbers(record)] == seed

    return verdicts(marked(source(kind, seed, tokens=2000), mask_of), is_null=False)


def sentence_with_a_word(kind, seed):
    labelled = source(kind, seed, tokens=2000)
    word = common_words(labelled)[seed]

    def mask_of(record):
        return np.isin(sentence_numbers(record), sentence_numbers(record)[record.token_ids == word])

    return verdicts(marked(labelled, mask_of), is_null=False)


def moved(kind, seed):
    return verdicts(with_moved_labels(source(kind, seed), seed))


def drifting(labelled, seed):
    """Makes expert 0 of each layer likelier as a simulated chain goes on."""
    random = np.random.default_rng(seed)
    for routing in labelled.store.values():
        ids = routing.topk_ids.numpy()
        takes = random.random(ids.shape[:2]) < np.arange(len(ids))[:, None] / 600
        ids[takes & ~(ids == 0).any(axis=2), -1] = 0
    return labelled


def longer(kind, seed, paired=False):
    """The records on the label are only cut later than the rest."""
    labelled = source(kind, seed, groups=24)
    if kind == "simulated":
        labelled = drifting(labelled, seed)
    name = (lambda record: record.idx) if paired else (lambda record: record.group)
    on, random = coin(seed, map(name, labelled.records)), np.random.default_rng(seed)
    cut = with_lengths(labelled, lambda record: int(random.uniform(1, 2) * (200 if name(record) in on else 40)))
    return with_record_labels(cut, lambda record: name(record) in on)


def longer_middles(kind, seed):
    """Every record has its real opening and last 25 tokens. Those on the label have more in between."""
    labelled, random, store, records = real(kind), np.random.default_rng(seed), {}, []
    on = coin(seed, [record.idx for record in labelled.records])
    for record in labelled.records:
        kept = np.r_[: min(record.length - 25, int(random.uniform(1, 2) * (300 if record.idx in on else 75))), -25:0]
        store[record.idx] = replace(labelled.store[record.idx], topk_ids=labelled.store[record.idx].topk_ids[kept])
        records.append(replace(record, length=len(kept), token_ids=record.token_ids[kept], sentence_starts=None))
    return verdicts(with_record_labels(replace(labelled, store=store, records=records), lambda r: r.idx in on))


def within_problems(kind, seed, effect=0.0):
    """One rollout of each problem has the label, and expert 1 of layer 0 is `effect` likelier there."""
    labelled, random = source(kind, seed, groups=16, sentences=20), np.random.default_rng(seed)
    on = {records[random.integers(len(records))].idx for records in labelled.groups.values()}
    return planted(with_record_labels(labelled, lambda record: record.idx in on), "on", effect, seed)


def swapped_prompts(seed):
    """Two real readings of each chain, of which one at random has the label."""
    labelled, random = real("pairs"), np.random.default_rng(seed)
    on = {records[random.integers(2)].idx for records in labelled.groups.values()}
    return verdicts(with_record_labels(labelled, lambda record: record.idx in on))


def two_prompts(seed):
    found = find_specialists(real("pairs")).specialists
    return {"experts": found.filter(pl.col("q_value") < 0.05).n_unique(["layer", "expert"])}


def planted(labelled, label, effect, seed):
    """`labelled` with expert 1 of its first layer chosen on `effect` more of the tokens of `label`."""
    random, store = np.random.default_rng(seed), {}
    for record in labelled.records:
        ids = labelled.store[record.idx].topk_ids.clone()
        without = ~(ids[:, 0] == 1).any(dim=1).numpy()
        on = record.mask(len(labelled.labels))[:, labelled.labels.index(label)]
        ids[torch.from_numpy(on & without & (random.random(len(ids)) * without.mean() < effect)), 0, -1] = 1
        store[record.idx] = replace(labelled.store[record.idx], topk_ids=ids)
    return replace(labelled, store=store)


def power(labelled, label):
    found, cell = find_specialists(labelled), {"label": label, "layer": labelled.layers[0], "expert": 1}
    row = found.specialists.filter(**cell).row(0, named=True)
    stands_out = "stands out" in found.verdicts.filter(**cell)["verdict"]
    return {
        "found": row["q_value"] < 0.05,
        "stands out": stands_out,
        "coverage": row["ci_low"] <= 0.1 <= row["ci_high"],
    }


def on_a_common_label(kind, seed):
    labelled = source(kind, seed) if kind == "simulated" else with_moved_labels(source(kind, seed), seed)
    label = "b" if kind == "simulated" else "active_computation"
    return power(planted(labelled, label, 0.1, seed), label)


def on_whole_problems(kind, seed):
    labelled = source(kind, seed, groups=30, sentences=20)
    on = coin(seed, labelled.groups)
    return power(planted(with_record_labels(labelled, lambda record: record.group in on), "on", 0.1, seed), "on")


def probed(labelled):
    """Of two labels that nothing predicts, and that new groups would have equally often."""
    routing, words, majority = probe_labels(labelled).iter_rows(named=True)
    return {
        "coverage": routing["ci_low"] <= 0.5 <= routing["ci_high"],
        "beats the words": words["gap_ci_low"] > 0,
        "words beat chance": words["ci_low"] > majority["accuracy"],
    }


def probe_by_group(kind, seed):
    """Each sentence has its group's label."""
    labelled = source(kind, seed, tokens=300, groups=16, sentences=12)
    on = coin(seed, labelled.groups)
    records = []
    for record in labelled.records:  # the last sentence has the other label, so that it is not one on whole records
        labels = np.full(len(record.spans), record.group in on) ^ (record.spans[:, 0] == record.spans[:, 0].max())
        records.append(replace(record, spans=np.unique(np.column_stack([record.spans[:, :2], labels]), axis=0)))
    return probed(replace(labelled, labels=["off", "on"], records=records))


# A kind of input, its name, the function, and how many runs it gets on simulated routing and on real.
INPUTS = [
    ("null", "Rollouts, a label that goes with the problem, no group_field", rollouts, 200, 60),
    ("null", "Labels moved to other tokens", moved, 100, 40),
    ("null", "The label's chains are only longer", lambda *run: verdicts(longer(*run)), 200, 100),
    ("null", "The same, within problems", lambda *run: verdicts(longer(*run, paired=True)), 200, 100),
    ("null", "The same, and every chain keeps its ending", longer_middles, 0, 100),
    ("null", "One rollout of each problem, at random", lambda *run: verdicts(within_problems(*run)), 200, 100),
    ("meaningless", "The token after a common word", after_a_token, 0, 40),
    ("meaningless", "The nth token of a sentence", place_in_sentence, 0, 10),
    ("meaningless", "Sentences with a common word", sentence_with_a_word, 0, 60),
    ("planted", "On a common label", on_a_common_label, 200, 40),
    ("planted", "On half of the problems", on_whole_problems, 200, 40),
    ("planted", "On one rollout of each problem", lambda *run: power(within_problems(*run, 0.1), "on"), 200, 40),
    ("probe", "Sentences have their group's label", probe_by_group, 200, 100),
    ("probe", "The label's chains are only longer", lambda *run: probed(longer(*run)), 200, 100),
]


def jobs():
    for kind, name, function, simulated, anchors in INPUTS:
        yield kind, name, "simulated", partial(function, "simulated"), simulated
        yield kind, name, "anchors", partial(function, "anchors"), anchors
        if kind == "meaningless":
            yield kind, name, "samples", partial(function, "samples"), anchors
    yield "null", "Two system prompts, swapped at random", "samples", swapped_prompts, 200
    yield "paired", "Two system prompts", "samples", two_prompts, 1
    yield "meaningless", r"The pattern (?<=\bWORD )\w+", "samples", partial(by_pattern, r"(?<=\b{} )\w+"), 20


def rates(number):
    kind, name, routing, function, runs = list(jobs())[number]
    means = pl.DataFrame([function(seed) for seed in range(runs)]).cast(pl.Float64).mean().row(0, named=True)
    return {"kind": kind, "input": name, "routing": routing, "runs": runs} | means


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    stores["anchors"], stores["pairs"] = map(Path, sys.argv[1:])
    with multiprocessing.get_context("fork").Pool(2) as pool:
        for row in pool.imap(rates, [number for number, (*_, runs) in enumerate(jobs()) if runs]):
            print(json.dumps(row), flush=True)

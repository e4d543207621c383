"""The `attribute` pipeline, against the slopes and ablations of a model whose weights are edited."""

from copy import deepcopy

import numpy as np
import polars as pl
import pytest
import torch
from helpers import samples, snapshot, write_jsonl

from analysis_lib.core.errors import InputError
from analysis_lib.models.tiny import tiny_model
from analysis_lib.routing.analysis import analyse_routing
from analysis_lib.routing.attributing import attribute
from analysis_lib.routing.attribution import attribute_experts
from analysis_lib.routing.capture import capture
from analysis_lib.routing.causal import gate_effects
from analysis_lib.routing.causal.gate_effects import mean_effects
from analysis_lib.routing.causal.probes import Probe
from analysis_lib.routing.results import read_analysis
from analysis_lib.routing.stats.onsets import onset_rates

SETTINGS = {"label": "compute", "target_tokens": "The", "candidates": 1, "device": "cpu"}


@pytest.fixture(scope="module")
def run(model_dir, tmp_path_factory):
    folder = tmp_path_factory.mktemp("attribution")
    records = [record | {"reference": str(10 + number)} for number, record in enumerate(samples(8))]
    capture(model_dir, write_jsonl(folder / "in.jsonl", records), folder / "capture")
    analyse_routing(folder / "capture", out=folder / "routing", holdout=0.35, label_field="spans")
    return folder / "routing"


@torch.no_grad()
def target_by_hand(model, tokenizer, run, target):
    """The mean of `target` over the records that were not held out."""
    sides, held_out = {True: [], False: []}, read_analysis(run).summary["held_out"]
    starts = {record.idx: record.sentence_starts for record in read_analysis(run).labelled.records}
    openers = tokenizer.convert_tokens_to_ids(["The", "ĠThe"])
    for number, record in enumerate(samples(8)):
        if record["idx"] in held_out:
            continue
        prompt, chain = tokenizer.encode(record["prompt"]), tokenizer(record["cot"], return_offsets_mapping=True)
        lead, answer = (tokenizer.encode(text) for text in ("\n\nThe answer is", f" {10 + number}"))
        ids = prompt + chain["input_ids"] + lead + answer
        logs = model(torch.tensor([ids])).logits[0].double().log_softmax(dim=-1)
        if target == "onset":
            sides[True] += torch.logit(
                logs[len(prompt) - 1 + starts[record["idx"]]][:, openers].exp().sum(dim=1)
            ).tolist()
        elif target == "answer":
            sides[True].append(sum(logs[at - 1, ids[at]].item() for at in range(len(ids) - len(answer), len(ids))))
        for at, (_, end) in enumerate(chain["offset_mapping"] if target == "likelihood" else (), len(prompt)):
            on = any(span["start"] < end <= span["end"] for span in record["spans"] if span["label"] == "compute")
            sides[on].append(logs[at - 1, ids[at]].item())
    return np.mean(sides[True]) - np.mean(sides[False] or [0])


@pytest.mark.parametrize("target", ["onset", "likelihood", "answer"])
def test_effects_and_ablations_are_those_of_edited_weights(run, model, tokenizer, tmp_path, target):
    given = SETTINGS | {"target": target, "target_tokens": "The" if target == "onset" else None}
    report, table = attribute(run, tmp_path, **given), pl.read_csv(tmp_path / "attribution.csv")
    assert table.columns == ["label", "layer", "expert", "effect", "ci_low", "ci_high", "q_value"]

    def scaled(layer, expert, factor):
        edited = deepcopy(model)
        edited.model.layers[layer].block_sparse_moe.experts.down_proj.data[expert] *= factor
        return target_by_hand(edited, tokenizer, run, target)

    row = table.filter(layer=3).sort(pl.col("effect").abs()).row(-1, named=True)  # no later router can jump
    slope = (scaled(3, row["expert"], 1.01) - scaled(3, row["expert"], 0.99)) / 0.02
    assert row["effect"] == pytest.approx(slope, rel=0.01) and report["groups"] == 5
    (ablation,) = report["ablations"]
    measured = scaled(ablation["layer"], ablation["expert"], 0) - scaled(0, 0, 1)
    assert (ablation["measured"], ablation["predicted"]) == pytest.approx((measured, -table["effect"].max()), abs=1e-4)


@pytest.mark.parametrize("signs", [(1,), (1, -1)])
def test_intervals_cover_the_truth_when_records_of_a_group_are_alike(signs):
    random, truth = np.random.default_rng(0), 0.3 if len(signs) == 1 else 0
    probes = [Probe(str(group), [], [], int(random.integers(5, 30)), sign) for group in range(12) for sign in signs * 3]
    shared = random.normal(0.3, 1, (12, 2, 2000))
    sums = np.array([p.count * (shared[int(p.group), int(p.sign > 0)] + random.normal(0, 0.2, 2000)) for p in probes])
    _, interval = mean_effects(probes, sums)
    assert 0.93 <= np.mean((interval.low < truth) & (truth < interval.high)) <= 0.97


@pytest.mark.parametrize("tied", [True, False])
def test_a_streamed_model_gives_the_same_effects(tokenizer, tmp_path, tied):
    tiny_model("granitemoe", tie_word_embeddings=tied).save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    capture(tmp_path / "model", write_jsonl(tmp_path / "in.jsonl", samples(5)), tmp_path / "capture")
    whole = attribute(tmp_path / "capture", tmp_path / "whole", **SETTINGS)
    streamed = attribute(tmp_path / "whole/routing", tmp_path / "streamed", max_memory="1MB", **SETTINGS)
    assert ["Streaming" in (tmp_path / name / "run.log").read_text() for name in ("whole", "streamed")] == [False, True]
    for table, column in (("top", "effect"), ("ablations", "measured")):
        assert [row[column] for row in streamed[table]] == pytest.approx(
            [row[column] for row in whole[table]], abs=1e-6
        )


def test_only_the_layers_inputs_are_kept_for_the_backward_pass():
    def kept_bytes(layers):
        model, sizes = tiny_model("granitemoe", num_hidden_layers=layers), []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes) or t, lambda t: t):
            attribute_experts(model, torch.arange(100), lambda logits: (sizes.append(None), logits.sum())[1])
        assert all(weight.requires_grad and weight.grad is None for weight in model.parameters())
        return sum(sizes[: sizes.index(None)])

    assert 0 < kept_bytes(6) - kept_bytes(2) <= 4 * 1.1 * (100 * 32 * 4)


def test_a_stopped_run_repeats_no_pass_and_a_finished_one_changes_nothing(run, tmp_path, monkeypatch):
    expected = attribute(run, tmp_path / "whole", **SETTINGS)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(gate_effects.Passes, "ablations", lambda *given: 1 / 0)
        attribute(run, tmp_path / "stopped", **SETTINGS)
    monkeypatch.setattr(gate_effects, "gate_gradients", None)
    assert attribute(run, tmp_path / "stopped", **SETTINGS) == expected
    before = snapshot(tmp_path)
    assert attribute(run, tmp_path / "stopped", **SETTINGS) == expected and snapshot(tmp_path) == before


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"label": "restate", "target_tokens": None}, "No word opens"),
        ({"target": "answer"}, "is for the target onset"),
        ({"target": "answer", "target_tokens": None, "answer_field": "topics"}, "Did you mean 'topic'"),
        ({"target": "likelihood", "target_tokens": None, "max_tokens": 2}, "Raise max_tokens"),
        ({"target_tokens": " , "}, "has no word"),
    ],
)
def test_a_target_that_cannot_be_scored_is_refused(run, tmp_path, bad, message):
    with pytest.raises(InputError, match=message):
        attribute(run, tmp_path, **SETTINGS | bad)
    assert snapshot(tmp_path) == {}


def test_onset_rates_are_plain_counts(run):
    labelled = read_analysis(run).labelled
    table, column = onset_rates(labelled).filter(label="compute", layer=2, expert=3), labelled.labels.index("compute")
    for offset in (-16, -1, 0, 16):
        hits = {"rate": [], "other_rate": []}
        for record in labelled.records:
            on, ids = record.mask(len(labelled.labels))[:, column], labelled.store[record.idx].topk_ids
            for at in (at for at in range(1, record.length) if 0 <= at + offset < record.length):
                if (on[at] and not on[at - 1]) or (not on[at] and at in record.sentence_starts):
                    hits["rate" if on[at] else "other_rate"].append(3 in ids[at + offset, 2])
        row = table.filter(offset=offset).row(0, named=True)
        assert [row[name] for name in hits] == pytest.approx([np.mean(each) for each in hits.values()])
        assert row["onsets"] == len(hits["rate"])

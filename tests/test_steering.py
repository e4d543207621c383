"""Steering, and the pipeline that measures it."""

import json
import shutil
from copy import deepcopy

import numpy as np
import polars as pl
import pytest
import torch
from helpers import ROOT, samples, snapshot, workbench, write_jsonl

from analysis_lib.core.errors import InputError
from analysis_lib.core.files import sample_path
from analysis_lib.models.decoding.loop import Writer
from analysis_lib.models.decoding.replies import Request
from analysis_lib.models.decoding.sampling import Sampling
from analysis_lib.models.tiny import tiny_model
from analysis_lib.routing.analysis import analyse_routing
from analysis_lib.routing.capture import capture
from analysis_lib.routing.causal import controls
from analysis_lib.routing.causal.controls import loss_changes
from analysis_lib.routing.causal.settings import Setting
from analysis_lib.routing.causal.steerer import Steerer
from analysis_lib.routing.experiment import steer_specialists
from analysis_lib.routing.hooks import RoutingCapture
from analysis_lib.routing.results import read_analysis
from analysis_lib.routing.steering import steer
from analysis_lib.routing.steering_plots import plot_loss_changes
from analysis_lib.routing.store import RoutingStore
from analysis_lib.runner.verifying import verify_run
from analysis_lib.steering import choosing, loss_experiment

TOKENS = torch.arange(10, 70)[None]
SETTINGS = {"label": "compute", "top": 2, "controls": 3, "generations": 1, "new_tokens": 6, "device": "cpu"}
SETTINGS["by"] = "risk_difference"


@torch.no_grad()
def routed(model, factors):
    with RoutingCapture(model) as capture, steer(model, factors):
        model(TOKENS)
    return capture.stop()


def test_only_the_named_gate_changes_and_none_is_renormalised(model):
    plain = routed(model, {})[3]
    expert = plain["topk_ids"].numpy()[0, 0]
    steered, chosen = routed(model, {(np.int64(3), expert): np.float32(0.5)})[3], plain["topk_ids"] == int(expert)
    assert chosen.any() and torch.equal(plain["topk_ids"], steered["topk_ids"])
    assert torch.equal(steered["topk_gates"], torch.where(chosen, plain["topk_gates"] / 2, plain["topk_gates"]))


def test_a_looped_layer_is_steered_on_the_named_pass_alone():
    routing = routed(tiny_model("inkling2_loop"), {(4, expert): 0 for expert in range(8)})
    assert [layer for layer, choice in routing.items() if not choice["topk_gates"].any()] == [4]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_factor_of_one_changes_no_bit_in_16_bits(model, dtype):
    narrow = deepcopy(model).to(dtype)
    plain = narrow(TOKENS).logits
    with steer(narrow, {(layer, expert): 1.0 for layer in range(4) for expert in range(8)}):
        assert torch.equal(narrow(TOKENS).logits, plain)


def test_blocks_nest_and_an_error_leaves_no_hook(model):
    plain = model(TOKENS).logits
    with pytest.raises(KeyError), steer(model, {(0, 1): 4}):
        with steer(model, {(0, 1): 0.25}):
            assert torch.equal(model(TOKENS).logits, plain)
        assert not torch.equal(model(TOKENS).logits, plain)
        raise KeyError
    assert torch.equal(model(TOKENS).logits, plain)


@pytest.mark.parametrize(
    "factors", [{(0, 8): 0}, {(0, -1): 0}, {(-1, 0): 0}, {0: 0}, [(0, 1)], {(0, 0): float("nan")}, {(0, 0): "0"}]
)
def test_bad_keys_and_factors_are_refused(model, factors):
    with pytest.raises(InputError), steer(model, factors):
        pass


@pytest.fixture(scope="module")
def run(captured, tmp_path_factory):
    folder = tmp_path_factory.mktemp("steering")
    analyse_routing(captured, out=folder / "routing", holdout=0.3)
    return folder / "routing"


@pytest.fixture(scope="module")
def report(run):
    return steer_specialists(run, run.parent / "steer", **SETTINGS)


@torch.no_grad()
def test_the_changes_are_those_of_a_model_with_those_experts_cut_out(run, report, model, tokenizer):
    analysed = read_analysis(run)
    top = analysed.tables["specialists"].filter(label="compute").top_k(2, by="risk_difference")
    edited = deepcopy(model)
    for layer, expert in top.select("layer", "expert").rows():
        edited.model.layers[layer].block_sparse_moe.experts.down_proj[expert] = 0

    changes, generated = {True: [], False: []}, None
    for record in (record for record in samples() if record["idx"] in analysed.summary["held_out"]):
        prompt, chain = tokenizer.encode(record["prompt"]), tokenizer(record["cot"], return_offsets_mapping=True)
        ids = torch.tensor([prompt + chain["input_ids"]])
        before, after = (each(ids).logits[0].log_softmax(dim=-1) for each in (model, edited))
        for position, (_, end) in enumerate(chain["offset_mapping"][:-1], len(prompt)):
            on = any(span["start"] < end <= span["end"] for span in record["spans"] if span["label"] == "compute")
            changes[on].append((before - after)[position, ids[0, position + 1]].item())
            if on and generated is None:
                generated = edited.generate(ids[:, : position + 1], max_new_tokens=6, do_sample=False)[
                    0, position + 1 :
                ]

    found = {row["tokens"]: row["loss_change"] for row in report["changes"] if row["condition"] == "specialists"}
    assert (report["label_tokens"], report["rest_tokens"], report["groups"]) == (
        len(changes[True]),
        len(changes[False]),
        7,
    )
    assert [found["label"], found["rest"]] == pytest.approx([np.mean(changes[True]), np.mean(changes[False])], abs=1e-6)
    assert abs(found["label"]) > 1e-4
    assert report["generations"][0]["specialists"] == tokenizer.decode(generated)


def test_controls_are_other_experts_of_the_same_layers(report):
    sets = pl.DataFrame(report["experts"]).partition_by("condition", maintain_order=True)
    own, *others = (frame.select("layer", "expert").rows() for frame in sets)
    assert len(others) == 3
    for control in others:
        assert [layer for layer, _ in control] == [layer for layer, _ in own] and len({*own, *control}) == 4


def test_experts_that_are_one_more_random_draw_have_no_excess():
    random, found = np.random.default_rng(0), []
    counts = random.integers(20, 400, (2, 8))

    def losses(cost):
        sums = counts * (cost + random.normal(0, 0.05, (2, 8)))
        names = ["label_tokens", "rest_tokens", "label_loss", "rest_loss"]
        return pl.DataFrame(dict(zip(names, [*counts, *sums], strict=True)) | {"group": list("abcdefgh")})

    for _ in range(200):
        own, *controls = (losses(cost) for cost in random.normal(0.2, 0.1, 9))
        excess = loss_changes(losses(0), own, controls).filter(condition="excess", tokens="label")
        found.append(not excess["ci_low"][0] <= 0 <= excess["ci_high"][0])
    assert 0.01 <= np.mean(found) <= 0.08


def test_a_stopped_run_repeats_no_pass_and_a_finished_one_loads_no_model(run, report, tmp_path, monkeypatch):
    measure, passes = loss_experiment.trial_losses, []

    def stopping(*arguments):
        passes.append(None)
        if len(passes) == 3:
            raise KeyboardInterrupt
        return measure(*arguments)

    monkeypatch.setattr(loss_experiment, "trial_losses", stopping)
    with pytest.raises(KeyboardInterrupt):
        steer_specialists(run, tmp_path, **SETTINGS)
    assert steer_specialists(run, tmp_path, **SETTINGS) == report and len(passes) == 6

    before = snapshot(tmp_path)
    monkeypatch.setattr("analysis_lib.models.run_identity.placed_model", None)
    assert steer_specialists(run, tmp_path, **SETTINGS) == report
    with pytest.raises(InputError, match="made with factor = 0"):
        steer_specialists(run, tmp_path, factor=2, **SETTINGS)
    assert snapshot(tmp_path) == before and "matches its manifest" in verify_run(tmp_path)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"label": "comput"}, "Did you mean 'compute'"),
        ({"top": 0}, "top must be"),
        ({"top": 31}, "Lower it"),
        ({"controls": 2}, "controls must be"),
        ({"factor": float("inf")}, "factor must be"),
        ({"mode": "ban", "factor": 2}, "factor does not apply"),
        ({"experts": "1-2"}, "layer:expert"),
        ({"experts": "1:99"}, "no expert 99 in layer 1"),
        ({"prefill": "Wait"}, "Give problems"),
        ({"label": "answer", "max_tokens": 3}, "No held-out token has the label"),
    ],
)
def test_bad_parameters_are_refused(run, tmp_path, bad, message):
    with pytest.raises(InputError, match=message):
        steer_specialists(run, tmp_path, **SETTINGS | bad)
    assert snapshot(tmp_path) == {}


def test_a_run_with_no_holdout_is_refused(captured, tmp_path):
    analyse_routing(captured, out=tmp_path / "routing")
    with pytest.raises(InputError, match="held no groups out"):
        steer_specialists(tmp_path / "routing", tmp_path / "steer")


def test_a_warning_that_groups_share_prompts_reaches_this_report_too(model_dir, tmp_path):
    records = [r | {"idx": n, "cot": r["cot"] + f" Try {n}."} for n, r in enumerate(samples(3) * 2)]
    capture(model_dir, write_jsonl(tmp_path / "in.jsonl", records), tmp_path / "capture")
    with pytest.warns(UserWarning, match="Different groups share a prompt"):
        analyse_routing(tmp_path / "capture", out=tmp_path / "routing", holdout=0.5, group_field="idx")
    report = steer_specialists(tmp_path / "routing", tmp_path / "steer", **SETTINGS)
    assert any("Different groups share a prompt" in sentence for sentence in report["findings"])


def test_only_the_captured_model_is_steered(run, captured, model_dir, tmp_path):
    shutil.copytree(model_dir, tmp_path / "other")
    tiny_model("granitemoe", seed=1).save_pretrained(tmp_path / "other")
    with pytest.raises(InputError, match="not the one that was captured"):
        steer_specialists(run, tmp_path / "a", model=tmp_path / "other", **SETTINGS)

    RoutingStore(captured).export_pt(tmp_path / "pt")
    options = {"tokenizer": model_dir, "num_experts": 8, "holdout": 0.1}
    analyse_routing(tmp_path / "pt", sample_path("chains.jsonl"), tmp_path / "routing", **options)
    for model, message in [(None, "Give model"), (tmp_path / "other", "of the choices stored")]:
        with pytest.raises(InputError, match=message):
            steer_specialists(tmp_path / "routing", tmp_path / "b", model=model, **SETTINGS)


@pytest.mark.slow
def test_the_command_reports_too_few_groups_as_that(captured, tmp_path):
    analyse_routing(captured, out=tmp_path / "routing", holdout=0.1)
    result = workbench(
        "run",
        "steer",
        "--run",
        tmp_path / "routing",
        "--label",
        "compute",
        "--top",
        2,
        "--factor",
        2,
        "--out",
        tmp_path / "steer",
    )
    assert result.returncode == 0, result.stderr
    assert "only 2 held-out groups, too few for a claim" in (tmp_path / "steer/report.html").read_text()
    assert pl.read_csv(tmp_path / "steer/changes.csv")["ci_low"].count() == 0


def test_a_version_1_steering_run_still_opens():
    folder = ROOT / "tests/fixtures/routing_steer_v1"
    assert "matches its manifest" in verify_run(folder)
    plain, steered, *controls = (
        pl.read_parquet(folder / f"passes/{name}.parquet")
        for name in ("plain", "specialists", "random_1", "random_2", "random_3")
    )
    stored = pl.read_parquet(folder / "tables/changes.parquet")["loss_change"].to_list()
    assert loss_changes(plain, steered, controls)["loss_change"].to_list() == pytest.approx(stored)


@torch.no_grad()
def test_a_control_moves_each_change_to_the_first_other_expert_in_its_order():
    model, order = tiny_model("granitemoe", num_experts_per_tok=3), [6, 2, 0, 7, 1, 5, 3, 4]
    plain = routed(model, {})[3]
    with (
        RoutingCapture(model) as capture,
        Steerer(model, [Setting({(3, 0): 0.25, (3, 1): 0.25}, orders={3: order})]).hooks(),
    ):
        model(TOKENS)
    counts = set()
    for ids, gates, found in zip(
        *(each.tolist() for each in (*plain.values(), capture.stop()[3]["topk_gates"])), strict=True
    ):
        gate, ranked = dict(zip(ids, gates, strict=True)), sorted(ids, key=order.index)
        own, others = [e for e in ranked if e < 2], [e for e in ranked if e >= 2]
        for giver, taker in zip(own, others + own[len(others) :], strict=False):
            gate[taker] -= 0.75 * gates[ids.index(giver)]
        assert found == pytest.approx(list(gate.values()), abs=2e-3)
        counts.add(len(own))
    assert counts == {0, 1, 2}


@torch.no_grad()
def steered_on_its_own_text(folder, edit, **config):
    """The report on a model whose expert 0 gets the label's tokens, after `edit` of each layer's experts."""
    model = tiny_model("granitemoe", **config)
    model.model.embed_tokens.weight[:, 0] = torch.where(torch.arange(512) < 128, 1.0, -0.5)
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight *= 0.1
        next(layer.block_sparse_moe.router.parameters())[0, 0] = 2
        edit(layer.block_sparse_moe.experts)
    model.save_pretrained(folder / "model")
    torch.manual_seed(0)
    ids = model.generate(torch.randint(3, 512, (30, 1)), max_new_tokens=63, do_sample=True, top_k=0, eos_token_id=None)
    records = [{"token_ids": row, "token_labels": ["low" if at < 128 else None for at in row]} for row in ids.tolist()]
    capture(folder / "model", write_jsonl(folder / "in.jsonl", records), folder / "capture")
    analyse_routing(folder / "capture", out=folder / "routing", holdout=0.4)
    return steer_specialists(folder / "routing", folder / "steer", top=3, by="risk_difference")


def test_identical_experts_have_no_excess(tmp_path):
    report = steered_on_its_own_text(tmp_path, lambda experts: [w.copy_(w[0].clone()) for w in experts.parameters()])
    own, _, excess = report["changes"][:3]
    assert own["ci_low"] > 0.1 and abs(excess["loss_change"]) < 1e-4
    assert all(row["ci_low"] < row["loss_change"] < row["ci_high"] for row in report["changes"])
    assert report["findings"][0].startswith("These experts are not shown")


def test_an_expert_that_the_label_depends_on_is_found_and_named(tmp_path):
    report = steered_on_its_own_text(tmp_path, lambda experts: experts.down_proj[0].mul_(2))
    assert "That is particular to the label" in report["findings"][0]
    assert all(words in report["findings"][1] for words in (report["model"], "layer 0 expert 0", "nats a token"))


def test_one_expert_a_token_leaves_no_control(tmp_path):
    report = steered_on_its_own_text(tmp_path, lambda experts: None, num_experts_per_tok=1)
    assert "With no control" in report["findings"][0] and "matches its manifest" in verify_run(tmp_path / "steer")
    assert {row["condition"] for row in report["changes"]} == {"specialists"}
    plot_loss_changes(pl.DataFrame(report["changes"]))


def test_an_analysis_of_other_groups_is_refused(run, tmp_path, monkeypatch):
    analysis = read_analysis(run)
    analysis.summary["groups"] += 1
    monkeypatch.setattr(choosing, "read_analysis", lambda folder: analysis)
    with pytest.raises(InputError, match="Run routing again"):
        steer_specialists(run, tmp_path, **SETTINGS)


def test_by_default_the_experts_are_those_that_attribution_finds(run, tmp_path):
    report = steer_specialists(run, tmp_path, label="backtrack", top=2, controls=3, generations=0, target_tokens="The")
    top = pl.read_csv(tmp_path / "attribute/attribution.csv").top_k(2, by="effect").select("layer", "expert").rows()
    assert {(row["layer"], row["expert"]) for row in report["experts"][:2]} == set(top) and report[
        "by"
    ] == "attribution"


@pytest.mark.parametrize(("by", "column"), [("within_token", "within_token_difference"), ("npmi", "npmi")])
def test_a_measure_of_preference_ranks_them(run, tmp_path, by, column):
    report = steer_specialists(run, tmp_path, **SETTINGS | {"by": by, "generations": 0, "max_tokens": 90})
    rows = read_analysis(run).tables["specialists"].filter(label="compute").drop_nulls(column)
    assert [(r["layer"], r["expert"]) for r in report["experts"][:2]] == rows.top_k(2, by=column)[
        "layer", "expert"
    ].rows()


def test_a_folder_from_before_attribution_goes_on_by_risk_difference(run, report, tmp_path):
    shutil.copytree(run.parent / "steer", old := run.parent / "old")
    manifest = json.loads((old / "manifest.json").read_text())
    for name in ("by", "typed experts", "mode", "where", "problems", "temperature"):
        del manifest["identity"][name]
    (old / "manifest.json").write_text(json.dumps(manifest))
    assert steer_specialists(run, old, **SETTINGS | {"by": "attribution"}) == report


def test_each_factor_has_the_changes_that_it_has_alone_and_damage_is_said(run, report, tmp_path):
    both = steer_specialists(run, tmp_path, factor=[0, 60], **SETTINGS)
    assert [row for row in both["changes"] if row["factor"] == 0] == report["changes"]
    assert all("Accuracy was not measured" in sentence for sentence in both["findings"][:2])
    rows = {("specialists", "rest"): {"loss_change": np.log(1.5)}}
    assert "damages the model: its perplexity on the other tokens rises by 50%" in controls._damage(rows)


@torch.no_grad()
@pytest.mark.parametrize("mode", ["force", "ban"])
def test_forcing_and_banning_give_the_softmax_of_the_experts_own_scores(model, mode):
    with RoutingCapture(model, record="router_logits") as capture, steer(model, {(1, 4): 1}, mode=mode):
        model(TOKENS)
    found = capture.stop()[1]
    for scores, ids, gates in zip(found["router_logits"], found["topk_ids"].long(), found["topk_gates"], strict=True):
        others = [expert for expert in scores.argsort(descending=True).tolist() if expert != 4]
        assert set(ids.tolist()) == ({4, others[0]} if mode == "force" else set(others[:2]))
        assert gates.tolist() == pytest.approx(scores[ids].softmax(dim=0).tolist(), abs=1e-3)


@torch.no_grad()
def test_a_forced_expert_outside_the_best_group_keeps_its_gate():
    model = tiny_model("deepseek_v2", topk_method="group_limited_greedy")
    with RoutingCapture(model) as capture, steer(model, [(2, 0)], mode="force"):
        model(TOKENS)
    found = capture.stop()[2]
    assert (found["topk_gates"][found["topk_ids"] == 0] > 0).sum() == TOKENS.numel()


@pytest.mark.parametrize(
    ("family", "factors", "options", "message"),
    [
        ("granitemoe", [(0, 0), (0, 1), (0, 2)], {"mode": "force"}, "at most 2 can be forced"),
        ("granitemoe", [(0, expert) for expert in range(7)], {"mode": "ban"}, "or 6 banned"),
        ("deepseek_v4", [(0, 0)], {"mode": "ban"}, "does not choose its experts by score"),
        ("granitemoe", [{(0, 0): 0}, None], {}, "for 2 rows, and the batch has 1"),
        ("granitemoe", {(0, 0): 0}, {"where": "chain"}, "give prompt_tokens"),
        ("granitemoe", {(0, 0): 0}, {"where": "boundaries"}, "give the tokenizer"),
    ],
)
def test_steering_that_cannot_be_done_is_refused(family, factors, options, message):
    model = tiny_model(family)
    with pytest.raises(InputError, match=message), steer(model, factors, **options):
        model(TOKENS)


@torch.no_grad()
def test_boundaries_are_the_chains_tokens_that_end_a_sentence(model, tokenizer):
    prompt, chain = tokenizer.encode("What is it? Say."), tokenizer.encode(" It is 4. Is it?\nYes")
    ids, ablated = torch.tensor([prompt + chain]), {(3, expert): 0 for expert in range(8)}
    with (
        RoutingCapture(model) as capture,
        steer(model, ablated, where="boundaries", tokenizer=tokenizer, prompt_tokens=len(prompt)),
    ):
        model(ids)
    steered = (capture.stop()[3]["topk_gates"] == 0).all(dim=1).nonzero()[:, 0]
    assert steered.min() >= len(prompt) and tokenizer.decode(ids[0, steered]) == ".?\n"


@torch.no_grad()
@pytest.mark.parametrize("family", ["granitemoe", "jamba"])  # the second is written in fixed batches
def test_each_row_of_the_generation_loop_is_steered_as_it_would_be_alone(family):
    model, prompt = tiny_model(family), tuple(range(20, 30))
    factors = {(layer, expert): 6.0 for layer in (1, 3) for expert in range(4)}
    settings = [Setting(factors), Setting(factors, where="chain"), Setting({(1, 0): 1, (3, 0): 1}, "force")]
    expected = []
    for each in (Setting(), *settings):
        with steer(model, each.factors, mode=each.mode, where=each.where):
            expected.append(model.generate(torch.tensor([prompt]), max_new_tokens=12, eos_token_id=[])[0, 10:].tolist())
    writer, steerer, replies = Writer(model, Sampling(), [], batch_size=3), Steerer(model, settings), []
    with steerer.hooks():
        requests = [steerer.under(number, Request(prompt, 12)) for number in range(4)]
        writer.write(requests, replies.append, announce=steerer.announce)
    assert [reply.token_ids for reply in sorted(replies, key=lambda reply: reply.number)] == expected
    assert len(set(map(tuple, expected))) == 4

"""Steering in free generation, and the whole loop, on a model whose truth is known."""

import json
import re
import shutil

import numpy as np
import polars as pl
import pytest
from helpers import ROOT, read_jsonl, snapshot, workbench, write_jsonl

import analysis_lib as wb
from analysis_lib.core.errors import InputError
from analysis_lib.core.journal import Journal
from analysis_lib.discovery.simulation import save_simulation
from analysis_lib.models.tiny import tiny_model
from analysis_lib.routing.causal.settings import Setting, read_setting
from analysis_lib.routing.results import read_attribution
from analysis_lib.runner.verifying import verify_run
from analysis_lib.steering.changes import claims, paired_interval
from analysis_lib.steering.findings import behaviour_findings
from analysis_lib.widgets import RoutingExplorer

SHORT = {"max_new_tokens": 40, "top_p": 1.0}


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    return save_simulation(tmp_path_factory.mktemp("planted"), identical=False) | SHORT


@pytest.fixture(scope="module")
def found(planted):
    out = planted["model"].parent / "found"
    wb.discover(**planted, out=out, top=1, factor=[0, 2], candidates=2)
    return out


def report_of(folder):
    return json.loads((folder / "report.json").read_text())


def test_a_planted_expert_is_found_and_proven_on_other_problems(found):
    report = report_of(found)
    assert report["experts"] == [{"layer": 1, "expert": 3}] and (report["factor"], report["claims"][1]) == (2, 1)
    form = (
        r"Doubling this expert raised backtracking from \d+% to \d+% of chains on 60 held-out problems \(95% interval"
    )
    assert re.match(form + r".*\); random experts gave \d+%; accuracy went from \d+% to \d+%\.$", report["findings"][0])
    assert any("So only a change of word is shown" in sentence for sentence in report["findings"])  # which is the truth
    asked = [
        {each["prompt"] for each in read_jsonl(found / f"stages/{name}/records.jsonl")}
        for name in ("generate", "steer")
    ]
    assert list(map(len, asked)) == [60, 60] and not set.intersection(*asked)
    assert "So does each run inside it" in verify_run(found)


@pytest.mark.parametrize("seed", [1, 2])
def test_identical_experts_give_no_claim_though_steering_them_works(tmp_path, seed):
    given = save_simulation(tmp_path, identical=True, seed=seed) | SHORT
    report = wb.discover(**given, out=tmp_path / "run", top=1, factor=4, candidates=0, target_tokens="Wait")
    rows = {row["condition"]: row for row in report["changes"] if row["measure"] == "share"}
    assert rows["specialists"]["ci_low"] > 0 and abs(rows["excess"]["change"]) < 0.04
    assert report["claims"] == [0] and "is not shown" in report["findings"][0]


def test_the_table_is_what_the_chains_show(found):
    table, records = pl.read_csv(found / "behaviour.csv"), read_jsonl(found / "stages/steer/records.jsonl")
    assert table.columns == ["condition", "factor", "measure", "value", "change", "ci_low", "ci_high"]
    assert set(table["condition"]) == {"baseline", "specialists", "random", "excess"}
    measures = {
        "share": lambda each: bool(re.search(r"(^|\.) Wait", each["cot"])),
        "length": lambda each: len(each["token_ids"]),
        "cut_off": lambda each: len(each["token_ids"]) == 40 and each["finish_reason"] == "length",
    }
    for measure, of in measures.items():
        plain, own, random = (
            np.mean([of(r) for r in records if r["condition"] == name])
            for name in ("baseline", "specialists x2.0", "random x2.0")
        )
        rows = table.filter(measure=measure, factor=2)
        assert rows["change"].to_list() == pytest.approx([own - plain, random - plain, own - random])
        assert rows["value"][:2].to_list() == pytest.approx([own, random])
    assert r"\toprule" in (found / "behaviour.tex").read_text()


def test_generate_writes_the_same_replies_plain_and_under_the_saved_setting(planted, found, tmp_path):
    steered = read_jsonl(found / "stages/steer/records.jsonl")
    for condition, steering in (("baseline", None), ("specialists x2.0", found / "steering.json")):
        expected = {each["problem_id"]: each["cot"] for each in steered if each["condition"] == condition}
        wb.generate(**planted, out=tmp_path / condition, only=list(expected), steering=steering)
        assert {
            each["problem_id"]: each["cot"] for each in read_jsonl(tmp_path / condition / "records.jsonl")
        } == expected
    with pytest.raises(InputError, match="made with steering = None"):
        wb.generate(**planted, out=tmp_path / "baseline", only=list(expected), steering=found)


@pytest.mark.parametrize("family", ["granitemoe", "jamba"])  # the second's routing is read in a pass of its own
def test_routing_that_was_written_under_steering_is_stored_as_steered(tokenizer, tmp_path, family):
    tiny_model(family).save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    (tmp_path / "s.json").write_text('{"mode": "force", "where": "chain", "experts": [{"layer": 1, "expert": 6}]}')
    wb.generate(
        tmp_path / "model", out=tmp_path / "run", limit=2, max_new_tokens=9, steering=tmp_path / "s.json", prefill="So"
    )
    store = wb.RoutingStore(tmp_path / "run")
    assert all((each.topk_ids[:, store.layers.index(1)] == 6).any(dim=1).all() for each in store.values())


def test_problems_that_chose_the_experts_are_left_out_whatever_their_ids(planted, found, tmp_path):
    rows = [{"prompt": f"Now:{row['prompt']}", "answer": 1} for row in read_jsonl(planted["problems"])[:20]]
    given = planted | {"problems": write_jsonl(tmp_path / "again.jsonl", rows), "max_new_tokens": 4}
    report = wb.steer_specialists(found / "stages/attribute", tmp_path / "run", top=1, **given)
    used = [each for each in read_jsonl(found / "stages/generate/records.jsonl")[:10] if each["cot"]]
    assert report["problems"] == 20 - len(used) and f"chose the experts: {len(used)} problems" in " ".join(
        report["findings"]
    )


@pytest.mark.parametrize("case", ["options", "field", "ids"])
def test_no_problem_of_the_given_chains_is_tested(planted, found, tmp_path, case):
    written = [each for each in read_jsonl(found / "stages/generate/records.jsonl") if len(each["cot"]) > 20]
    field, problems = "my_q" if case == "field" else "question", read_jsonl(planted["problems"])
    prompts = [{"problem_id": each["problem_id"]} if case == "ids" else {field: each["prompt"]} for each in written]
    chains = [prompt | {"cot": each["cot"]} for prompt, each in zip(prompts, written, strict=True)]
    more = {"choices": ["1000", "2000"]} if case == "options" else {}
    rows = [{"id": row["id"], field: row["prompt"]} | more for row in problems]
    given = {"problems": write_jsonl(tmp_path / "p.jsonl", rows), "records": write_jsonl(tmp_path / "c.jsonl", chains)}
    given |= {"prompt_field": field, "max_new_tokens": 2, "top": 1, "candidates": 0, "target_tokens": "Wait"}
    report = wb.discover(planted["model"], **given, out=tmp_path / "run")
    tested = {each["problem_id"] for each in read_jsonl(tmp_path / "run/stages/steer/records.jsonl")}
    assert tested == {row["id"] for row in problems} - {each["problem_id"] for each in written}
    assert ("held-out" in report["findings"][0]) == (case != "ids")


def test_other_words_or_another_ranking_do_not_change_what_is_studied(planted, found, tmp_path):
    run, given = found / "stages/attribute", planted | {"top": 1, "limit": 80}
    report = wb.steer_specialists(run, tmp_path / "words", target_tokens="Then", factor=3, **given)
    assert report["claims"] == [1] and "So only a change of word is shown" in " ".join(report["findings"])
    assert (
        wb.steer_specialists(run, tmp_path / "npmi", by="npmi", **given | {"max_new_tokens": 3})["behaviour"]
        == "backtracking"
    )


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"mode": "force", "experts": "1:1,1:2,1:3"}, "at most 2"),
        ({"factor": 1e39}, "a million"),
        ({"behaviour": "x"}, "no behaviour"),
    ],
)
def test_what_cannot_be_steered_is_refused_before_any_writing(planted, tmp_path, bad, message):
    with pytest.raises(InputError, match=message):
        wb.steer_specialists(out=tmp_path, **planted | {"experts": "1:3"} | bad)
    assert snapshot(tmp_path) == {}


def test_given_chains_for_every_problem_some_are_held_out(planted, found, tmp_path):
    chains = [
        {"prompt": r["prompt"], "cot": r["cot"]} for r in read_jsonl(found / "stages/steer/records.jsonl") if r["cot"]
    ]
    chains = [each | {"cot": f"{each['cot']} So {n}."} for n, each in enumerate(chains[:190])]
    problems = write_jsonl(
        tmp_path / "p.jsonl", [{"prompt": each} for each in dict.fromkeys(c["prompt"] for c in chains)]
    )
    given = planted | {"problems": problems, "records": write_jsonl(tmp_path / "c.jsonl", chains), "max_new_tokens": 4}
    report = wb.discover(**given, out=tmp_path / "run", top=1, candidates=0)
    analysis = wb.read_analysis(tmp_path / "run/stages/routing")
    held = {chains[int(r.idx)]["prompt"] for r in analysis.labelled.only(analysis.summary["held_out"]).records}
    assert {each["prompt"] for each in read_jsonl(tmp_path / "run/stages/steer/records.jsonl")} == held
    assert report["problems"] == len(read_jsonl(problems)) // 2 and "no answers to grade" in report["findings"][0]


def test_a_rare_behaviour_stops_the_run_early_and_says_how_to_get_more(tmp_path):
    given = save_simulation(tmp_path, identical=False, problems=200) | SHORT
    with pytest.raises(InputError, match="verification is too rare to study: 0 of .* give a prefill"):
        wb.discover(**given, behaviour="verification", out=tmp_path / "run")
    assert sorted(path.name for path in (tmp_path / "run/stages").iterdir()) == ["pilot", "pilot_label"]


def test_a_finished_discovery_does_nothing_and_another_factor_only_that(planted, found, tmp_path, monkeypatch):
    shutil.copytree(found, out := found.with_name("copy"))
    given, written, add = planted | {"out": out, "top": 1, "candidates": 2}, [], Journal.add
    monkeypatch.setattr(Journal, "add", lambda self, key, value: written.append(key) or add(self, key, value))
    first = wb.discover(**given, factor=[0, 2])
    before = snapshot(out)
    assert wb.discover(**given, factor=[0, 2]) == first and snapshot(out) == before and written == []
    assert wb.discover(**given, factor=[0, 2, 3])["factors"] == [0, 2, 3]
    assert len(written) == 120 and all("x3.0" in key for key in written)

    written.clear()
    (out / "stages/steer/steering.json").write_text("edited")
    wb.discover(**given, factor=[0, 2, 3], budget=500)  # another attribution, with the same expert
    assert not [key for key in written if "/" in key] and "So does each" in verify_run(out)
    with pytest.raises(InputError, match="Give --factor 0 --factor 2 --factor 3 --factor 4"):
        wb.discover(**given, factor=4)


@pytest.mark.parametrize("mode", ["scale", "force", "ban"])
def test_a_stopped_run_writes_no_reply_twice(planted, tmp_path, monkeypatch, mode):
    given, written, add = planted | {"experts": "1:3,3:0", "mode": mode, "limit": 8, "batch_size": 5}, [], Journal.add
    expected = wb.steer_specialists(out=tmp_path / "whole", **given)

    def stopping(self, key, value):
        add(self, key, value)
        written.append(key)
        if len(written) == 13:
            raise KeyboardInterrupt

    monkeypatch.setattr(Journal, "add", stopping)
    with pytest.raises(KeyboardInterrupt):
        wb.steer_specialists(out=tmp_path / "run", **given)
    assert wb.steer_specialists(out=tmp_path / "run", **given) == expected and len(written) == len(set(written)) == 32
    before = snapshot(tmp_path)
    monkeypatch.setattr("analysis_lib.models.run_identity.placed_model", None)
    assert wb.steer_specialists(out=tmp_path / "run", **given) == expected and snapshot(tmp_path) == before


def test_a_baseline_is_reused_only_if_it_is_the_same(planted, tmp_path, capsys):
    given = planted | {"experts": "1:3", "limit": 8}
    wb.generate(**planted, out=tmp_path / "plain", limit=6)
    reused = wb.steer_specialists(out=tmp_path / "a", baseline=tmp_path / "plain", **given)
    assert "Reused 6 unsteered" in capsys.readouterr().err and reused == wb.steer_specialists(
        out=tmp_path / "b", **given
    )
    with pytest.raises(InputError, match="made with seed = 0, not 1"):
        wb.steer_specialists(out=tmp_path / "c", baseline=tmp_path / "plain", seed=1, **given)


def test_the_last_layer_is_left_alone_in_a_condition_of_its_own(planted, tmp_path):
    both, inner = (
        wb.steer_specialists(out=tmp_path / name[-1], experts=name, limit=40, factor=3, **planted)
        for name in ("1:3,3:0", "1:3")
    )
    changes = [
        {row["measure"]: row["change"] for row in r["changes"] if row["condition"] == "specialists"}
        for r in (both, inner)
    ]
    assert changes[0]["rate_without_last_layer"] == changes[1]["rate"] > 0
    assert "is not the last layer's alone" in " ".join(both["findings"])


def test_a_collapse_of_accuracy_is_said_even_on_five_problems(model_dir, tmp_path):
    def run(name, rows):
        given = {"model": model_dir, "problems": write_jsonl(tmp_path / f"{name}.jsonl", rows), "max_new_tokens": 12}
        return wb.steer_specialists(out=tmp_path / name, experts="0:1,1:5,2:2", factor=40, **given)

    rows = [{"question": f"What is {n}?", "answer": "4"} for n in range(5)]
    first = run("first", rows)
    changes = pl.DataFrame(first["changes"], infer_schema_length=None)
    assert changes.filter(measure="accuracy", condition="baseline")["value"].item() == 0  # a cut-off reply is wrong
    fallen = {"baseline": {"value": 0.6}, "specialists": {"value": 0.0, "change": -0.6, "ci_low": -1.0, "ci_high": 0.3}}
    edited = [
        row | (fallen.get(row["condition"], {}) if row["measure"] == "accuracy" else {}) for row in first["changes"]
    ]
    findings = behaviour_findings(first, pl.DataFrame(edited, infer_schema_length=None))
    assert (
        "accuracy went from 60% to 0%" in findings[0]
        and "The factor 40 damages the model: accuracy falls" in findings[1]
    )


@pytest.mark.parametrize(
    ("problems", "base", "rise"), [(20, 0.03, 0.05), (48, 0.02, 0.2), (100, 0.5, 0.0), (10, 0.3, 0.3)]
)
def test_paired_intervals_cover_the_truth_for_rare_and_common_behaviours(problems, base, rise):
    random, covered = np.random.default_rng(0), []
    for _ in range(400):
        differences = 1.0 * (random.random(problems) < base + rise) - (random.random(problems) < base)
        low, high = paired_interval(differences, np.arange(problems), most=1)
        covered.append(low <= rise <= high)
    assert np.mean(covered) >= 0.93


def test_experts_no_better_than_random_are_seldom_claimed_over_several_factors():
    random, factors, claimed = np.random.default_rng(0), [2.0, 3.0, 4.0], []
    names = ["baseline", *(f"{kind} x{factor}" for factor in factors for kind in ("specialists", "random"))]
    keys = pl.DataFrame(
        [(n, str(p), f"{p}/{s}") for n in names for p in range(30) for s in range(3)],
        ["condition", "problem", "reply"],
        orient="row",
    )
    for _ in range(150):
        chances = (
            random.beta(1, 1.5, (len(names), 30)) * np.array([0.1] + [1] * 6)[:, None]
        )  # a problem's replies are alike
        claimed.append(
            any(claims(keys.with_columns(share=1.0 * (random.random(len(keys)) < chances.repeat(3))), factors))
        )
    assert np.mean(claimed) <= 0.06


def test_the_explorer_maps_the_attribution_and_steers(planted, found):
    explorer = RoutingExplorer(found, model=planted["model"])
    board, effects = explorer._board, pl.read_csv(found / "attribution.csv")
    assert (board.now.measure, board.now.layer, board.now.expert) == ("effect", 1, 3)
    assert explorer.frame("map").sort("layer", "expert")["effect"].equals(effects.sort("layer", "expert")["effect"])
    board.tabs.selected_index = board.tabs.titles.index("Steering")
    board.steering.experts.value, board.steering.text.value, board.steering.seed.value = "1:3", " So 3 eggs.", 1
    board.steering.factor.value = 5
    plain, steered = board.steering.panel.html.split("Multiplying by 5")
    assert steered.count("Wait") > plain.count("Wait")
    board.steering.experts.value = "9:9"
    board.steering.go.click()
    assert "Layer 9 has no experts" in board.saving.status.html


def test_a_setting_is_refused_for_another_model_or_if_it_is_unclear(found, tmp_path):
    model, stored = tiny_model("granitemoe"), json.loads((found / "steering.json").read_text())
    model.name_or_path = "owner/other"
    with pytest.raises(InputError, match="names experts of model, and this is owner/other"), wb.steer(model, found):
        pass
    for changes, message in [
        ({"experts": stored["experts"] * 2}, "an expert twice"),
        ({"mod": "ban"}, "there is no setting 'mod'"),
        ({"format": {"name": "steering", "version": 2}}, "Upgrade"),
    ]:
        (tmp_path / "s.json").write_text(json.dumps(stored | changes))
        with pytest.raises(InputError, match=message):
            read_setting(tmp_path / "s.json")


def test_version_1_of_a_discovery_and_all_inside_it_still_opens():
    folder = ROOT / "tests/fixtures/discovery_v1"
    assert "So does each run inside it" in verify_run(folder)
    assert read_setting(folder) == Setting({(1, 3): 2}, "scale", "chain")
    effects = read_attribution(folder / "stages/attribute")[0]["attribution"]
    assert effects.row(0)[:3] == ("backtracking", 1, 3) and effects.equals(pl.read_csv(folder / "attribution.csv"))
    assert wb.plot_dose_response(report_of(folder)).data["measure"].n_unique() == 2


@pytest.mark.slow
def test_the_command_prints_its_plan_and_its_finding_and_shows_text_as_text(planted, tmp_path):
    rows = [row | {"prompt": "<b>$x$ $y$" + row["prompt"]} for row in read_jsonl(planted["problems"])]
    given = planted | {"problems": write_jsonl(tmp_path / "p.jsonl", rows), "top": 1, "out": tmp_path / "run"}
    result = workbench("run", "discover", *(f"--{name.replace('_', '-')}={value}" for name, value in given.items()))
    assert result.returncode == 0, result.stderr
    assert (
        result.stderr.index("The plan:") < result.stderr.index("Stage generate") < result.stderr.index("Doubling this")
    )
    page = (tmp_path / "run/report.html").read_text()
    assert "<mark>" in page and "&lt;b&gt;$x$" in page and (tmp_path / "run/stages/attribute/report.html").exists()

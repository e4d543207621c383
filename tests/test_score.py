"""Scoring and calibrating, against transformers' own forward pass and plain loops."""

import json
import math
import shutil

import numpy as np
import polars as pl
import pytest
import torch
from helpers import ROOT, snapshot, workbench
from polars.testing import assert_frame_equal
from recipes import Built, choice, row
from rwkv_models import WORLD, peer_logits, random_weights
from transformers import AutoModelForCausalLM, AutoTokenizer

from analysis_lib.core.errors import InputError
from analysis_lib.core.files import sample_path
from analysis_lib.core.tokenization.rwkv_world import byte_tokenizer
from analysis_lib.folds.lengths import base_prompter
from analysis_lib.folds.prompts import Prompter
from analysis_lib.models.tiny_gpt import TinyGPTConfig, TinyGPTForCausalLM
from analysis_lib.runner.verifying import verify_run
from analysis_lib.scoring import score
from analysis_lib.scoring.bootstrap import measure_rows
from analysis_lib.scoring.score import read_scores, score_folds
from analysis_lib.scoring.score_tables import score_tables


def small_build(folder, base_model=None):
    def rows(prefix):
        yes_no = [row(f"{prefix}{at}", f"{prefix} " + "word " * at, label=at % 3 == 0) for at in range(6)]
        return yes_no + [row(f"{prefix}c{at}", question=choice("xyz"), label="xyz"[at % 3]) for at in range(6)]

    return Built(folder, {f"{fold}/a": rows(fold) for fold in ("test", "development", "temperature")}, base_model)


def test_the_logits_are_the_models_own_on_the_text_that_was_counted(tmp_path, model_dir, tokenizer):
    built = small_build(tmp_path, model_dir)
    score_folds(built.out, model_dir, tmp_path / "run", resamples=100, device="cpu")
    answers, model = read_scores(tmp_path / "run").answers, AutoModelForCausalLM.from_pretrained(model_dir)
    prompter = base_prompter(model_dir)[0]
    assert answers["tokens"].equals(answers["counted_tokens"])
    for each, answer in zip(built.read("development"), answers.filter(fold="development").to_dicts(), strict=True):
        prompt, count = prompter.text(each), len(answer["logits"])
        assert prompt.startswith(f"<s>user: {each['state']}\n\n") and "\nassistant:" in prompt
        answered = torch.tensor([tokenizer.encode(prompt + code) for code in prompter.codes[:count]])
        logits = model(answered[:1, :-1]).logits[0, -1]
        assert answer["logits"] == pytest.approx(logits[answered[:, -1]].tolist(), abs=1e-5)
        assert answer["code_mass"] == pytest.approx(logits.softmax(0)[answered[:, -1]].sum().item(), rel=1e-4)


def test_rwkv7_with_the_world_vocabulary(tmp_path):
    torch.save(random_weights(vocab=65536, heads=1, layers=2), path := tmp_path / "model.pth")
    shutil.copy(WORLD, tmp_path)
    built = small_build(tmp_path / "folds", path)
    score_folds(built.out, path, tmp_path / "run", resamples=100, backend="chunked")
    answers, prompter = read_scores(tmp_path / "run").answers.filter(fold="development"), base_prompter(WORLD)[0]
    first = built.read("development")[0]
    prompt, count = prompter.text(first), len(answers[0, "logits"])
    answered = torch.tensor([[0, *prompter.tokenizer.encode(f"{prompt} {code}")] for code in "ABC"[:count]])
    assert prompt.endswith("\nAnswer:") and answers["tokens"].equals(answers["counted_tokens"])
    assert answers[0, "logits"].to_list() == pytest.approx(
        peer_logits(path, answered[0, :-1])[0][-1, answered[:, -1]].tolist(), abs=1e-4
    )


def test_a_row_beyond_the_context_is_left_out_and_reported(tmp_path):
    TinyGPTForCausalLM(
        TinyGPTConfig(vocab_size=256, context_length=130, d_model=8, n_heads=1, n_layers=1)
    ).save_pretrained(tmp_path / "m")
    report = score_folds(small_build(tmp_path).out, tmp_path / "m", tmp_path / "run", tokenizer="bytes", resamples=100)
    answers = read_scores(tmp_path / "run").answers
    assert answers["skipped"].is_not_null().equals(answers["tokens"] > 130)
    left = len(answers.filter(pl.col("tokens") <= 130, fold="development"))
    assert 0 < left < 12 and report["panels"][0]["rows"] == left
    assert report["findings"][0].startswith(f"Left out of every figure: {12 - left} row")


def test_a_processors_template_is_found_and_thinking_is_off(tmp_path):
    byte_tokenizer().save_pretrained(tmp_path)
    template = "{{ strftime_now('%Y') }}{% for part in messages[0].content %}{{ part.text }}{% endfor %}"
    template += "{% if add_generation_prompt %}>{% endif %}{% if enable_thinking is not false %}<think>{% endif %}"
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    text = base_prompter(tmp_path)[0].text(row("a"))
    assert text.startswith("2026state of a\n") and text.endswith("option.>")
    assert Prompter(byte_tokenizer(), None).ids(row("a", question=choice(map(str, range(95))))) is None


def test_a_stopped_run_goes_on_and_test_is_read_only_when_allowed(tmp_path, model_dir, monkeypatch):
    built, plain, calls = small_build(tmp_path), score.answer_rows, []
    monkeypatch.setattr(score, "SHARD_ROWS", 5)
    options = {"folds": built.out, "model": model_dir, "resamples": 100}
    hidden = (built.out / "test.jsonl").rename(tmp_path / "hidden")
    whole = score_folds(out=tmp_path / "whole", **options)
    assert {each["fold"] for each in whole["measures"]} == {"development"} and not whole["test_read"]

    def stopping(*arguments):
        calls.append(arguments[2])
        if len(calls) == 5:
            raise KeyboardInterrupt
        return plain(*arguments)

    monkeypatch.setattr(score, "answer_rows", stopping)
    with pytest.raises(KeyboardInterrupt):
        score_folds(out=tmp_path / "run", **options)
    assert score_folds(out=tmp_path / "run", **options) == score_folds(out=tmp_path / "run", **options) == whole
    assert len(calls) == 7 and snapshot(tmp_path / "run", "*.parquet") == snapshot(tmp_path / "whole", "*.parquet")

    hidden.rename(built.out / "test.jsonl")
    wider = score_folds(out=tmp_path / "run", allow_test=True, **options)
    assert calls[7:] == ["test"] * 3 and wider["measures"][: len(whole["measures"])] == whole["measures"]
    assert score_folds(out=tmp_path / "run", **options) == wider and "matches its manifest" in verify_run(
        tmp_path / "run"
    )


def test_folds_that_are_changed_empty_or_others_are_refused(tmp_path, model_dir):
    built = small_build(tmp_path)
    score_folds(built.out, model_dir, tmp_path / "run", resamples=100)
    with pytest.raises(InputError, match="was made with temperature_fold"):
        score_folds(small_build(tmp_path / "other", model_dir).out, model_dir, tmp_path / "run", resamples=100)
    with pytest.raises(InputError, match="has no rows in temperature"):
        score_folds(Built(tmp_path / "bare", {"development/a": [row("a")]}).out, model_dir, tmp_path / "a")
    (path := built.out / "development.jsonl").write_text(path.read_text().replace("true", "false"))
    with pytest.raises(InputError, match="development.jsonl is missing or has changed"):
        score_folds(built.out, model_dir, tmp_path / "b")


def simulated(seed, families, temperature=3.0, soft=False):
    """Answers whose labels follow the logits at `temperature`. A family is up to four copies of one row."""
    generator, rows = np.random.default_rng(seed), []
    for family in range(2 * families):
        logits = generator.normal(0, 4, size := generator.integers(2, 6))
        label = generator.choice(size, p=np.exp(logits / temperature) / np.exp(logits / temperature).sum())
        target = np.eye(size)[label] * (1 - soft / 2) + soft / 2 * generator.dirichlet(np.ones(size))
        own = {
            "fold": "temperature" if family < families else "development",
            "panel": "ab"[family % 2],
            "family": family,
        }
        rows += [own | {"label": label, "target": target.tolist(), "logits": logits.tolist()}] * generator.integers(
            1, 5
        )
    return pl.DataFrame(rows).with_columns(dataset=pl.lit("d"), type=pl.lit("choice"), skipped=None, code_mass=1.0)


def plain_measures(rows, temperature):
    sums, bins = np.zeros(3), np.zeros(15)
    for each in rows:
        logits, target = torch.tensor(each["logits"], dtype=torch.float64) / temperature, torch.tensor(each["target"])
        chances, best = logits.softmax(0), logits.argmax().item()
        sums += (
            best == each["label"],
            torch.nn.functional.cross_entropy(logits, target.double()),
            (chances - target).square().sum(),
        )
        bins[min(int(chances[best] * 15), 14)] += target[best] - chances[best]
    return [*(sums / len(rows)), np.abs(bins).sum() / len(rows)]


@pytest.mark.parametrize("soft", [False, True])
def test_the_measures_and_the_temperature_are_those_of_plain_loops(soft):
    answers = simulated(0, 60, soft=soft)
    fitted, tables = score_tables(answers, 100, 0)
    held = answers.filter(fold="temperature").to_dicts()
    nlls = [plain_measures(held, fitted["temperature"] * factor)[1] for factor in (0.995, 1, 1.005)]
    assert nlls[0] > nlls[1] < nlls[2]
    rows = answers.filter(fold="development", panel="b").to_dicts()
    for stage, temperature in [("before", 1), ("after", fitted["temperature"])]:
        found = tables["measures"].filter(panel="b", stage=stage)
        assert found["value"].to_list() == pytest.approx(plain_measures(rows, temperature), abs=1e-6)
    chance = [np.mean([1 / len(each["logits"]) for each in rows]), *plain_measures(rows, math.inf)[1:3]]
    assert found["chance"].to_list()[:3] == pytest.approx(chance, abs=1e-6)


def test_intervals_cover_although_families_repeat_their_rows():
    truth, covered = plain_measures(simulated(999, 5000).to_dicts(), 1), []
    for seed in range(60):
        fitted, tables = score_tables(simulated(seed, 100).with_columns(panel=pl.lit("a")), 200, 0)
        found = tables["measures"].filter(panel="a", stage="before").select("ci_low", "ci_high").rows()[:3]
        covered.append(
            [
                low <= value <= high
                for (low, high), value in zip([*found, fitted["temperature_interval"]], [*truth[:3], 3], strict=True)
            ]
        )
    assert (np.mean(covered, 0) > 0.84).all()


def test_the_chance_level_of_ece_is_what_a_calibrated_model_shows():
    rows = [measure_rows(simulated(seed, 100, temperature=1), 1, 200, 0)[9] for seed in range(30)]
    assert np.mean([each["chance"] for each in rows]) == pytest.approx(
        np.mean([each["value"] for each in rows]), rel=0.15
    )
    oracle = simulated(0, 20, soft=True).with_columns(logits=pl.col("target").list.eval(pl.element().log()))
    assert measure_rows(oracle, 1, 200, 0)[9]["chance"] < 1e-9


def test_scores_of_version_1_still_open(tmp_path):
    folder = shutil.copytree(ROOT / "tests/fixtures/folds_v1", tmp_path / "v1")
    assert "matches its manifest" in verify_run(folder / "scores")
    stored = json.loads((folder / "scores/manifest.json").read_text())["details"]
    before = read_scores(folder / "scores").answers
    report = score_folds(folder / "folds", folder / "model", folder / "scores", resamples=100, tokenizer="bytes")
    for name, value in stored.items():  # they are computed again, so floats may differ with the processor
        assert report[name] == (pytest.approx(value, rel=1e-3) if "temperature" in name else value), name
    assert len(before) == 10
    assert_frame_equal(read_scores(folder / "scores").answers, before, abs_tol=1e-4)


@pytest.mark.slow
def test_the_command_scores_a_real_model_on_its_defaults(tmp_path):
    # Cached by transformers, which needs no list of a commit's files: a mirror of the hub may not serve one.
    for reader in (AutoTokenizer, AutoModelForCausalLM):
        reader.from_pretrained(score.ScoreParameters().model)
    assert workbench("run", "score", "--out", tmp_path).returncode == 0
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["chat_template"] and report["panels"][0]["rows"] == len(
        read_scores(tmp_path).answers.filter(fold="development")
    )
    assert "The test fold was not read" in (tmp_path / "report.html").read_text()
    prompter = base_prompter(report["model"])[0]
    assert (len(prompter.codes), prompter.codes[:2], base_prompter(sample_path("rwkv7"))[1]) == (255, ["A", "B"], None)

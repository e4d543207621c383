"""Scoring and calibrating, against transformers' own forward pass and plain loops."""

import json
import math
import random
import re
import shutil
from collections import defaultdict
from string import ascii_uppercase

import numpy as np
import polars as pl
import pytest
import torch
from helpers import ROOT, snapshot, workbench
from polars.testing import assert_frame_equal
from recipes import Built, choice, row
from rwkv_models import WORLD, peer_logits, random_weights
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, DynamicCache

from analysis_lib.core.errors import InputError
from analysis_lib.core.files import sample_path
from analysis_lib.core.manifest import read_manifest
from analysis_lib.core.tokenization.rwkv_world import byte_tokenizer
from analysis_lib.folds.lengths import base_prompter
from analysis_lib.folds.prompts import Prompter
from analysis_lib.models.loading import load_model_and_tokenizer
from analysis_lib.models.tiny_gpt import TinyGPTConfig, TinyGPTForCausalLM
from analysis_lib.runner.verifying import verify_run
from analysis_lib.scoring import score
from analysis_lib.scoring.bootstrap import measure_rows
from analysis_lib.scoring.last_logits import grouped_logits, last_logits, sharing_holds
from analysis_lib.scoring.orders import orders_of
from analysis_lib.scoring.score import read_scores, score_folds
from analysis_lib.scoring.score_tables import score_tables


def small_build(folder, base_model=None):
    def rows(prefix):
        yes_no = [row(f"{prefix}{at}", f"{prefix} " + "word " * at, label=at % 3 == 0) for at in range(6)]
        return yes_no + [row(f"{prefix}c{at}", question=choice("xyz"), label="xyz"[at % 3]) for at in range(6)]

    return Built(folder, {f"{fold}/a": rows(fold) for fold in ("test", "development", "temperature")}, base_model)


def test_the_logits_are_the_models_own_on_the_text_that_was_counted(tmp_path, model_dir, tokenizer):
    built = small_build(tmp_path, model_dir)
    score_folds(built.out, model_dir, tmp_path / "run", resamples=100, device="cpu", rotations=1)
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
    score_folds(built.out, path, tmp_path / "run", resamples=100, backend="chunked", rotations=1)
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
        own |= {"options": list("abcde"[:size]), "choices": [0], "chosen_places": [0]}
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


def test_stored_scores_still_open_and_those_of_one_order_are_computed_again(tmp_path):
    folder = shutil.copytree(ROOT / "tests/fixtures/folds_v1", tmp_path / "v1")
    assert all("matches its manifest" in verify_run(folder / name) for name in ("scores", "scores_v2"))
    before, current = (read_scores(folder / name).answers for name in ("scores", "scores_v2"))
    options = {"folds": folder / "folds", "model": folder / "model", "resamples": 100, "tokenizer": "bytes"}
    for name, rotations, stored in (("one", 1, before), ("scores", 8, current)):
        score_folds(out=folder / name, rotations=rotations, **options)
        assert_frame_equal(read_scores(folder / name).answers.select(stored.columns), stored, abs_tol=1e-4)
    assert len(before) == 10 and read_manifest(folder / "scores").format.version == 2


def reordered_build(folder, seed):
    generator, words = random.Random(seed), [f"w{at}" for at in range(20)]

    def rows(prefix):
        for at, size in enumerate([2, 3, 4, 5, 12, 20]):
            state, label, keys = (
                f"{prefix} {at} " + "says " * (at + 12),
                words[at % size],
                generator.sample(words[:size], size),
            )
            yield row(f"{prefix}{at}", state, question=choice(keys), label=label)
            lettered = dict(zip(ascii_uppercase, keys, strict=False))
            yield row(
                f"{prefix}l{at}",
                state,
                question=choice("") | {"criteria": lettered},
                label=ascii_uppercase[keys.index(label)],
            )
        scale = {"type": "score", "instructions": "How?", "criteria": ["low", "mid", "high"][:: (-1) ** seed]}
        yield row(f"{prefix}s", question=scale, label=scale["criteria"].index("low"))

    return Built(folder, {f"{fold}/a": list(rows(fold)) for fold in ("development", "temperature")})


def by_option(folder):
    answers = read_scores(folder).answers.explode("options", "logits")
    return {(name, option): logit for name, option, logit in answers.select("id", "options", "logits").iter_rows()}


def test_the_written_order_of_the_options_changes_nothing(tmp_path, model_dir):
    builds = [reordered_build(tmp_path / f"{seed}", seed).out for seed in (0, 1)]
    one, other = (score_folds(each, model_dir, each / "run", resamples=100) for each in builds)
    assert by_option(builds[0] / "run") == pytest.approx(by_option(builds[1] / "run"), abs=1e-5)
    assert [each["value"] for each in one["measures"]] == pytest.approx(
        [each["value"] for each in other["measures"]], abs=1e-5
    )
    assert one["panels"][0]["commonest"] == pytest.approx(other["panels"][0]["commonest"])
    assert one["prompt"] == other["prompt"] and one["prompt"].startswith("<s>user: ")
    for each in builds:
        score_folds(each, model_dir, each / "once", resamples=100, rotations=1)
    assert by_option(builds[0] / "once") != pytest.approx(by_option(builds[1] / "once"), abs=1e-3)


def test_an_options_logit_is_its_mean_over_plain_passes(tmp_path, model_dir, tokenizer):
    built, model = reordered_build(tmp_path, 0), AutoModelForCausalLM.from_pretrained(model_dir)
    score_folds(built.out, model_dir, tmp_path / "run", resamples=100, batch_tokens=300)
    found, prompter = by_option(tmp_path / "run"), base_prompter(model_dir)[0]
    for each in built.read("development"):
        seen = defaultdict(list)
        for order in orders_of(each, 8):
            logits = model(torch.tensor([tokenizer.encode(text := prompter.text(each, order))])).logits[0, -1]
            for code, option in re.findall(r"^(\w+)\. (\w+)$", text, re.M):
                seen[option].append((code, logits[prompter.code_ids[prompter.codes.index(code)]].item()))
        for option, own in seen.items():
            assert len(dict(own)) == (
                min(len(seen), 8) if each["question"]["type"] == "choice" else 2 - (option == "mid")
            )
            assert found[each["id"], option] == pytest.approx(np.mean([logit for _, logit in own]), abs=1e-5)


def test_a_model_that_favours_the_first_code_is_seen_through(tmp_path, model_dir, monkeypatch):
    prompter = base_prompter(model_dir)[0]

    def biased(model, groups, *_):
        for number, group in enumerate(groups):
            for at, prompt in enumerate(group):
                listed = re.findall(r"^\w+\. (\w+)$", prompter.tokenizer.decode(prompt), re.M)
                logits = torch.zeros(len(prompter.tokenizer))
                logits[prompter.code_ids[0]] += 5
                logits[prompter.code_ids[listed.index("z")]] += 1
                yield (number, at), logits

    monkeypatch.setattr("analysis_lib.scoring.answers.grouped_logits", biased)
    rows = {
        fold: [row(f"{fold}{at}", question=choice("xyz"), label="zzzxy"[at % 5]) for at in range(20)] for fold in "dt"
    }
    built = Built(tmp_path, {"development/a": rows["d"], "temperature/a": rows["t"]})
    report = score_folds(built.out, model_dir, tmp_path / "run", resamples=100)
    names = ("commonest", "order_changed", "unluckiest_order", "luckiest_order", "first_place")
    assert [report["measures"][0]["value"], *map(report["panels"][0].get, names)] == pytest.approx(
        [0.6, 0.6, 1, 0, 1, 1]
    )
    assert read_scores(tmp_path / "run").counts.select("answer", "true", "predicted").rows() == [
        ("x", 4, 0),
        ("y", 4, 0),
        ("z", 12, 20),
    ]
    assert "no better than always giving the commonest answer" in report["findings"][0]
    assert "from 0.0% to 100.0%" in report["findings"][1] and "answers 'z' 100%" in report["findings"][2]


def small_model(name):
    torch.manual_seed(0)
    if name == "rwkv7":
        return load_model_and_tokenizer(sample_path("rwkv7"), device="cpu", dtype="float32", backend="chunked")[0]
    if name == "tiny_gpt":
        return TinyGPTForCausalLM(
            TinyGPTConfig(vocab_size=256, context_length=130, d_model=16, n_heads=2, n_layers=2)
        ).eval()
    sizes = {
        "vocab_size": 9000,
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 2,
        "sliding_window": 9,
    }
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(name, **sizes, **heads)).eval()


@pytest.mark.parametrize("name", ["rwkv7", "tiny_gpt", "mistral", "gemma2"])
def test_a_state_is_read_once_and_the_head_is_in_float32(name):
    model, generator, read = small_model(name), random.Random(0), []
    states = [generator.choices(range(200), k=length) for length in (60, 58, 30, 3)]
    groups = [[state + generator.choices(range(200, 250), k=4 + at) for at in range(4)] for state in states]
    assert sharing_holds(model)
    hook = model.register_forward_pre_hook(
        lambda _, __, named: read.append(named["input_ids"].numel()), with_kwargs=True
    )
    found = dict(grouped_logits(model, groups, 128, share=True))
    hook.remove()
    assert len(found) == 16 and sum(read) < 0.45 * sum(len(prompt) for group in groups for prompt in group)
    for (number, at), logits in found.items():
        torch.testing.assert_close(logits, model(torch.tensor([groups[number][at]])).logits[0, -1], atol=1e-4, rtol=0)

    narrow = last_logits(model.bfloat16(), groups[0])
    assert (narrow != narrow.bfloat16()).float().mean() > 0.99
    torch.testing.assert_close(
        narrow[3], model(torch.tensor(groups[0][3:])).logits[0, -1].float(), atol=0.05, rtol=0.02
    )


def test_a_cache_that_goes_wrong_is_not_used(monkeypatch):
    monkeypatch.setattr(DynamicCache, "reorder_cache", lambda cache, rows: cache.batch_select_indices(rows * 0))
    assert not sharing_holds(small_model("mistral"))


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

"""A study's figures, and which of its stages run."""

import json
import re
import shutil
from urllib.parse import unquote

import numpy as np
import polars as pl
import pytest
import torch
from helpers import ROOT, samples, workbench, write_jsonl
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from analysis_lib.core.errors import InputError
from analysis_lib.core.files import sample_path
from analysis_lib.core.manifest import read_manifest, verify_files
from analysis_lib.core.run_tables import read_tables
from analysis_lib.routing.store import RoutingStore
from analysis_lib.runner.verifying import verify_run
from analysis_lib.study.pipeline import run_study
from analysis_lib.study.plots import plot_evenness_by_step, plot_saturation, plot_specialists_by_step
from analysis_lib.training.checkpoint_keeper import numbered_checkpoint
from analysis_lib.training.gpt import train_gpt

MODEL = {"d_model": 16, "n_heads": 2, "n_layers": 2, "d_ff": 16, "n_experts": 4}
SMALL = {"model": MODEL, "training": {"warmup_steps": 1}, "steps": 6, "checkpoints": 2, "resamples": 100}
LOOKS = {f"{name}_{step}" for name in ("load_model", "capture", "routing") for step in (3, 6)}


def study(folder, **changes):
    inputs = {"inputs": folder / "text", "records": folder / "chains.jsonl", "device": "cpu"}
    return run_study(out=folder / "study", **inputs | SMALL | changes)


def written(folder):
    """The time of each stage's oldest output."""
    stages = (folder / "study/stages").iterdir()
    return {
        stage.name: min((stage / name).stat().st_mtime_ns for name in read_manifest(stage).outputs) for stage in stages
    }


def stages_run(folder, **changes):
    before, report = written(folder), study(folder, **changes)
    changed = {name for name, time in written(folder).items() if time > max(before.values())}
    assert changed == {name for name, stage in report["stages"].items() if stage["ran"]}
    return changed


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    shutil.copytree(sample_path("text"), folder / "text")
    write_jsonl(folder / "chains.jsonl", samples(6))
    study(folder)
    return folder


@pytest.fixture
def moved(first, tmp_path):
    return shutil.copytree(first, tmp_path / "ailleurs é")


@torch.no_grad()
def chosen_experts(folder, step):
    """(token, layer, expert), true where chosen, from a plain pass of the stock model."""
    model, chosen = AutoModelForCausalLM.from_pretrained(folder / f"study/models/step_{step}"), []
    for record in RoutingStore(folder / f"study/stages/capture_{step}").values():
        logits = torch.stack(model(record.token_ids[None].long(), output_router_logits=True).router_logits, dim=1)
        chosen.append(logits >= logits.topk(2).values[..., -1:])
    return torch.cat(chosen).numpy()


def test_saturation_and_evenness_are_those_of_the_stock_models(moved):
    write_jsonl(moved / "chains.jsonl", [record | {"prompt": None} for record in samples(6)])
    assert stages_run(moved) == {"capture_3", "capture_6", "routing_3", "routing_6"}
    chosen = {step: chosen_experts(moved, step) for step in (3, 6)}
    saturation, evenness = (pl.read_csv(moved / f"study/{name}.csv") for name in ("saturation", "evenness"))
    assert saturation.filter(step=3)["overlap"].max() < 0.99
    for step, experts in chosen.items():
        shares = experts.mean(axis=0) / 2
        expected = (experts & chosen[6]).sum(axis=-1).mean(axis=0) / 2
        assert saturation.filter(step=step)["overlap"].to_numpy() == pytest.approx(expected, abs=1e-3)
        expected = -(shares * np.log(shares + 1e-30)).sum(axis=-1) / np.log(4)
        assert evenness.filter(step=step)["evenness"].to_numpy() == pytest.approx(expected, abs=1e-3)


def test_each_model_is_that_step_of_a_plain_training(first, tmp_path):
    given = json.loads((first / "study/report.json").read_bytes())["stages"]["train_gpt"]["given"]
    train_gpt(**given, out=tmp_path)
    for step, checkpoint in ((3, tmp_path / numbered_checkpoint(3)), (6, tmp_path / "last.pt")):
        saved, exported = torch.load(checkpoint), load_file(first / f"study/models/step_{step}/model.safetensors")
        (embedding,) = (weights for name, weights in saved["model"].items() if "embed" in name)
        assert saved["step"] == step and torch.equal(exported["model.embed_tokens.weight"], embedding)


def test_perplexity_is_not_measured_on_the_training_text(first):
    assert set(pl.read_csv(first / "study/stages/load_model_6/passages.csv")["file"]) == {"chains.jsonl"}


def test_a_moved_study_run_again_does_nothing(moved):
    assert stages_run(moved) == set()
    assert stages_run(moved, training={"warmup_steps": 1, "log_every": 1}) == set()
    assert "each run inside it" in verify_run(moved / "study")


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"resamples": 101}, {"score"}),
        ({"min_effect": 0.2}, {"routing_3", "routing_6"}),
        ({"training": {"warmup_steps": 1, "eval_every": 2}}, {"train_gpt"}),
        ({"training": {"warmup_steps": 2}}, {"train_gpt", "score", *LOOKS}),
    ],
)
def test_a_change_runs_only_the_stages_after_it_and_can_be_taken_back(moved, change, expected):
    before = (moved / "study/saturation.csv").read_bytes()
    assert stages_run(moved, **change) == expected
    assert stages_run(moved) == set()
    assert (moved / "study/saturation.csv").read_bytes() == before
    verify_run(moved / "study")


def test_edited_text_is_a_change(moved):
    with (moved / "text/ferry.txt").open("a") as file:
        file.write("\nThe tide turned. Nobody saw the zebra go. It swam well.\n")
    assert stages_run(moved) == {"tokenize", "crops", "train_gpt", "score", *LOOKS}


def test_a_stages_edited_report_is_not_quoted(moved):
    before = json.loads((moved / "study/report.json").read_bytes())
    (moved / "study/stages/score/report.json").write_text('{"measures": [')
    (moved / "study/stages/train_gpt/report.json").unlink()
    assert study(moved)["findings"] == before["findings"]


def test_tokens_beyond_the_context_are_a_finding(moved):
    assert any("beyond the context" in each for each in study(moved, model=MODEL | {"context_length": 128})["findings"])


def test_a_damaged_stage_is_found_kept_and_made_again(moved):
    (moved / "study/stages/capture_3/shards/shard_0000.safetensors").write_bytes(b"lost")
    (moved / "study/stages/capture_3/notes.txt").write_text("mine")
    with pytest.raises(InputError, match="shard_0000"):
        verify_run(moved / "study")
    assert stages_run(moved) == {"capture_3"}
    assert (moved / "study/earlier/capture_3-changed/notes.txt").read_text() == "mine"
    verify_run(moved / "study")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"checkpoints": 1}, "checkpoints"),
        ({"checkpoints": 5}, "With 5 checkpoints, steps"),
        ({"training": {"max_steps": 3}}, "follows from steps"),
        ({"model": {"n_expert": 3}}, "n_experts"),
        ({"records": "absent.jsonl"}, "absent.jsonl"),
        ({"recipe": "absent.toml"}, "absent.toml"),
        ({"group_field": "topik"}, "Did you mean 'topic'"),
        ({"inputs": []}, "inputs is empty"),
    ],
)
def test_bad_input_is_refused_before_any_stage(tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        run_study(out=tmp_path / "study", **SMALL | change)
    assert not (tmp_path / "study").exists()


def test_version_1_opens():
    folder = ROOT / "tests/fixtures/study_v1"
    assert verify_files(folder, read_manifest(folder)).faults == []  # its stages have fixtures of their own
    plots = {"saturation": plot_saturation, "evenness": plot_evenness_by_step, "specialists": plot_specialists_by_step}
    for name, plot in plots.items():
        stored = read_tables(folder, read_manifest(folder))[name]
        assert stored["step"].unique().sort().to_list() == [3, 6] and plot(stored).axes


@pytest.mark.slow
def test_the_command_links_every_stages_report(moved):
    given = SMALL | {"inputs": ["text"], "records": "chains.jsonl", "device": "cpu", "out": "study"}
    (moved / "given.yaml").write_text(json.dumps(given))
    assert workbench("run", "study", "-f", "given.yaml", cwd=moved).returncode == 0
    links = set(re.findall(r'href="(stages/[^"]*)"', (moved / "study/report.html").read_text()))
    assert links == {f"stages/{name}/report.html" for name in written(moved)} and len(links) == 11
    assert all("Findings" in (moved / "study" / unquote(link)).read_text() for link in links)
    verify_run(moved / "study")

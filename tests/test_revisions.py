"""A method that is revised is computed again; what was captured or trained stays."""

import shutil

import numpy as np
import pytest
from helpers import ROOT, snapshot

from analysis_lib.core.errors import InputError
from analysis_lib.core.manifest import read_manifest
from analysis_lib.core.methods import Method, method_of
from analysis_lib.core.runs import Run
from analysis_lib.corpus.audit import audit_crops, audit_epoch
from analysis_lib.folds.build import build_folds
from analysis_lib.folds.selection import draft_folds
from analysis_lib.routing import analysis as analysis_module
from analysis_lib.routing.analysis import analyse_routing
from analysis_lib.routing.causal.controls import loss_changes
from analysis_lib.routing.causal.held_out_loss import trial_losses
from analysis_lib.routing.experiment import steer_specialists
from analysis_lib.routing.results import read_analysis
from analysis_lib.routing.specialists import find_specialists
from analysis_lib.runner.verifying import verify_run
from analysis_lib.steering import loss_experiment
from analysis_lib.training.gpt import train_gpt
from analysis_lib.training.gpt_report import count_baselines


@pytest.fixture
def revise(monkeypatch):
    def revise(function):
        method = method_of(function)
        monkeypatch.setitem(vars(function), "method", Method(method.name, method.revision + 1))
        return method.name

    return revise


@pytest.fixture
def written(monkeypatch):
    names, write = [], Run.write
    monkeypatch.setattr(Run, "write", lambda run, name, data: names.append(name) or write(run, name, data))
    return names


def spoil(monkeypatch):
    """Have the analysis rank the experts backwards, as a mistaken method might."""
    sound = analysis_module.analysis_of

    def mistaken(*arguments):
        analysis = sound(*arguments)
        table = analysis.tables["specialists"]
        analysis.tables["specialists"] = table.with_columns(-table["risk_difference"]).reverse()
        return analysis

    monkeypatch.setattr(analysis_module, "analysis_of", mistaken)


def test_a_corrected_statistic_reaches_the_analysis_and_the_steering(captured, tmp_path, revise, monkeypatch, capsys):
    def both(folder):
        analyse_routing(captured, out=folder / "routing", holdout=0.25)
        given = {"label": "plan", "top": 1, "controls": 3, "max_tokens": 150, "generations": 0, "by": "risk_difference"}
        return steer_specialists(folder / "routing", folder / "steer", **given)

    with monkeypatch.context() as patch:
        spoil(patch)
        wrong = both(tmp_path / "old")
    right = both(tmp_path / "new")
    assert both(tmp_path / "old") == wrong != right

    name = revise(find_specialists)
    with pytest.warns(UserWarning, match=f"earlier revision of {name}"):
        read_analysis(tmp_path / "old/routing")
    assert both(tmp_path / "old") == right
    assert f"Computing again: the method {name} is at revision" in capsys.readouterr().err
    assert snapshot(tmp_path / "old", "*.csv") == snapshot(tmp_path / "new", "*.csv")
    both(tmp_path / "old")
    assert "Computing again" not in capsys.readouterr().err


def test_only_what_a_method_made_is_made_again_even_after_a_stop(captured, tmp_path, revise, written, monkeypatch):
    analyse_routing(captured, out=tmp_path / "routing", holdout=0.25)

    def passes_written():
        written.clear()
        steer_specialists(tmp_path / "routing", tmp_path / "steer", top=1, controls=3, max_tokens=150, generations=0)
        assert "tables/changes.parquet" in written
        return sum(name.startswith("passes/") for name in written)

    assert passes_written() == 5
    revise(loss_changes)
    assert passes_written() == 0
    revise(trial_losses)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(loss_experiment, "trial_losses", lambda *given: 1 / 0 if written else trial_losses(*given))
        passes_written()
    assert passes_written() == 4  # not the 0 that the older revision's files would have allowed


def test_training_is_measured_again_and_not_done_again(tmp_path, revise, monkeypatch):
    given = {"out": tmp_path, "model": {"d_model": 16, "n_heads": 2, "n_layers": 1}, "training": {"max_steps": 3}}
    with monkeypatch.context() as patch:
        patch.setattr(
            "analysis_lib.training.gpt_run.count_baselines",
            lambda store: dict.fromkeys(count_baselines(store), count_baselines(store)["unigram"]),
        )
        wrong = train_gpt(**given)["baselines"]
    trained = snapshot(tmp_path, "*.safetensors") | snapshot(tmp_path, "metrics.jsonl")
    assert train_gpt(**given)["baselines"] == wrong

    revise(count_baselines)
    assert train_gpt(**given)["baselines"] != wrong
    assert snapshot(tmp_path, "*.safetensors") | snapshot(tmp_path, "metrics.jsonl") == trained
    verify_run(tmp_path)


def test_frozen_folds_are_kept_and_say_so(tmp_path, revise, capsys):
    build_folds(out=tmp_path, workers=1)
    before = snapshot(tmp_path)
    revise(draft_folds)
    build_folds(out=tmp_path, workers=1)
    assert snapshot(tmp_path) == before and "is kept as an earlier revision" in capsys.readouterr().err


def test_a_later_revision_is_refused_and_left_alone(tmp_path, revise, monkeypatch):
    given = {"out": tmp_path, "epochs": np.int64(1), "num_workers": 0, "probability": np.float32(0.5)}
    revise(audit_epoch)
    audit_crops(**given)
    before = snapshot(tmp_path)
    monkeypatch.undo()
    with pytest.raises(InputError, match="a later revision of crop_audit. Upgrade"):
        audit_crops(**given)
    assert snapshot(tmp_path) == before


def test_a_released_folder_has_every_method_at_0(tmp_path):
    folder = shutil.copytree(ROOT / "tests/fixtures/routing_analysis_v1", tmp_path / "run")
    assert read_manifest(folder).methods == {} and len(read_analysis(folder).tables["specialists"])

"""Grids, and sweeps over a notebook of one's own."""

import json
import os
import signal

import nbformat
import polars as pl
import pytest
from helpers import ROOT, wait_for, workbench
from scipy import stats
from test_command import is_dead, started

from analysis_lib.core.errors import InputError
from analysis_lib.core.files import sample_path
from analysis_lib.core.manifest import read_manifest
from analysis_lib.core.run_tables import read_tables
from analysis_lib.runner.comparing import (
    plot_sweep,
    report_figures,
    settings_table,
    sweep_findings,
    sweep_table,
    with_intervals,
)
from analysis_lib.runner.grids import combinations
from analysis_lib.runner.notebook_parameters import find_pipeline
from analysis_lib.runner.sweeps import run_sweep
from analysis_lib.runner.verifying import verify_run

DECLARED = "size: int = 1\nword: str = 'a'\nout: str = 'reports/own'"
WORK = """
import json, os, pathlib, time
with open("started.txt", "a") as log:
    print(size, os.getpid(), file=log)
if pathlib.Path(f"fail{size}").exists():
    raise ZeroDivisionError("no such luck")
while pathlib.Path(f"hang{size}").exists():
    time.sleep(0.05)
pathlib.Path(out).mkdir(parents=True, exist_ok=True)
pathlib.Path(out, "report.json").write_text(json.dumps({"shape": {"area": size * size}, "letters": len(word)}))
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    cells = [nbformat.v4.new_code_cell(DECLARED, metadata={"tags": ["parameters"]}), nbformat.v4.new_code_cell(WORK)]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), tmp_path / "own.ipynb")
    (tmp_path / "grid.yaml").write_text("size: [2, 3, 4]\nword: 007\n")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def starts(folder):
    lines = (folder / "started.txt").read_text().splitlines() if (folder / "started.txt").exists() else []
    return [tuple(map(int, line.split())) for line in lines]


def test_it_goes_past_a_failure_and_then_does_only_what_is_left(folder):
    (folder / "fail3").touch()
    result = workbench("sweep", "own.ipynb", "-f", "grid.yaml", "--out", "swept")
    assert result.returncode == 1 and "1 of 3 runs failed" in result.stderr
    table = pl.read_csv("swept/sweep.csv")
    expected = [(2, "complete", 4, 3), (3, "failed", None, None), (4, "complete", 16, 3)]
    assert table.select("size", "status", "shape.area", "letters").rows() == expected
    page = (folder / "swept/report.html").read_text()
    assert "no such luck" in table["error"][1] and "no such luck" in page and "<img" in page

    (folder / "fail3").unlink()
    report = run_sweep("own.ipynb", {"size": [4, 3, 2, 5], "word": "007"}, "swept", jobs=2)
    assert [run["figures"] for run in report["runs"]] == [{"shape.area": area} for area in (16, 9, 4, 25)]
    assert sorted(size for size, _ in starts(folder)) == [2, 3, 3, 4, 5]
    verify_run(folder / "swept")
    with pytest.raises(InputError, match="Did you mean 'shape.area'"):
        run_sweep("own.ipynb", "grid.yaml", "swept", measure="shape.aera")
    assert len(starts(folder)) == 5


def test_no_figure_outlives_what_made_it(folder):
    def letters(word):
        report = run_sweep("own.ipynb", {"size": [2]}, "swept", parameters={"word": word}, measure="letters")
        return report["runs"][0]["figures"]["letters"]

    assert [letters("a"), letters("abc")] == [1, 3]
    (folder / "swept/runs/size=2/report.json").write_text('{"letters": 99}')
    assert letters("abc") == 3
    (folder / "own.ipynb").write_text((folder / "own.ipynb").read_text().replace("len(word)", "-len(word)"))
    assert letters("abc") == -3
    (folder / "abc").write_text("a file that the parameter names")
    assert letters("abc") == -3 and len(starts(folder)) == 5


def test_a_diverged_seed_is_not_left_out_in_silence():
    runs = [
        {"point": {"lr": lr, "seed": seed}, "status": "complete", "folder": "", "error": None}
        for lr in (1, 9)
        for seed in (1, 2)
    ]
    table = sweep_table(runs, [report_figures({"loss": loss}) for loss in (2.4, 2.5, 1.5, float("nan"))])
    assert "Runs at '9' failed or have no finite loss" in sweep_findings(table, ["loss"])[1]
    assert [name.get_text() for name in plot_sweep(table, "loss").axes[0].get_yticklabels()] == ["1", "9 (1 of 2)"]


@pytest.mark.slow
def test_an_extended_run_is_not_taken_for_a_planned_one(tmp_path):
    def findings(steps):
        return run_sweep("train_gpt", {"training.seed": [1], "training.max_steps": steps}, tmp_path)["findings"]

    assert "began with" not in findings(2)[0]
    assert "1 run began with another training.max_steps" in findings(4)[0]


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 143), (signal.SIGKILL, -9)])
def test_a_stopped_sweep_leaves_no_process_and_goes_on(folder, number, status):
    (folder / "hang3").touch()
    (folder / "grid.yaml").write_text("size: [2, 3]")
    with started("sweep", "own.ipynb", "-f", "grid.yaml", "--out", "swept") as process:
        wait_for(lambda: len(starts(folder)) == 2)
        os.kill(process.pid, number)
        assert process.wait(60) == status
    wait_for(lambda: is_dead(starts(folder)[1][1]), 20)
    (folder / "hang3").unlink()
    assert run_sweep("own.ipynb", "grid.yaml", "swept")["failed"] == 0
    assert [size for size, _ in starts(folder)] == [2, 3, 3]


def grid(tmp_path, text, pipeline="train_gpt"):
    (tmp_path / "grid.yaml").write_text(text, encoding="utf-8")
    return combinations(find_pipeline(pipeline), tmp_path / "grid.yaml")


def test_dots_nesting_and_tied_settings(tmp_path):
    text = "training: {seed: [1, 2], epochs: 4}\ntraining.learning_rate: 1e-3\nmodel: [{d_model: 8, n_heads: 1}, {d_model: 16}]"  # noqa: E501
    assert [each.parameters for each in grid(tmp_path, text)] == [
        {"training": {"seed": seed, "epochs": 4, "learning_rate": 0.001}, "model": model}
        for seed in (1, 2)
        for model in ({"d_model": 8, "n_heads": 1}, {"d_model": 16})
    ]


def test_values_that_look_alike_get_folders_of_their_own(tmp_path):
    runs = grid(tmp_path, "token_dir: [a/b, a_b, A_b, ../a, 'null', null, é, è]")
    assert len({each.name.casefold() for each in runs}) == 8 and not any("/" in each.name for each in runs)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("processes: 1", "varies nothing"),
        ("\nprocesess: [1, 2]", "line 2.*Did you mean 'processes'"),
        ("processes: [1, two]", "line 1.*whole number"),
        ("processes: [1, 1]", "a value twice"),
        ("processes: []", "no value"),
        ("out: [a, b]", "sets out for each run"),
        ("training.seed: [1, 2]\ntraining: {seed: 3}", "training.seed is given twice"),
        ("\n".join(f"training.k{key}: [1, 2, 3]" for key in range(30)), "a sweep takes 10,000"),
    ],
)
def test_a_bad_grid_names_the_fault(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        grid(tmp_path, text)


@pytest.mark.parametrize(
    ("pipeline", "name", "runs"),
    [("train_gpt", "crops", 6), ("train_gpt", "buckets", 3), ("train_yaml", "tree_positions", 8)],
)
def test_the_shipped_grids(pipeline, name, runs):
    assert len(combinations(find_pipeline(pipeline), sample_path(f"sweeps/{name}.yaml"))) == runs


def test_a_runs_interval_is_kept_and_seeds_are_averaged_with_one():
    values = [0.5, 0.62, 0.58]
    runs = [{"point": {"training.seed": seed}, "status": "complete", "folder": "", "error": None} for seed in range(3)]
    reports = [{"top1": value, "top1_interval": [value - 0.1, value + 0.2], "rows": 9} for value in values]
    table = sweep_table(runs, [with_intervals(["top1", "rows"], report_figures(report)) for report in reports])
    assert table.columns[2:6] == ["top1", "top1_ci_low", "top1_ci_high", "rows"]
    interval = stats.ttest_1samp(values, 0).confidence_interval()
    top1, rows = settings_table(table, ["top1", "rows"]).select("mean", "ci_low", "ci_high").rows()
    assert top1 == pytest.approx((sum(values) / 3, *interval)) and rows == (9, None, None)
    axes = plot_sweep(table, "top1").axes[0]
    drawn = [end for line in axes.lines[:-1] for end in line.get_xdata()]
    assert drawn == pytest.approx([*(end for report in reports for end in report["top1_interval"]), *interval])
    assert axes.get_xlabel().startswith("Share of masked keys guessed first")


def test_version_1_opens_and_its_plot_has_each_run_and_each_mean():
    stored = ROOT / "tests/fixtures/sweep_v1"
    assert "matches its manifest" in verify_run(stored)
    dots, means = plot_sweep(read_tables(stored, read_manifest(stored))["sweep"], "area").axes[0].collections
    assert dots.get_offsets().tolist() == [[5, 0], [6, 0], [10, 1], [11, 1]]
    assert means.get_offsets().tolist() == [[5.5, 0], [10.5, 1]]
    assert json.loads((stored / "report.json").read_bytes())["axes"] == ["size", "seed"]

"""Comparing training runs: the frames, the figures and the explorer."""

import json
import math

import polars as pl
import pytest
from browser import lab_page
from helpers import read_jsonl, workbench, write_jsonl
from playwright.sync_api import expect
from trainings import MOE, TRAIN, config_of, run_until, small_store

from analysis_lib.core.errors import InputError
from analysis_lib.core.files import sample_path
from analysis_lib.corpus.decoding import store_tokenizer
from analysis_lib.corpus.store import open_store
from analysis_lib.corpus.tokenizing import tokenize_text
from analysis_lib.training.gpt import run, train_gpt
from analysis_lib.training.history import read_metrics
from analysis_lib.training.plots import AXES, measures, plot_training
from analysis_lib.widgets import TrainingExplorer
from analysis_lib.yamlbert.training import train_yaml

AWKWARD = "_<b>$a$"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    store = small_store((folder := tmp_path_factory.mktemp("runs")) / "store")
    run(config_of(store, folder / "runs" / AWKWARD))
    with pytest.MonkeyPatch.context() as monkeypatch:
        run_until(config_of(store, folder / "runs/moe", MOE, seed=7), 5, monkeypatch)
    return folder / "runs"


def test_the_curves_and_the_table_are_the_runs(runs, tmp_path):
    explorer, rows = TrainingExplorer(runs), read_jsonl(runs / "moe/metrics.jsonl")
    table = explorer.frame("runs")
    assert table.select("run", "status", "step", "total_steps", "training.seed").rows() == [
        (AWKWARD, "complete", 12, 12, 42),
        ("moe", "interrupted", 5, 12, 7),
    ]
    assert (
        "training.batch_size" not in table.columns
        and "<b>$" not in explorer._board.plot.html + explorer._board.runs.html
    )
    explorer.select(smoothing=3, first_step=2, against="total_tokens")
    mean = sum(row["cross_entropy_loss"] * row["tokens"] for row in rows[1:3]) / sum(row["tokens"] for row in rows[1:3])
    points = explorer.frame().filter(run="moe").select("total_tokens", "cross_entropy_loss").rows()
    assert points[0] == pytest.approx(((rows[1]["total_tokens"] + rows[2]["total_tokens"]) / 2, mean))
    assert points[2] == pytest.approx((rows[3]["total_tokens"], rows[3]["validation_loss"]))
    explorer.save("curves", tmp_path / "loss.svg")
    bigram = json.loads((runs / "moe/report.json").read_text())["baselines"]["bigram"]["loss"]
    assert pl.read_csv(tmp_path / "loss.csv").filter(split="bigram")["cross_entropy_loss"].item() == pytest.approx(
        bigram
    )
    assert "$a$, validation" in (tmp_path / "loss.svg").read_text()


def test_every_measure_draws_against_every_axis_even_with_no_step(runs):
    metrics, explorer = read_metrics(*runs.iterdir()), TrainingExplorer(runs / "moe")
    for measure, against in zip(measures(metrics), [*AXES] * 2, strict=True):
        assert measure in plot_training(metrics, measure, against=against).data.drop_nulls().columns
        for first_step in (0, 99):
            explorer.select(measure=measure, against=against, first_step=first_step)
            assert explorer.figure()._repr_png_() and (not first_step or explorer.frame().is_empty())


def test_other_data_and_other_folders(runs, tmp_path):
    run(config_of(small_store(tmp_path / "store", TRAIN[1:]), tmp_path / "moe", max_steps=1))
    explorer = TrainingExplorer(runs / "moe", tmp_path / "moe")
    assert "not ranked" in explorer._board.plot.html
    assert "different data" in explorer._board.runs.html and "bigram" not in explorer._board.plot.html
    assert explorer.frame("runs")["run"].n_unique() == 2
    with pytest.raises(InputError, match="not a 'training_run' one"):
        TrainingExplorer(tmp_path / "moe/index")
    with pytest.raises(InputError, match="holds no training run"):
        read_metrics(tmp_path)
    assert workbench("lab", "training", runs, tmp_path / "typo").returncode == 2


def test_runs_with_different_vocabularies_are_compared_in_bits_a_byte(tmp_path):
    reports, texts = {}, {}
    for size in (300, 800):
        tokenize_text(out=tmp_path / f"tokens{size}", vocab_size=size)
        settings = {"epochs": 1, "eval_batches": 0}
        reports[f"{size}"] = train_gpt(
            sample_path("tiny_gpt.toml"),
            tmp_path / f"runs/{size}",
            token_dir=tmp_path / f"tokens{size}",
            training=settings,
        )
        store = open_store(tmp_path / f"tokens{size}")
        texts[size] = store_tokenizer(store).decode(store.mapped("validation", "tokens").tolist()).encode()
    assert len(texts[300]) == len(texts[800])
    last = {name: report["full_validation"]["last"] for name, report in reports.items()}
    bits = {
        name: each["loss"] * each["prediction_pairs"] / math.log(2) / len(texts[300]) for name, each in last.items()
    }
    assert last["300"]["loss"] < last["800"]["loss"] and bits["800"] < bits["300"]
    assert {name: each["bits_per_byte"] for name, each in last.items()} == pytest.approx(bits)

    manifest = json.loads((path := tmp_path / "runs/300/manifest.json").read_text())
    del manifest["details"]["validation_text"]  # as an earlier release left it
    path.write_text(json.dumps(manifest))
    explorer = TrainingExplorer(tmp_path / "runs")
    assert dict(explorer.frame("runs").select("run", "bits_per_byte").rows()) == pytest.approx(bits)
    for figure in (explorer.figure(), plot_training(read_metrics(*(tmp_path / "runs").iterdir()))):
        assert " ".join(figure.get_suptitle().split()).endswith(f"{bits['800']:.3f} bits a byte, of 800")
    best = min(report["baselines"]["bigram"]["bits_per_byte"] for report in reports.values())
    assert explorer.figure().data.filter(split="bigram")["bits_per_byte"].item() == pytest.approx(best)
    explorer.select(measure="cross_entropy_loss")
    assert "lowest" not in explorer._board.plot.html and "bigram" not in explorer._board.plot.html


def test_a_diverged_run_leaves_the_chart(tmp_path):
    for name, losses in {"calm": [6, 5, 4, 3], "wild": [6, 9, 400, 9000]}.items():
        (tmp_path / name).mkdir()
        rows = [{"step": at, "tokens": 1, "loss": loss, "validation_loss": loss} for at, loss in enumerate(losses, 1)]
        write_jsonl(tmp_path / name / "metrics.jsonl", rows)
    explorer = TrainingExplorer(tmp_path)
    assert (
        explorer.figure().axes[0].get_ylim() == pytest.approx((3, 6), abs=0.2)
        and explorer.frame()["loss"].max() == 9000
    )
    assert "off the chart: wild" in explorer._board.plot.html and ">8,000<" not in explorer._board.plot.html


def test_the_default_model_beats_the_bigram_table(tmp_path):
    report = train_gpt(out=tmp_path)
    assert report["full_validation"]["last"]["loss"] < report["baselines"]["bigram"]["loss"] - 0.2


def test_yaml_runs_on_other_manifests_are_not_taken_for_comparable(tmp_path):
    small = {"d_model": 8, "num_layers": 1, "num_epochs": 1}
    for name, source, seed in (("a", "ferry", 1), ("b", "ferry", 2), ("c", "orchard", 1)):
        train_yaml(sample_path(f"manifests/{source}.yaml"), tmp_path / name, seed=seed, **small)
    assert "different data" not in TrainingExplorer(tmp_path / "a", tmp_path / "b")._board.runs.html
    assert "different data" in TrainingExplorer(tmp_path)._board.runs.html


@pytest.mark.slow
def test_the_browser_follows_a_live_run(runs, tmp_path, monkeypatch):
    (tmp_path / "later").mkdir()
    with lab_page(tmp_path, "training", runs / AWKWARD, tmp_path / "later") as page:
        table, chart, config = (
            page.locator(".wb-runs"),
            page.locator(".wb-chart"),
            config_of(runs.parent / "store", tmp_path / "later/new"),
        )
        expect(table).to_contain_text(AWKWARD)
        run_until(config, 5, monkeypatch)
        expect(table).to_contain_text("interrupted", timeout=20_000)
        expect(chart.locator("circle")).to_have_count(4)
        page.get_by_label("Against").select_option(label="Tokens trained on")
        run(config, resume=True)
        expect(chart.locator("circle")).to_have_count(6, timeout=20_000)
        expect(chart).to_contain_text("Tokens trained on")
        page.get_by_label("Measure").select_option(label="Learning rate")
        expect(chart).to_contain_text("Learning rate during training")
        page.get_by_role("button", name="Save figure and CSV").click()
        expect(page.locator(".wb-status")).to_contain_text("Saved")
    assert pl.read_csv(tmp_path / "figure.csv")["learning_rate"].max() == 0.01

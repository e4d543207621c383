"""Maps and tables of any frame, reports from a function, and a library that leaves its process alone."""

import csv
import ctypes
import os
from datetime import timedelta
from decimal import Decimal
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from helpers import samples, write_jsonl
from markdown_it import MarkdownIt

import analysis_lib as wb
from analysis_lib.core.files import atomic_path
from analysis_lib.core.system import allocator, memory
from analysis_lib.core.tables import read_rows
from analysis_lib.routing.maps import plot_maps
from analysis_lib.scoring.score import read_scores


def test_any_numeric_column_is_mapped(tmp_path):
    frame = pl.DataFrame(
        {"expert": [2, 0, 1], "layer": [7, 3, 3], "$ saved_$": [-4, 2000, None], "note": ["a", "b", "c"]}
    )
    figure = wb.plot_map(frame, "$ saved_$")
    (image,) = figure.axes[0].images
    np.testing.assert_array_equal(image.get_array().filled(np.nan), [[2000, np.nan, np.nan], [np.nan, np.nan, -4]])
    assert image.get_clim() == (-2000, 2000) and figure.get_suptitle() == "$ saved_$ peaks at layer 3 expert 0: 2,000"
    wb.save_figure(figure, tmp_path / "map.svg")

    panels = plot_maps(frame, "$ saved_$", by="note").axes[:3]
    assert {(axes.images[0].get_clim(), axes.images[0].cmap.name) for axes in panels} == {((-2000, 2000), "PuOr_r")}
    for bad, measure, message in [
        (frame, "note", "measures are"),
        (frame.drop("layer"), "expert", "has no layer"),
        (frame.with_columns(expert=-pl.col("expert")), "$ saved_$", "whole numbers from 0"),
    ]:
        with pytest.raises(wb.InputError, match=message):
            wb.plot_map(bad, measure)


def markdown_cells(path):
    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(path.read_text(encoding="utf-8"))
    cells = [token.children for token in tokens if token.type == "inline"]
    assert {part.type for cell in cells for part in cell} == {"text"}
    return ["".join(part.content for part in cell) for cell in cells]


def test_text_stays_text_in_a_table(tmp_path):
    texts = ["a|b", "*x* _y_ `z` ~~w~~", "<b>&amp;</b>", "[1](x)", "\\|", "$5 #1 50% {^}", "=1+1", "鶴"]
    frame = pl.DataFrame({"a_b|": [*texts, " the\n"]})
    for suffix in ("md", "tex", "csv"):
        wb.save_table(frame, tmp_path / f"t.{suffix}")
    assert markdown_cells(tmp_path / "t.md") == ["a_b|", *texts, "␣the\\n"]
    lines = (tmp_path / "t.tex").read_text(encoding="utf-8").split("\n")
    assert lines[:4] == [r"\begin{tabular}{l}", r"\toprule", r"a\_b\textbar{} \\", r"\midrule"]
    assert lines[7] == r"{[}1{]}(x) \\" and lines[9] == r"\$5 \#1 50\% \{\textasciicircum{}\} \\"
    assert pl.read_csv(tmp_path / "t.csv")[6, 0] == "'=1+1"


def test_each_interval_goes_with_its_own_estimate(captured, tmp_path):
    table = wb.find_specialists(wb.label_routing(captured)).specialists
    wb.save_table(table.drop_nulls("within_token_ci_low").head(1), tmp_path / "t.md", digits=6)
    cells, row = markdown_cells(tmp_path / "t.md"), table.drop_nulls("within_token_ci_low").row(0, named=True)
    shown = dict(zip(cells[: len(cells) // 2], cells[len(cells) // 2 :], strict=True))
    for name, ends in {"risk_difference": "ci", "within_token_difference": "within_token_ci"}.items():
        assert shown[name] == f"{row[name]:.6f} [{row[f'{ends}_low']:.6f}, {row[f'{ends}_high']:.6f}]"
    assert len(shown) == table.width - 4

    wb.save_table(table.select("rate", "within_token_ci_low", "within_token_ci_high").head(1), tmp_path / "t.md")
    assert "within_token_ci_low" in markdown_cells(tmp_path / "t.md")


def test_no_other_column_takes_an_interval(captured, model_dir, tmp_path):
    wb.analyse_routing(captured, out=tmp_path / "routing")
    wb.score_folds(model=model_dir, out=tmp_path / "score")
    scores = read_scores(tmp_path / "score")
    tables = [*wb.read_analysis(tmp_path / "routing").tables.values(), scores.measures, scores.reliability]
    merged = set()
    for table in tables:
        for low in [name for name in table.columns if name.endswith("ci_low")]:
            ends, own = [low, low.replace("low", "high")], table.columns[table.columns.index(low) - 1]
            for name in set(table.select(pl.selectors.float()).columns) - set(ends):
                lure = table.select(pl.col(low).alias(name), *ends).head(5)  # only its name tells it from the estimate
                wb.save_table(lure, tmp_path / "t.md")
                assert (low not in markdown_cells(tmp_path / "t.md")) == (name == own), (name, low)
            merged.add(own)
    assert merged >= {"risk_difference", "within_token_difference", "accuracy", "gap", "value", "hit"}


@pytest.mark.parametrize(
    ("columns", "cells"),
    [
        ({"effect": [0.5], "low": [0.25], "high": [1.0]}, ["effect", "0.500 [0.250, 1.000]"]),
        ({"overflow": [2], "overflow_low": [1.5], "overflow_high": [3]}, ["overflow", "2 [1.500, 3]"]),
        (
            {"x": [1.0, 2.0, 3.0], "ci_low": [0.0, np.nan, np.nan], "ci_high": [2.0, np.nan, np.nan]},
            ["x", "1.000 [0.000, 2.000]", "2.000", "3.000"],
        ),
        (
            {"risk_difference": [0.5], "mine": [0.5], "ci_low": [0.0], "ci_high": [1.0]},
            ["risk_difference", "mine", "ci_low", "ci_high", "0.500", "0.500", "0.000", "1.000"],
        ),
        ({"x": [6.02e23, -1e300, 999_999.5, 4e-7]}, ["x", "6.020e23", "-1.000e300", "999999.500", "4.0e-7"]),
        ({"x": [Decimal("12345678901234567890123456.5")]}, ["x", "1.235e25"]),
    ],
)
def test_cells_of_a_table(tmp_path, columns, cells):
    wb.save_table(pl.DataFrame(columns), tmp_path / "t.md")
    assert markdown_cells(tmp_path / "t.md") == cells


@pytest.mark.parametrize("measure", ["share", "rate"])
def test_a_users_columns_keep_their_names_and_are_saved_whatever_they_hold(tmp_path, measure):
    others = {"tokens_seen": [["é"], None], "took": [timedelta(seconds=90), None]}
    frame = pl.DataFrame({"layer": 0, "expert": [0, 1], measure: [0.001, 0.004], **others})
    figure = wb.plot_map(frame, measure)
    assert figure.get_suptitle() == f"{measure} peaks at layer 0 expert 1: 0.004"
    wb.save_figure(figure, tmp_path / "map.png")
    assert pl.read_csv(tmp_path / "map.csv").row(0) == (0, 0, 0.001, '["é"]', "0:01:30")
    for bad in (frame.lazy(), frame.with_columns(pl.col("layer").cast(str).cast(pl.Categorical))):
        with pytest.raises(wb.InputError, match="polars frame|whole numbers"):
            wb.plot_map(bad, measure)


def test_a_function_writes_its_report_when_asked_and_does_the_work_once(model_dir, tmp_path):
    records, out = write_jsonl(tmp_path / "in.jsonl", samples(2)), tmp_path / "run"
    wb.capture(model_dir, records, out, max_tokens=20)
    assert not (out / "report.html").exists()
    report = wb.capture(
        model_dir, records, out, max_tokens=np.int32(30), record=np.array(["expert_norms"]), overwrite=True, report=True
    )
    page = (out / "report.html").read_text()
    assert f"Captured {report['tokens']} tokens of 2 records" in page and "Also recorded: expert_norms" in page
    assert "of which 0 were reused" in page and (out / "run.log").read_text().count("Wrote shards") == 2


def test_the_library_leaves_the_process_as_it_was(model_dir, tmp_path, monkeypatch):
    class Library:
        def __getattr__(self, name):
            assert name != "mallopt"
            return getattr(ctypes.CDLL(None), name)

    monkeypatch.setattr(allocator, "_glibc", Library)
    monkeypatch.delenv("CUBLAS_WORKSPACE_CONFIG", raising=False)
    before = dict(os.environ), csv.field_size_limit()
    (tmp_path / "in.csv").write_text("cot\n" + "long " * 40_000)
    assert [len(row.values["cot"]) for row in read_rows(tmp_path / "in.csv")] == [200_000]
    wb.capture(model_dir, tmp_path / "in.csv", tmp_path / "capture", max_tokens=20)
    wb.train_gpt(
        out=tmp_path / "train", model={"d_model": 16, "n_heads": 2}, training={"max_steps": 1}, processes=np.int8(1)
    )
    assert (dict(os.environ), csv.field_size_limit()) == before


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    with atomic_path("~/a.txt") as temporary:
        temporary.write_text("kept")
    assert (tmp_path / "home/a.txt").read_text() == "kept" and not Path("~").exists()


def test_total_memory_is_the_containers(monkeypatch):
    monkeypatch.setattr(memory, "_group_limits", lambda root, groups: [(2**62, 0), (10**9, 4 * 10**8)])
    assert (memory.total_memory(), memory.available_memory()) == (10**9, 6 * 10**8)

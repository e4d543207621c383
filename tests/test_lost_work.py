"""A run or a save replaces only what the workbench wrote and nobody has changed."""

import json
import subprocess

import nbformat
import polars as pl
import pytest
from helpers import WORKBENCH, samples, write_jsonl

import analysis_lib as wb
from analysis_lib.core import files, runs
from analysis_lib.core.errors import InputError
from analysis_lib.core.manifest import Format
from analysis_lib.core.plots import new_figure
from analysis_lib.core.tables import write_csv
from analysis_lib.runner.sweeps import run_sweep
from analysis_lib.runner.verifying import verify_run

FORMAT = Format(name="example", version=1)


def figure_of(value):
    figure, axes = new_figure(pl.DataFrame({"value": [value]}), "Title")
    axes.plot([0, value])
    return figure


def kept(folder):
    return {path.name: path.read_text() for path in folder.rglob("*.kept*")}


SAVERS = {
    "a.svg": lambda value, path: wb.save_figure(figure_of(value), path),
    "a.tex": lambda value, path: wb.save_table(pl.DataFrame({"value": [value]}), path),
    "a.csv": lambda value, path: wb.save_table(pl.DataFrame({"value": [value]}), path),
    "b.csv": lambda value, path: write_csv(pl.DataFrame({"value": [value]}), path),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", SAVERS)
def test_a_save_replaces_its_own_file_and_keeps_any_other(tmp_path, name):
    save, path = SAVERS[name], tmp_path / name
    path.write_text("mine")
    with pytest.warns(UserWarning, match=r"\.kept\."):
        save(1, path)
    first = path.read_text()
    save(2, path)
    assert path.read_text() != first and list(kept(tmp_path).values()) == ["mine"]
    path.write_text(edited := path.read_text() + "note")
    with pytest.warns(UserWarning, match=r"\.kept-2\."):
        save(3, path)
    assert set(kept(tmp_path).values()) == {"mine", edited}


@pytest.mark.parametrize("write", [pl.DataFrame.write_csv, wb.save_table])
def test_a_figures_numbers_leave_another_table_where_it_is(tmp_path, write):
    write(pl.DataFrame({"mine": [7]}), tmp_path / "results.csv")
    for value in (1, 2):
        with pytest.warns(UserWarning, match="results.figure.csv"):
            wb.save_figure(figure_of(value), tmp_path / "results.pdf")
    tables = {path.name: path.read_text() for path in tmp_path.glob("*.csv")}
    assert tables == {"results.csv": "mine\n7\n", "results.figure.csv": "value\n2\n"}


def run_once(folder, change, overwrite=False):
    with runs.open_run(folder, FORMAT, overwrite=overwrite) as run:
        change(run)
        run.finish({})


def adopt(run):
    (scratch := run.scratch_file()).write_text("new")
    run.adopt("in/a.txt", scratch)


def claim(run):
    for step in "123":
        run.claim("in/a.txt")
        (run.folder / "in/a.txt").write_text(step)


CHANGES = {
    "write": (lambda run: run.write("in/a.txt", b"new"), False),
    "adopt": (adopt, False),
    "claim": (claim, False),
    "remove": (lambda run: run.remove("in/a.txt"), False),
    "discard": (lambda run: run.discard("*", "it is outdated"), False),
    "overwrite": (lambda run: None, True),
    "overwrite and write": (adopt, True),
    "overwrite and claim": (claim, True),
}


@pytest.mark.parametrize("edit", [None, "mine", "new"])
@pytest.mark.parametrize("change", CHANGES)
def test_every_change_to_a_run_keeps_an_edited_output_and_no_other(tmp_path, capsys, change, edit):
    run_once(tmp_path, lambda run: run.write("in/a.txt", b"old"))
    if edit:
        for name in ("in/a.txt", "report.json"):
            (tmp_path / name).write_text(edit)
    run_once(tmp_path, *CHANGES[change])
    assert kept(tmp_path) == ({"a.kept.txt": edit, "report.kept.json": edit} if edit else {})
    for told in (capsys.readouterr().err, (tmp_path / "run.log").read_text()):
        assert ("a.kept.txt" in told) == bool(edit)


@pytest.mark.parametrize("stop_at", range(1, 7))
@pytest.mark.parametrize("change", CHANGES)
def test_a_stop_between_any_two_writes_leaves_no_copy(tmp_path, monkeypatch, change, stop_at):
    run_once(tmp_path, lambda run: run.write("in/a.txt", b"old"))
    publish, calls = files.publish, []

    def stopping(*paths):
        calls.append(paths)
        if len(calls) == stop_at:
            raise KeyboardInterrupt
        publish(*paths)

    with monkeypatch.context() as patch:
        for module in (files, runs):
            patch.setattr(module, "publish", stopping)
        try:
            run_once(tmp_path, *CHANGES[change])
        except KeyboardInterrupt:
            assert len(calls) == stop_at
    run_once(tmp_path, lambda run: run.write("in/a.txt", b"last"))
    assert kept(tmp_path) == {}


def test_labels_added_to_a_capture_and_notes_added_to_a_table_survive(model_dir, tmp_path):
    records, store, out = write_jsonl(tmp_path / "in.jsonl", samples(6)), tmp_path / "capture", tmp_path / "routing"
    wb.capture(model_dir, records, store)
    rows = [json.loads(line) for line in (store / "records.jsonl").read_text().splitlines()]
    write_jsonl(store / "records.jsonl", [row | {"mood": "ab"[number % 2]} for number, row in enumerate(rows)])
    with pytest.raises(InputError, match=r"--records \S+records.kept.jsonl"):
        wb.label_routing(store)
    wb.capture(model_dir, records, store)
    verify_run(store)

    given = {"records": store / "records.kept.jsonl", "label_field": "mood", "out": out}
    assert wb.analyse_routing(store, **given)["labels"] == ["mood=a", "mood=b"]
    table = (out / "specialists.csv").read_text()
    (out / "specialists.csv").write_text(table + "look at this one")
    wb.analyse_routing(store, **given)
    assert kept(out) == {"specialists.kept.csv": table + "look at this one"}
    assert (out / "specialists.csv").read_text() == table


def add_a_cell(path):
    notebook = nbformat.read(path, as_version=4)
    notebook.cells.append(nbformat.v4.new_markdown_cell("My own thoughts"))
    nbformat.write(notebook, path)


@pytest.mark.slow
def test_cells_added_to_a_report_survive_the_command_and_the_function(tmp_path, capsys):
    command = [WORKBENCH, "run", "tokenize", "--out", tmp_path]
    subprocess.run(command, check=True)
    add_a_cell(tmp_path / "report.ipynb")
    assert "report.kept.ipynb" in subprocess.run(command, check=True, capture_output=True, text=True).stderr
    add_a_cell(tmp_path / "report.ipynb")
    wb.tokenize_text(out=tmp_path, report=True)
    assert "report.kept-2.ipynb" in capsys.readouterr().err
    subprocess.run([*command, "--overwrite"], check=True)
    assert ["My own thoughts" in text for text in kept(tmp_path).values()] == [True, True]
    assert "My own thoughts" not in (tmp_path / "report.ipynb").read_text()


@pytest.mark.slow
def test_a_sweep_says_what_its_runs_kept(tmp_path, capsys):
    run_sweep("tokenize", {"seed": [1]}, out=tmp_path)
    add_a_cell(next(tmp_path.glob("runs/*/report.ipynb")))
    run_sweep("tokenize", {"seed": [1]}, out=tmp_path, overwrite=True)
    assert "report.kept.ipynb" in capsys.readouterr().err and list(kept(tmp_path)) == ["report.kept.ipynb"]

"""Rules about the project as a whole."""

import ast
import inspect
import subprocess
import sys
from importlib import import_module

import nbformat
import pytest
from helpers import ROOT
from pipeline_notebooks import declared_pipelines, in_step

import analysis_lib
from analysis_lib.runner.notebook_parameters import read_pipeline, shipped_pipelines

ROWS = [
    ["core"],
    ["folds", "corpus", "models", "chains"],
    ["training", "routing", "scoring"],
    ["yamlbert", "study", "generation", "labelling"],
    ["steering"],
    ["discovery"],
    ["widgets"],
]
MODULES = sorted(path for path in (ROOT / "analysis_lib").glob("*/**/*.py") if path.stem != "__init__")


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts)


def row_name(module):
    """The `steer` pipeline is built on `generate` and `label`, and has its public name in `routing`."""
    return "steering" if f"{module}.".startswith("analysis_lib.routing.experiment.") else module.split(".")[1]


def package_of(path):
    return row_name(module_name(path))


def packages_imported_by(path):
    names = []
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = module_name(path).split(".")[: -node.level] if node.level else []
            names += [".".join([*base, *filter(None, [node.module]), alias.name]) for alias in node.names]
    return {row_name(name) for name in names if name.startswith("analysis_lib.")} - {"__version__"}


def test_imports_point_only_towards_core():
    allowed = {package: sum(ROWS[:number], []) for number, row in enumerate(ROWS) for package in row}
    allowed["runner"] = ["core"]
    found = {(package_of(path), package) for path in MODULES for package in packages_imported_by(path)}
    assert ("routing", "models") in found
    assert {(own, other) for own, other in found if other not in (own, *allowed[own])} == set()


def test_compute_packages_import_on_a_bare_node():
    absent = ["IPython", "ipykernel", "ipywidgets", "jupyter_client", "nbformat", "nbdev", "fastcore", "papermill"]
    compute = [module_name(path) for path in MODULES if package_of(path) not in ("runner", "widgets")]
    program = f"import sys; sys.modules.update(dict.fromkeys({absent})); import {', '.join(compute)}"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_notebooks_and_the_manual_say_what_the_pipelines_declare():
    assert declared_pipelines().keys() == shipped_pipelines().keys()
    for path, notebook in in_step().items():
        assert notebook == nbformat.read(path, as_version=4), f"{path.name} is out of step: run make export"


@pytest.mark.parametrize("name", shipped_pipelines())
def test_a_pipeline_explains_and_passes_on_its_functions_parameters(name):
    pipeline, function = read_pipeline(shipped_pipelines()[name]), declared_pipelines()[name]
    assert f"arguments_for({function.__name__}, globals())" in pipeline.code
    assert pipeline.summary and all(parameter.meaning for parameter in pipeline.parameters.values())

    declared = {name: parameter.default for name, parameter in pipeline.parameters.items()} | {"report": False}
    assert declared == {name: parameter.default for name, parameter in inspect.signature(function).parameters.items()}
    assert getattr(analysis_lib, function.__name__) is function


def test_the_runner_names_no_pipeline():
    names = {
        *shipped_pipelines(),
        *(read_pipeline(path).declared["format"]["name"] for path in shipped_pipelines().values()),
    }
    for path in (path for path in MODULES if package_of(path) == "runner" and path.stem != "lab"):  # it names explorers
        nodes = ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        assert not names & {node.value for node in nodes if isinstance(node, ast.Constant)}, path


def test_the_front_door_imports_nothing_until_it_is_used():
    program = """
import sys, analysis_lib as wb
assert {"capture", "analyse_routing", "RoutingStore", "steer"} <= set(dir(wb))
assert not {"numpy", "polars", "pydantic", "torch"} & sys.modules.keys()
assert wb.RoutingStore(wb.sample_path("capture")).top_k == 8 and wb.capture.__module__ == "analysis_lib.routing.capture"
assert "torch" not in sys.modules
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
    for name in analysis_lib.__all__:
        assert name in import_module(getattr(analysis_lib, name).__module__).__all__


def test_the_public_names_are_those_in_the_manual():
    public = {f"{module_name(p)}.{name}" for p in MODULES for name in import_module(module_name(p)).__all__}
    manual = nbformat.read(ROOT / "nbs/guide/library.ipynb", as_version=4)
    rows = [line.split("|") for cell in manual.cells for line in cell.source.split("\n") if line.startswith("| [`")]
    assert public == {f"analysis_lib.{row[1].split('`')[1]}.{name}" for row in rows for name in row[2].split("`")[1::2]}


def test_a_public_name_says_more_than_a_line():
    modules = [import_module(module_name(path)) for path in MODULES]
    public = [getattr(module, name) for module in modules for name in module.__all__]
    assert [each.__name__ for each in public if "\n\n" not in (each.__doc__ or "")] == []

"""Rules about the project as a whole."""

import ast
import inspect
import subprocess
import sys
from importlib import import_module

import nbformat
import pytest
from helpers import FUNCTIONS, ROOT

from analysis_lib.runner.notebook_parameters import read_pipeline, shipped_pipelines

ROWS = [
    ["core"],
    ["folds", "corpus", "models", "chains"],
    ["training", "routing", "scoring"],
    ["yamlbert", "study"],
    ["widgets"],
]
MODULES = sorted(path for path in (ROOT / "analysis_lib").glob("*/**/*.py") if path.stem != "__init__")


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts)


def package_of(path):
    return path.relative_to(ROOT).parts[1]


def packages_imported_by(path):
    names = []
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = module_name(path).split(".")[: -node.level] if node.level else []
            names += [".".join([*base, *filter(None, [node.module]), alias.name]) for alias in node.names]
    return {name.split(".")[1] for name in names if name.startswith("analysis_lib.")} - {"__version__"}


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


@pytest.mark.parametrize("name", shipped_pipelines())
def test_a_pipeline_declares_explains_and_uses_its_functions_parameters(name):
    pipeline = read_pipeline(shipped_pipelines()[name])
    cells = nbformat.read(pipeline.path, as_version=4).cells
    code = ast.parse("\n".join(cell.source for cell in cells if cell.cell_type == "code"))
    used = {node.id for node in ast.walk(code) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
    assert pipeline.parameters.keys() <= used
    assert pipeline.summary and all(parameter.meaning for parameter in pipeline.parameters.values())

    module, function = FUNCTIONS[name].split(":")
    signature = inspect.signature(getattr(import_module(module), function))
    declared = {name: parameter.default for name, parameter in pipeline.parameters.items()}
    assert declared == {name: parameter.default for name, parameter in signature.parameters.items()}


def test_the_public_names_are_those_in_the_manual():
    public = {f"{module_name(p)}.{name}" for p in MODULES for name in import_module(module_name(p)).__all__}
    manual = nbformat.read(ROOT / "nbs/guide/library.ipynb", as_version=4)
    rows = [line.split("|") for cell in manual.cells for line in cell.source.split("\n") if line.startswith("| [`")]
    assert public == {f"analysis_lib.{row[1].split('`')[1]}.{name}" for row in rows for name in row[2].split("`")[1::2]}

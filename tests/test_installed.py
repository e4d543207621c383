"""The package as a user gets it: in a new environment, far from the checkout."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from browser import READY, lab_page
from helpers import ROOT, WORKBENCH, snapshot

from analysis_lib.runner.notebook_parameters import shipped_pipelines
from analysis_lib.runner.verifying import verify_run

pytestmark = pytest.mark.slow


def run(*command, cwd=None):
    result = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    return result.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """What git would commit of the working tree, as a repository of its own."""
    folder = tmp_path_factory.mktemp("repository")
    for name in run("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Everything"]):
        run("git", "-c", "user.name=Test", "-c", "user.email=test@example.invalid", *step, cwd=folder)
    return folder


def installed(requirement, folder):
    """A new environment's package. It borrows the dependencies, but not the import hook of the editable install."""
    run(sys.executable, "-m", "venv", folder)
    run(folder / "bin/python", "-m", "pip", "install", "--no-deps", requirement)
    (packages,), (borrowed,) = (home.glob("lib/*/site-packages") for home in (folder, WORKBENCH.parents[1]))
    (packages / "borrowed.pth").write_text(str(borrowed))
    (folder / "share").symlink_to(WORKBENCH.parents[1] / "share")  # JupyterLab's files, and nbconvert's templates
    (folder / "etc").symlink_to(WORKBENCH.parents[1] / "etc")
    return packages / "analysis_lib"


@pytest.fixture(scope="module")
def package(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "build", "-o", folder, repository)  # by way of the source distribution
    return installed(next(folder.glob("*.whl")), folder / "mon env é")


@pytest.fixture(scope="module")
def program(package):
    return package.parents[3] / "bin/workbench"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("work") / "mes données d'été").mkdir()
    return folder


@pytest.mark.parametrize("name", shipped_pipelines())
def test_each_pipeline_runs_on_the_samples(program, folder, model_dir, name):
    shorter = {  # the default models of capture, generate and score are run elsewhere
        "attribute": ["--max-tokens", 12, "--budget", 200, "--candidates", 1, "--label", "backtrack"],
        "capture": ["--model", model_dir],
        "discover": ["--model", model_dir, "--max-new-tokens", 8, "--limit", 6, "--top", 2],
        "generate": ["--model", model_dir, "--max-new-tokens", 8],
        "steer": ["--controls", 3, "--max-tokens", 12, "--generations", 0, "--label", "restate", "--by", "npmi"],
        "score": ["--model", model_dir],
        "study": ["--steps", 4, "--checkpoints", 2, "--model.n_layers", 1],
        "suggest": ["--model", ROOT / "tests/fixtures/yamlbert_v1/run"],
        "train_gpt": ["--training.epochs", 1],
        "train_yaml": ["--num-epochs", 2],
    }
    said = run(program, "run", name, *shorter.get(name, []), cwd=folder)
    assert "Findings" in Path(said.splitlines()[-1].removeprefix("Report: ")).read_text()
    verify_run(folder / "reports" / name)
    assert "data/samples" not in (folder / "reports" / name / "manifest.json").read_text()


@pytest.mark.parametrize("name", READY)
def test_each_explorer_opens(program, folder, name):
    with lab_page(folder, name, program=program) as page:
        assert page.locator(".jp-RenderedText[data-mime-type='application/vnd.jupyter.error']").count() == 0


def test_a_git_url_installs_the_same_files_and_sweeps_a_pipeline_by_path(repository, package, folder, tmp_path):
    from_git = installed(f"git+{repository.as_uri()}", tmp_path / "env")
    ours, theirs = (
        {name: data for name, data in snapshot(each).items() if "__pycache__" not in name}
        for each in (package, from_git)
    )
    assert ours == theirs and snapshot(ROOT / "data/samples/sweeps") == snapshot(from_git / "samples/sweeps")

    (folder / "grid.yaml").write_text("top: [1, 32]")
    notebook = from_git / "samples/busiest.ipynb"
    run(tmp_path / "env/bin/workbench", "sweep", notebook, "-f", "grid.yaml", cwd=folder)
    runs = json.loads((folder / "reports/busiest_sweep/report.json").read_bytes())["runs"]
    assert 1 / 32 < runs[0]["figures"]["share"] < runs[1]["figures"]["share"] == pytest.approx(1)

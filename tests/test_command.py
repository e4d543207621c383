"""The `workbench` command, as a process."""

import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import nbformat
import psutil
import pytest
from helpers import ROOT, WORKBENCH, samples, snapshot, wait_for, workbench, write_jsonl

from analysis_lib.core.runs import locked
from analysis_lib.routing.capture import capture
from analysis_lib.routing.store import RoutingStore

SLOW_TO_SAVE = """
import os, pathlib, time
try:
    pathlib.Path("pid.tmp").write_text(str(os.getpid()))
    os.rename("pid.tmp", "pid")
    time.sleep(100)
except KeyboardInterrupt:
    pathlib.Path("saving").touch()
    time.sleep(seconds)
    pathlib.Path("saved").touch()
"""


def notebook(folder, *sources):
    declaration = nbformat.v4.new_code_cell("seconds: float = 2", metadata={"tags": ["parameters"]})
    cells = [declaration, *map(nbformat.v4.new_code_cell, sources)]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), folder / "own.ipynb")
    return "own.ipynb"


@contextmanager
def started(*arguments, cwd=None):
    with subprocess.Popen([WORKBENCH, *map(str, arguments)], cwd=cwd, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def is_dead(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


@pytest.mark.parametrize("arguments", [["list"], ["run", "capture", "--help"], ["run", "capture", "--modle", "x"]])
def test_quick_answers_import_nothing_heavy(arguments):
    result = workbench(*arguments, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "analysis_lib.runner.cli" in imported
    assert not imported & {"torch", "transformers", "papermill", "jupyter_client", "polars"}


def test_list_and_help_come_from_the_notebook():
    assert workbench("list").stdout.count("\ncapture     Record the experts") == 1
    assert "--shard-size  (int, default 50)\n      Records in a shard" in workbench("run", "capture", "-h").stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "capture", "--modle", "x"], "no parameter 'modle'. Did you mean 'model'?"),
        (["run", "capture", "--shard-size", "many"], "shard_size must be a whole number"),
        (["run", "captur"], "Did you mean 'capture'?"),
        (["run", "absent.ipynb"], "absent.ipynb is not a pipeline notebook"),
        (["verfy"], "Did you mean 'verify'?"),
        (["verify", "."], "no manifest.json"),
        (["run", "capture", "--records", "absent.jsonl"], "absent.jsonl does not exist"),
    ],
)
def test_bad_input_is_one_line_and_status_2(tmp_path, arguments, message):
    result = workbench(*arguments, cwd=tmp_path)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert message in result.stderr
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_waits_for_a_slow_save_and_runs_no_more_cells(tmp_path, number):
    name = notebook(tmp_path, SLOW_TO_SAVE, "open('later', 'w')")
    with started("run", name, "--seconds", 6, cwd=tmp_path) as process:
        wait_for((tmp_path / "pid").exists)
        process.send_signal(number)
        # As `timeout` does with SIGINT, and as a scheduler does with SIGTERM.
        os.kill(process.pid if number == signal.SIGINT else int((tmp_path / "pid").read_text()), number)
        assert process.wait(60) == 128 + number
        assert "Traceback" not in process.stderr.read()
    assert (tmp_path / "saved").exists() and not (tmp_path / "later").exists()
    assert is_dead(int((tmp_path / "pid").read_text()))


def test_a_waiting_cell_is_stopped_when_another_thread_gets_the_signal(tmp_path):
    to_other_threads = "import signal; signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])"
    with started("run", notebook(tmp_path, to_other_threads, SLOW_TO_SAVE), "--seconds", 0, cwd=tmp_path) as process:
        wait_for((tmp_path / "pid").exists)
        process.terminate()
        assert process.wait(30) == 128 + signal.SIGTERM
    assert (tmp_path / "saved").exists()


def test_a_later_second_signal_stops_at_once(tmp_path):
    with started("run", notebook(tmp_path, SLOW_TO_SAVE), "--seconds", 100, cwd=tmp_path) as process:
        wait_for((tmp_path / "pid").exists)
        wait_for(lambda: process.send_signal(signal.SIGINT) or process.poll() is not None, seconds=60)
    assert (tmp_path / "saving").exists() and not (tmp_path / "saved").exists()
    assert is_dead(int((tmp_path / "pid").read_text()))


def test_the_kernel_dies_with_the_command(tmp_path):
    with started("run", notebook(tmp_path, SLOW_TO_SAVE), cwd=tmp_path) as process:
        wait_for((tmp_path / "pid").exists)
        process.kill()
        wait_for(lambda: is_dead(int((tmp_path / "pid").read_text())), seconds=20)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("import os; os.kill(os.getpid(), 9)", "The kernel died"),
        ("import sys; sys.exit(0)", "sys.exit(0)"),
        ("1 / 0", "ZeroDivisionError"),
        ("raise OSError(28, 'No space left on device')", "Free some space"),
    ],
)
def test_a_failure_is_status_1_and_writes_no_report(tmp_path, source, message):
    result = workbench("run", notebook(tmp_path, source), cwd=tmp_path)
    assert result.returncode == 1 and message in result.stderr
    assert not (tmp_path / "reports").exists()


def test_another_python3_kernel_is_not_used(tmp_path):
    (tmp_path / "kernels/python3").mkdir(parents=True)
    (tmp_path / "kernels/python3/kernel.json").write_text(
        '{"argv": ["false"], "display_name": "x", "language": "python"}'
    )
    name = notebook(tmp_path, "import sys; print(sys.prefix)")
    result = workbench("run", name, cwd=tmp_path, env=os.environ | {"JUPYTER_PATH": str(tmp_path)})
    assert result.stdout == f"{sys.prefix}\nReport: {tmp_path}/reports/own/report.html\n"


def test_a_run_from_start_to_verify(model_dir, tmp_path):
    hostile = {"idx": "<script>alert(1)</script>", "cot": "<img src=//x> $a$ 鶴"}
    records = write_jsonl(tmp_path / 'my "{chains}".jsonl', [hostile, {"idx": "<b>", "cot": ""}, *samples(2)])
    out = tmp_path / "déjà {vu}"
    arguments = ["run", "capture", "--model", model_dir, "--records", records, "--max-tokens", 30, "--out", out]
    result = workbench(*arguments)
    assert (result.returncode, result.stdout) == (0, f"Report: {out}/report.html\n")
    assert "1 record skipped (1 empty)" in result.stderr and "tokens/s" in result.stderr

    page = (out / "report.html").read_text()
    assert page.index("Findings") < page.index("<img") and page.count('src="data:image/png') == 2
    assert "&lt;script&gt;alert(1)" in page and "2 records truncated" in page and "<td>&lt;b&gt;</td>" in page
    assert not any(text in page for text in ("<script", "src=//x>", "://", "expert_load(", str(tmp_path), "skip_exec"))
    assert "peak resident" in (out / "run.log").read_text()
    assert nbformat.read(out / "report.ipynb", as_version=4).metadata.papermill.parameters["max_tokens"] == 30

    before = snapshot(out)
    with locked(out):
        second = workbench(*arguments)
    assert second.returncode == 2 and "another run is writing" in second.stderr
    assert snapshot(out) == before

    assert workbench("verify", out).returncode == 0
    write_jsonl(records, samples(1))
    changed = workbench("verify", out)
    assert changed.returncode == 2 and 'chains}".jsonl has changed' in changed.stderr


@pytest.mark.slow
def test_a_capture_stopped_three_ways_ends_like_an_unbroken_one(model_dir, tmp_path):
    records = write_jsonl(tmp_path / "in.jsonl", [{"cot": f"{n} is next. " * 20} for n in range(150)])
    out = tmp_path / "run"
    arguments = ["run", "capture", "--model", model_dir, "--records", records, "--shard-size", 1, "--out", out]
    for number, status in [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)]:
        done = len(list(out.glob("shards/*.safetensors")))
        with started(*arguments) as process:
            wait_for((out / f"shards/shard_{done + 2:04d}.safetensors").exists)
            process.send_signal(number)
            assert process.wait(60) == status
        assert json.loads((out / "manifest.json").read_text())["status"] == "running"

    assert workbench(*arguments).returncode == 0
    assert json.loads((out / "report.json").read_text())["shards_reused"] >= 9
    capture(model_dir, records, tmp_path / "unbroken", shard_size=1)
    assert snapshot(out / "shards") == snapshot(tmp_path / "unbroken/shards")


def test_the_pipeline_runs_under_plain_papermill(model_dir, tmp_path):
    command = [WORKBENCH.with_name("papermill"), ROOT / "nbs/pipelines/capture.ipynb", "out.ipynb"]
    path = {"PATH": f"{WORKBENCH.parent}{os.pathsep}{os.environ['PATH']}"}
    subprocess.run([*command, "-p", "model", model_dir], cwd=tmp_path, env=os.environ | path, check=True, timeout=600)
    assert len(RoutingStore(tmp_path / "reports/capture")) == 24

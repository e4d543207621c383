"""Data-parallel training, on real processes over gloo."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from helpers import WORKBENCH, wait_for
from torch.testing import assert_close
from trainings import MOE, TRAIN, assert_same_run, config_of, load, small_store, untimed

from analysis_lib.core.errors import InputError, RunFailed
from analysis_lib.training import gpt
from analysis_lib.yamlbert.training import train_yaml

NO_DROPOUT = {"model": {"dropout": 0.0}}
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return small_store(tmp_path_factory.mktemp("store"))


def assert_alike(one, other):
    """Metrics and the last weights, to rounding."""
    assert_close(untimed(other), untimed(one), rtol=1e-4, atol=1e-5)
    weights = [load(folder / "last.pt")["model"] for folder in (one, other)]
    compared = [name for name in weights[0] if "bias" not in name]  # Adam magnifies rounding where a gradient is zero
    assert_close(*({name: each[name] for name in compared} for each in weights), rtol=0, atol=2e-4)


def run_with(config, processes, at, action, monkeypatch):
    """Run or resume `config`, calling `action` with the followers before update `at`."""
    usual, others = gpt.learning_rate, set(psutil.Process().children())

    def rate(step, settings):
        if step == at:
            action([child for child in psutil.Process().children() if child not in others])
        return usual(step, settings)

    with monkeypatch.context() as patch:
        patch.setattr(gpt, "learning_rate", rate)
        return gpt.run(config, resume=True, processes=processes)


@pytest.mark.parametrize(("architecture", "size"), [({}, 2), pytest.param(MOE, 3, marks=slow)])
def test_several_ranks_match_one_with_a_last_batch_of_one_row(store, tmp_path, architecture, size):
    windows = sum(-(-(len(sentence) - 1) // 12) for sentence in TRAIN)
    batch = next(each for each in range(3, windows) if windows % each == 1)
    for name, processes in {"one": 1, "several": size}.items():
        gpt.run(config_of(store, tmp_path / name, architecture, NO_DROPOUT, batch_size=batch), processes=processes)
    assert_alike(tmp_path / "one", tmp_path / "several")


@slow
def test_yaml_bert_on_two_ranks_matches_one(tmp_path):
    sizes = {"d_model": 16, "num_layers": 1, "num_heads": 2, "dropout": 0.0, "num_epochs": 2, "batch_size": 3}
    for name, processes in {"one": 1, "two": 2}.items():
        train_yaml(out=tmp_path / name, device="cpu", num_workers=1, processes=processes, **sizes)
    assert_alike(tmp_path / "one", tmp_path / "two")


@slow
def test_a_signal_or_a_kill_to_a_follower_leaves_no_trace(store, tmp_path, monkeypatch):
    gpt.run(config_of(store, tmp_path / "whole"), processes=3)
    config = config_of(store, tmp_path / "broken")
    report = run_with(config, 3, 4, lambda followers: followers[-1].terminate(), monkeypatch)
    assert (report["status"], report["step"]) == ("interrupted", 4)
    with pytest.raises(RunFailed, match="A process of the training was lost"):
        run_with(config, 3, 8, lambda followers: followers[0].kill(), monkeypatch)
    assert gpt.run(config, resume=True, processes=3)["status"] == "complete"
    assert_same_run(tmp_path / "whole", tmp_path / "broken")


@slow
def test_another_size_keeps_the_order_of_the_data_and_warns(store, tmp_path, monkeypatch):
    gpt.run(config_of(store, tmp_path / "one", NO_DROPOUT))
    config = config_of(store, tmp_path / "mixed", NO_DROPOUT)
    run_with(config, 1, 4, lambda _: signal.raise_signal(signal.SIGINT), monkeypatch)
    with pytest.warns(match="processes 2, not 1"):
        gpt.run(config, resume=True, processes=2)
    assert_alike(tmp_path / "one", tmp_path / "mixed")
    with pytest.raises(InputError, match="training.seed"):
        gpt.run(config_of(store, tmp_path / "mixed", NO_DROPOUT, seed=1), resume=True, processes=2)


def torchrun(*arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = [
        Path(sys.executable).with_name("torchrun"),
        "--nproc-per-node",
        2,
        "--master-addr",
        "127.0.0.1",
        "--master-port",
        port,
    ]
    command = [*launcher, "--no-python", *arguments]
    return subprocess.Popen(
        list(map(str, command)), env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, stderr=subprocess.PIPE, text=True
    )


@slow
def test_the_command_under_torchrun_is_stopped_and_goes_on(store, tmp_path):
    config = config_of(str(store), str(tmp_path / "run"), epochs=25, eval_every=50, checkpoint_every=50)
    (tmp_path / "params.json").write_text(json.dumps(config))
    first = torchrun(WORKBENCH, "run", "train_gpt", "-f", tmp_path / "params.json")
    wait_for(lambda: (path := tmp_path / "run/metrics.jsonl").exists() and path.stat().st_size)
    next(each for each in psutil.Process(first.pid).children() if each.environ()["RANK"] == "1").terminate()
    assert "Stopped and saved at step" in first.communicate(timeout=120)[1]
    assert load(tmp_path / "run/last.pt")["step"] == len(untimed(tmp_path / "run")) < 150

    second = torchrun(WORKBENCH, "run", "train_gpt", "-f", tmp_path / "params.json")
    assert (said := second.communicate(timeout=300)[1]) and second.returncode == 0, said
    gpt.run(config | {"output_dir": tmp_path / "whole"}, processes=2)
    assert_same_run(tmp_path / "whole", tmp_path / "run")
    assert (tmp_path / "run/report.html").exists()


TRAINS_TWICE = """
import atexit, json, os, sys
from pathlib import Path

def note_threads():
    names = [path.read_text().strip() for path in Path("/proc/self/task").glob("*/comm")]
    Path(sys.argv[1], f"threads-{os.environ.get('RANK', 0)}.json").write_text(json.dumps(names))

atexit.register(note_threads)  # first, so that it runs last
from analysis_lib.training import gpt

for config in json.loads(sys.argv[2]):
    assert gpt.run(config, processes=2)["status"] == "complete"
"""


@slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the names of threads in /proc")
@pytest.mark.parametrize("launched", [True, False])
def test_no_thread_of_gloo_is_left_to_abort_a_script_as_it_ends(store, tmp_path, launched):
    configs = [config_of(str(store), str(tmp_path / name), epochs=1) for name in ("first", "second")]
    command = [sys.executable, "-c", TRAINS_TWICE, tmp_path, json.dumps(configs)]
    process = torchrun(*command) if launched else subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
    said = process.communicate(timeout=300)[1]
    assert process.returncode == 0, said
    assert_same_run(tmp_path / "first", tmp_path / "second")
    for rank in range(2 if launched else 1):
        names = json.loads((tmp_path / f"threads-{rank}.json").read_text())
        assert names and not [name for name in names if "gloo" in name]

"""Stopping, resuming, extending and refusing `train_gpt`."""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest
import torch
from helpers import ROOT, WORKBENCH, read_jsonl, snapshot, wait_for, workbench
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from trainings import (
    MOE,
    STEPS_AN_EPOCH,
    TRAIN,
    assert_same_run,
    config_of,
    load,
    plain,
    run_until,
    small_store,
    untimed,
)
from transformers import AutoModelForCausalLM

from analysis_lib.core import files, runs
from analysis_lib.core.errors import InputError
from analysis_lib.corpus.crops import PrefixCropWindowDataset
from analysis_lib.models.cpu import matmul as products
from analysis_lib.runner.verifying import verify_run
from analysis_lib.training import gpt, gpt_run
from analysis_lib.training.exporting import export_model
from analysis_lib.training.history import read_metrics
from analysis_lib.training.updates import Updater


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return small_store(tmp_path_factory.mktemp("store"))


@pytest.fixture(scope="module")
def whole(store, tmp_path_factory):
    gpt.run(config_of(store, folder := tmp_path_factory.mktemp("whole"), keep_every=5))
    return folder


def plotted(log_dir):
    return [(event.step, event.value) for event in EventAccumulator(str(log_dir)).Reload().Scalars("loss")]


def test_the_totals_are_those_of_the_items(store, whole):
    report, last = json.loads((whole / "report.json").read_text()), load(whole / "last.pt")
    dataset = PrefixCropWindowDataset(store, whole / "index", 0.6, 3)
    items = [dataset[epoch, index] for epoch in (0, 1) for index in range(len(dataset))]
    kept, offsets = sum(len(item["labels"]) for item in items), [item["crop_offset"] for item in items]
    expected = {"total_tokens": kept, "total_windows": len(items), "total_dropped_tokens": sum(offsets)}
    expected |= {"total_cropped_windows": sum(map(bool, offsets)), "step": 2 * STEPS_AN_EPOCH, "epoch": 2}
    assert {name: last[name] for name in expected} == expected and last["batch_cursor"] == 0 and sum(offsets)
    assert (report["total_trained_tokens"], report["prefix_crop_dropped_tokens"]) == (kept, sum(offsets))
    assert report["uncropped_prediction_pairs_seen"] == 2 * sum(len(sentence) - 1 for sentence in TRAIN)
    assert (report["status"], repr(report["completed_data_passes"])) == ("complete", "2.0")
    timed = read_jsonl(whole / "metrics.jsonl")[5:]
    assert report["tokens_per_second"] == pytest.approx(
        sum(r["tokens"] for r in timed) / sum(r["seconds"] for r in timed)
    )


@pytest.mark.parametrize("stops", [(2,), (STEPS_AN_EPOCH,), (1, 4, 5, 7, 11), (2 * STEPS_AN_EPOCH,)])
def test_stops_leave_no_trace(store, whole, tmp_path, monkeypatch, stops):
    for turn, step in enumerate(stops):
        config = config_of(store, tmp_path, keep_every=5, num_workers=(turn + 1) % 3, checkpoint_every=turn)
        report = run_until(config, step, monkeypatch, (signal.SIGINT, signal.SIGTERM)[turn % 2])
        assert (report["status"], report["step"], load(tmp_path / "last.pt")["step"]) == ("interrupted", step, step)
        assert json.loads((tmp_path / "report.json").read_text()) == report
    gpt.run(config_of(store, tmp_path, keep_every=5), resume=True)
    assert_same_run(whole, tmp_path)
    assert plotted(tmp_path / "logs") == [(row["step"], pytest.approx(row["loss"])) for row in untimed(whole)]
    assert "matches" in verify_run(tmp_path)


def test_a_moe_on_two_threads_resumes_and_the_caller_is_left_alone(store, tmp_path, monkeypatch):
    def callers():
        settings = (
            torch.get_num_threads(),
            torch.are_deterministic_algorithms_enabled(),
            signal.getsignal(signal.SIGINT),
        )
        return plain(torch.get_rng_state()), random.getstate(), settings, psutil.Process().children()

    before, options = callers(), {"cpu_threads": 2, "num_workers": 1}
    gpt.run(config_of(store, tmp_path / "whole", MOE, **options))
    assert callers() == before
    for step in (3, 7, None):
        torch.rand(3), random.random()
        run_until(config_of(store, tmp_path / "broken", MOE, **options), step, monkeypatch)
    assert_same_run(tmp_path / "whole", tmp_path / "broken")


class Killed(BaseException):
    """Stands for SIGKILL: nothing catches it."""


def test_a_kill_before_any_rename_is_finished_by_the_same_call(store, tmp_path, monkeypatch):
    left, publish = [10**6], files.publish

    def dying(temporary, path):
        left[0] -= "index" not in path.parts
        if left[0] < 0:
            raise Killed
        publish(temporary, path)

    monkeypatch.setattr(files, "publish", dying), monkeypatch.setattr(runs, "publish", dying)
    options = {"max_steps": 5, "keep_every": 4, "eval_every": 2}
    gpt.run(config_of(store, tmp_path / "whole", **options))
    assert (renames := 10**6 - left[0]) > 15
    for number in range(renames):
        config, left[0] = config_of(store, tmp_path / f"{number}", **options), number
        with pytest.raises(Killed):
            gpt.run(config)
        left[0] = 10**6
        gpt.run(config, resume=True)
        assert_same_run(tmp_path / "whole", tmp_path / f"{number}")
        verify_run(tmp_path / f"{number}")


def test_a_stop_during_the_last_validation_reports_no_partial_loss(store, whole, tmp_path, monkeypatch):
    validate = gpt_run.validate_fully
    with monkeypatch.context() as patch:
        patch.setattr(
            gpt_run, "validate_fully", lambda *given: (signal.raise_signal(signal.SIGTERM), validate(*given))[1]
        )
        report = gpt.run(config_of(store, tmp_path, keep_every=5))
    assert (report["status"], report["full_validation"]) == ("interrupted", None)
    gpt.run(config_of(store, tmp_path, keep_every=5), resume=True)
    assert_same_run(whole, tmp_path)


def test_the_last_wins_if_it_is_better_on_the_whole_split(store, tmp_path, monkeypatch):
    evaluate, calls = Updater.evaluate, []

    def flattering(updater, batches):  # the first sample of validation makes step 4 look unbeatable
        calls.append(losses := evaluate(updater, batches))
        if len(calls) == 1:
            losses.sums["cross_entropy"] = 0.0
        return losses

    monkeypatch.setattr(Updater, "evaluate", flattering)
    found = gpt.run(config_of(store, tmp_path, checkpoint_every=0))["full_validation"]
    assert untimed(tmp_path)[3]["validation_loss"] == 0
    assert found["best"] == found["last"] and load(tmp_path / "best.pt")["step"] == 12


CHANGES = [{"model": {name: value}} for name, value in {"dropout": 0.1, "d_ff": 8, "context_length": 8}.items()]
SETTINGS = {"seed": 1, "batch_size": 5, "bucket_multiplier": 2, "gradient_accumulation": 1, "learning_rate": 0.02}
SETTINGS |= {"min_learning_rate": 0, "warmup_steps": 3, "weight_decay": 0, "beta1": 0.5, "beta2": 0.5, "grad_clip": 2}
SETTINGS |= {"precision": "bf16", "schedule": "constant", "epochs": 1, "max_steps": 11}
SETTINGS |= {"prefix_crop_probability": 0.5, "prefix_crop_min_remaining_tokens": 4}
CHANGES += [{"training": {name: value}} for name, value in SETTINGS.items()]


def test_what_alters_the_result_is_refused_by_name_and_changes_nothing(store, tmp_path, monkeypatch):
    run_until(config_of(store, out := tmp_path / "run"), 2, monkeypatch)
    before, other = snapshot(out), small_store(tmp_path / "other", [TRAIN[1], TRAIN[0], *TRAIN[2:]])
    for change in [*CHANGES, {"architecture": "tiny_moe"}, {"token_dir": other}]:
        [(name, value)] = change.items()
        with pytest.raises(
            InputError, match=f"made with [a-z.]*{next(iter(value)) if type(value) is dict else name} = "
        ):
            gpt.run(config_of(store, out, change), resume=True)
    with pytest.raises(InputError, match="already holds a run"):
        gpt.run(config_of(store, out))
    with pytest.raises(InputError, match="cannot be written"):
        gpt.run(config_of(store, out, {"log_dir": __file__}), overwrite=True)
    with pytest.raises(InputError, match="none is given"):
        gpt.train_gpt(out=out)
    assert snapshot(out) == before


def test_logging_paths_and_workers_may_change(store, whole, tmp_path, monkeypatch):
    run_until(config_of(store, tmp_path / "a"), 9, monkeypatch)
    out, moved = (tmp_path / "a").rename(tmp_path / "b"), shutil.copytree(store, tmp_path / "store")
    places = {"index_dir": tmp_path / "index", "log_dir": tmp_path / "logs", "verification": {"mode": "metadata"}}
    report = gpt.run(config_of(moved, out, places, log_every=2, eval_every=1, eval_batches=0), resume=True)
    assert plain(load(out / "last.pt")["model"]) == plain(load(whole / "last.pt")["model"]) and not report["notes"]
    assert [step for step, _ in plotted(tmp_path / "logs")] == [2, 4, 6, 8, 10, 11, 12]
    assert load(out / "last.pt")["best"]["loss"] == pytest.approx(report["full_validation"]["best"]["loss"])


def test_another_thread_count_is_warned_of(store, tmp_path, monkeypatch):
    run_until(config_of(store, tmp_path), 2, monkeypatch)
    with pytest.warns(UserWarning, match="cpu_threads 2, not 1"):
        report = gpt.run(config_of(store, tmp_path, cpu_threads=2), resume=True)
    assert "may not equal an unbroken one" in report["findings"][-1]


@pytest.mark.parametrize("schedule", ["constant", "cosine"])
def test_more_epochs(store, tmp_path, schedule):
    gpt.run(config_of(store, tmp_path / "planned", schedule=schedule))
    for epochs in (1, 2):
        report = gpt.run(config_of(store, tmp_path / "longer", schedule=schedule, epochs=epochs), resume=True)
    planned, longer = (plain(load(tmp_path / name / "last.pt")["model"]) for name in ("planned", "longer"))
    assert (planned == longer) == (schedule == "constant") == ("is not that of" not in report["notes"][0])
    rates = [[row["learning_rate"] for row in untimed(tmp_path / name)] for name in ("planned", "longer")]
    assert rates[0][STEPS_AN_EPOCH:] == rates[1][STEPS_AN_EPOCH:] and "matches" in verify_run(tmp_path / "longer")


def test_a_mistyped_extension_can_be_taken_back(store, tmp_path, monkeypatch):
    gpt.run(config_of(store, tmp_path))
    run_until(config_of(store, tmp_path, epochs=300), 13, monkeypatch)
    with pytest.raises(InputError, match="epochs = 300"):
        gpt.run(config_of(store, tmp_path), resume=True)
    assert gpt.run(config_of(store, tmp_path, epochs=3), resume=True)["step"] == 18
    with pytest.warns(UserWarning, match="another run's events"):
        gpt.run(config_of(store, tmp_path / "other", {"log_dir": tmp_path / "logs"}, max_steps=1))


def test_a_finished_run_does_no_work_and_mends_what_it_can(store, whole, tmp_path, monkeypatch):
    config = config_of(store, out := shutil.copytree(whole, tmp_path / "run"), keep_every=5)
    with monkeypatch.context() as patch:
        patch.setattr(gpt_run, "_train", lambda *given: pytest.fail("a finished run was trained again"))
        assert gpt.run(config, resume=True) == json.loads((whole / "report.json").read_text())
    (out / "model/model.safetensors").write_text("damaged"), (out / "best.pt").unlink()
    gpt.run(config, resume=True)
    assert_same_run(whole, out)
    (out / "last.pt").write_bytes((out / "last.pt").read_bytes()[:-99])
    with pytest.raises(InputError, match="last.pt is damaged"):
        gpt.run(config, resume=True)
    (out / "last.pt").unlink()
    with pytest.raises(InputError, match="last.pt is missing"):
        gpt.run(config, resume=True)
    shutil.copy(out / "checkpoints/step_0000005.pt", out / "last.pt")
    gpt.run(config, resume=True)
    assert_same_run(whole, out)

    (out / "checkpoints/notes.txt").write_text("mine")
    gpt.run(config_of(store, out, {"model": {"context_length": 5}}, max_steps=2), overwrite=True)
    assert [path.name for path in (out / "checkpoints").iterdir()] == ["notes.txt"] and len(plotted(out / "logs")) == 2
    assert "matches" in verify_run(out)


BAD = {
    "Did you mean 'training.epochs'": {"training": {"epoch": 1}},
    "training.epochs must be more than 0": {"training": {"epochs": 0}},
    "training.learning_rate must be a finite": {"training": {"learning_rate": float("nan")}},
    "above learning_rate": {"training": {"min_learning_rate": 1}},
    "precision must be 'fp32', 'bf16' or 'fp16'": {"training": {"precision": "int8"}},
    "is not a device": {"training": {"device": "gpu0"}},
    "model must be a table": {"model": 3},
    "the store has 40 ids": {"model": {"vocab_size": 39}},
    "even multiple": {"architecture": "tiny_moe", "model": {"d_model": 6}},
    "at most model.n_experts": {"architecture": "tiny_moe", "model": {"top_k": 9}},
    "token_dir is missing": {"token_dir": None},
    "does not exist": {"token_dir": "nowhere"},
    "log_dir .* cannot be written": {"log_dir": __file__},
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_config_is_refused(store, tmp_path, message):
    with pytest.raises(InputError, match=message):
        gpt.run(config_of(store, tmp_path, BAD[message]))
    assert not (tmp_path / "metrics.jsonl").exists()


def test_a_users_files_and_a_store_with_no_validation(store, tmp_path):
    (tmp_path / "best.pt").write_text("mine")
    with pytest.raises(InputError, match="best.pt was not written by a run"):
        gpt.run(config_of(store, tmp_path))
    report = gpt.run(config_of(small_store(tmp_path / "bare", validation=[]), tmp_path / "run"))
    assert report["full_validation"] is None and "no validation text" in report["notes"][0]


def logged(folder):
    return (folder / "metrics.jsonl").read_bytes().count(b"\n") if (folder / "metrics.jsonl").exists() else 0


@pytest.mark.slow
def test_the_command_survives_every_signal(store, tmp_path):
    config = config_of(str(store), "run", epochs=40, checkpoint_every=7, eval_every=50)
    lines = [f"{name} = {json.dumps(value)}" for name, value in config.items() if not isinstance(value, dict)]
    lines += [
        f"{table}.{key} = {json.dumps(config[table][key])}" for table in ("model", "training") for key in config[table]
    ]
    (tmp_path / "my.toml").write_text("\n".join(lines))
    command, out = [WORKBENCH, "run", "train_gpt", "--config", tmp_path / "my.toml"], tmp_path / "run"
    for number, status in ((signal.SIGTERM, 143), (signal.SIGKILL, -9)):
        process = subprocess.Popen([*command, "--training.num_workers", "1"], stderr=subprocess.DEVNULL)
        wait_for(lambda least=logged(out) + 10: logged(out) > least)  # noqa: B008
        family = psutil.Process(process.pid).children(recursive=True)
        for member in [process, *(family if number == signal.SIGTERM else ())]:  # a scheduler signals them all
            with suppress(ProcessLookupError):
                os.kill(member.pid, number)
        assert process.wait(60) == status and len(family) == 2
        assert number == signal.SIGKILL or load(out / "last.pt")["step"] == logged(out) < 240
        wait_for(lambda family=family: not any(p.is_running() and p.status() != "zombie" for p in family), 20)
    done = workbench(*command[1:])
    assert done.returncode == 0 and done.stdout == f"Report: {out / 'report.html'}\n", done.stderr
    assert "x-workbench" not in (out / "report.ipynb").read_text()
    gpt.run(config | {"output_dir": tmp_path / "whole"})
    assert_same_run(tmp_path / "whole", out)


def test_a_full_disk_is_named_and_loses_nothing(store, whole, tmp_path):
    config = config_of(str(store), str(tmp_path), keep_every=5)
    program = (
        "import resource as r; r.setrlimit(r.RLIMIT_FSIZE, (70_000, 70_000)); from analysis_lib.training import gpt"
    )
    failed = subprocess.run([sys.executable, "-c", f"{program}; gpt.run({config})"], capture_output=True, text=True)
    assert failed.stderr.splitlines()[-1].startswith("OSError: [Errno 27]") and load(tmp_path / "last.pt")["step"] == 0
    gpt.run(config, resume=True)
    assert_same_run(whole, tmp_path)


@pytest.mark.filterwarnings("ignore:.*may not equal an unbroken one")
@pytest.mark.parametrize("name", ["tiny_gpt_v2", "tiny_moe"])
@pytest.mark.parametrize("onednn", [False, True])
def test_a_version_1_run_opens_exports_and_goes_on(tmp_path, monkeypatch, name, onednn):
    """With dropout on, and with either library: the kind of processor changes the rounding and not the masks."""
    monkeypatch.setattr(products, "_onednn_is_faster", lambda: onednn and torch.backends.mkldnn.is_available())
    folder = shutil.copytree(ROOT / "tests/fixtures/training_v1", tmp_path / "v1")
    expected, out = json.loads((folder / f"{name}.json").read_text()), folder / name
    assert "matches" in verify_run(out) and read_metrics(out)["step"].to_list() == [1, 2, 3]
    export_model(out / "last.pt", tmp_path / "again")
    for model in map(AutoModelForCausalLM.from_pretrained, (out / "model", tmp_path / "again")):
        assert model(torch.tensor([[2, 9, 10]])).logits[0, -1].tolist() == pytest.approx(expected["logits"], abs=1e-5)
    gpt.run(expected["config"] | {"token_dir": folder / "store", "output_dir": out}, resume=True)
    assert [row["loss"] for row in untimed(out)] == pytest.approx(expected["losses"], rel=1e-4)

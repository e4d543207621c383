"""The loop's arithmetic, and what it does when numbers stop being finite."""

import copy
import math

import pytest
import torch
from helpers import read_jsonl
from trainings import MOE, assert_same_run, config_of, load, plain, run_until, small_store

from analysis_lib.core.errors import RunFailed
from analysis_lib.core.system.signals import StopRequest
from analysis_lib.training import gpt
from analysis_lib.training.checkpoint_keeper import Keeper, every_steps
from analysis_lib.training.checkpoints import Checkpoints
from analysis_lib.training.gpt_task import GptTask
from analysis_lib.training.loop import Loop
from analysis_lib.training.settings import LoopSettings
from analysis_lib.training.state import State
from analysis_lib.training.toy import ToyTask
from analysis_lib.training.updates import Updater


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return small_store(tmp_path_factory.mktemp("store"))


def test_the_loop_is_a_plain_one_over_large_batches(tmp_path):
    torch.manual_seed(0)
    task = ToyTask(batch_size=5)  # five batches, so an epoch's updates have 10, 10 and 4 rows
    model = copy.deepcopy(task.model)
    settings = {"learning_rate": 0.05, "min_learning_rate": 0.01, "weight_decay": 0.3, "grad_clip": 0.5, "beta1": 0.8}
    settings = LoopSettings(**settings, gradient_accumulation=2, epochs=3, warmup_steps=2)
    state = State(Updater(task, settings, torch.device("cpu")), {}, {})
    assert Loop(Keeper(state, Checkpoints(tmp_path), every_steps(0)), tmp_path, StopRequest()).train()

    groups = [
        {"params": [model[0].weight, model[3].weight]},
        {"params": [model[0].bias, model[3].bias], "weight_decay": 0},
    ]
    optimizer, losses = torch.optim.AdamW(groups, betas=(0.8, 0.95), weight_decay=0.3), []
    rates = [0.025, 0.05, *(0.03 + 0.02 * math.cos(math.pi * n / 7) for n in range(1, 8))]
    epochs = [torch.cat([batch["rows"] for batch in task.train_batches(epoch, 0)]) for epoch in range(3)]
    for rows, rate in zip([rows for epoch in epochs for rows in epoch.split(10)], rates, strict=True):
        errors = model(rows)[:, 0] - rows.sum(1)
        large = errors[rows.sum(1) > 1].abs()
        losses.append(errors.square().mean() + (0.5 * large.mean() if len(large) else 0))
        optimizer.zero_grad(), losses[-1].backward(), torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()
    torch.testing.assert_close(load(tmp_path / "last.pt")["model"], model.state_dict())
    logged = [row["loss"] for row in read_jsonl(tmp_path / "metrics.jsonl")]
    assert logged == pytest.approx([loss.item() for loss in losses], rel=1e-5)


@pytest.mark.parametrize("architecture", [{}, MOE], ids=["dense", "moe"])
def test_accumulation_equals_one_large_batch(store, tmp_path, architecture):
    found = []
    for size in (2, 8):
        options = {"batch_size": size, "gradient_accumulation": 8 // size, "bucket_multiplier": 1, "epochs": 1}
        gpt.run(config_of(store, tmp_path / f"{size}", architecture, {"model": {"dropout": 0}}, **options))
        rows = read_jsonl(tmp_path / f"{size}/metrics.jsonl")
        found.append([row.get(name, 0) for row in rows for name in ("loss", "balance_loss", "grad_norm", "tokens")])
    assert found[0] == pytest.approx(found[1], rel=1e-4)


def poison(monkeypatch, steps, gradient_only=False):
    """Make the loss, or only its gradient, non-finite during the updates `steps`."""
    now, rate, sums = [0], gpt.learning_rate, GptTask.loss_sums

    def loss_sums(task, batch):
        found = sums(task, batch)
        if now[0] in steps and task.model.training:
            loss = found["cross_entropy"]
            found["cross_entropy"] = loss + ((loss - loss.detach()).sqrt() if gradient_only else math.nan)
        return found

    monkeypatch.setattr(gpt, "learning_rate", lambda step, table: (now.insert(0, step), rate(step, table))[1])
    monkeypatch.setattr(GptTask, "loss_sums", loss_sums)


@pytest.mark.parametrize("gradient_only", [False, True])
def test_a_bad_update_is_skipped_counted_and_resumed_over(store, tmp_path, monkeypatch, gradient_only):
    poison(monkeypatch, {3, 4, 9}, gradient_only)
    report = gpt.run(config_of(store, tmp_path / "whole", keep_every=1, max_skipped_updates=3))
    assert report["skipped_updates"] == 3 and any("3 updates skipped" in line for line in report["findings"])
    rows = read_jsonl(tmp_path / "whole/metrics.jsonl")
    assert [row["step"] for row in rows if row["skipped"]] == [3, 4, 9]
    assert "NaN" not in (tmp_path / "whole/metrics.jsonl").read_text()
    two, four, five = (plain(load(tmp_path / f"whole/checkpoints/step_{n:07}.pt")) for n in (2, 4, 5))
    assert (two["model"], two["optimizer"]) == (four["model"], four["optimizer"]) and four["model"] != five["model"]
    for step in (3, None):
        run_until(config_of(store, tmp_path / "broken", keep_every=1, max_skipped_updates=3), step, monkeypatch)
    assert_same_run(tmp_path / "whole", tmp_path / "broken")


def test_a_run_of_bad_updates_stops_with_the_checkpoint_before_it(store, tmp_path, monkeypatch):
    poison(monkeypatch, range(5, 99))
    with pytest.raises(RunFailed, match="at step 14, 10 updates in a row .* step 4 is kept"):
        gpt.run(config_of(store, tmp_path, epochs=9, checkpoint_every=1))
    assert load(tmp_path / "last.pt")["step"] == 4 and '"diverged"' in (tmp_path / "report.json").read_text()


@pytest.mark.parametrize(("rate", "epochs"), [(math.nan, 9), (1e30, 9), (math.nan, 1)])
def test_weights_that_an_update_wrecked_are_never_saved(store, tmp_path, monkeypatch, rate, epochs):
    monkeypatch.setattr(gpt, "learning_rate", lambda step, table: rate if step == 5 else 0.01)
    with pytest.raises(RunFailed, match="step 4 is kept"):
        gpt.run(config_of(store, tmp_path, epochs=epochs, checkpoint_every=1))
    assert all(weight.abs().max() < 2 for weight in load(tmp_path / "last.pt")["model"].values())
    assert not (tmp_path / "model").exists()


@pytest.mark.parametrize(("precision", "architecture"), [("bf16", {}), ("fp16", {}), ("bf16", MOE), ("fp16", MOE)])
def test_16_bits_learn_as_32_do_and_resume_exactly(store, tmp_path, monkeypatch, precision, architecture):
    wide = gpt.run(config_of(store, tmp_path / "wide", architecture))
    narrow = gpt.run(config_of(store, tmp_path / "whole", architecture, precision=precision))
    losses = [report["full_validation"]["last"]["loss"] for report in (wide, narrow)]
    assert 0 < abs(losses[0] - losses[1]) < 0.1 and losses[1] < math.log(40) - 0.1
    for step in (5, None):
        run_until(config_of(store, tmp_path / "broken", architecture, precision=precision), step, monkeypatch)
    assert_same_run(tmp_path / "whole", tmp_path / "broken")
    assert bool(load(tmp_path / "whole/last.pt")["scaler"]) == (precision == "fp16")


def test_the_scalers_search_is_not_divergence():
    updater = Updater(task := ToyTask(), LoopSettings(precision="fp16"), torch.device("cpu"))
    updater.scaler, state = torch.amp.GradScaler("cpu", 2.0**40), State(updater, {}, {})
    while (update := updater.update([next(task.train_batches(0, 0))], 0.01)).skipped:
        state.position.advance(update, {}, 1, 99)
    assert state.position.skipped_updates > 10 and state.position.skipped_in_a_row == 0

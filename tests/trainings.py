"""A small store and config for the trainer's tests, and ways to compare runs."""

import random
import signal

import torch
from helpers import read_jsonl
from stores import edit_manifest, write_store

from analysis_lib.core.configs import merged
from analysis_lib.training import gpt

VOCABULARY, STEPS_AN_EPOCH = 40, 6
MOE = {"architecture": "tiny_moe", "model": {"n_experts": 4, "top_k": 2}}


def sentences(count, seed):
    """Runs of consecutive ids, so that there is something to learn. Some have several windows."""
    draw = random.Random(seed)
    starts = [(draw.randrange(36), draw.randrange(1, 20)) for _ in range(count)]
    return [[2, *(4 + (start + n) % 36 for n in range(length)), 3] for start, length in starts]


TRAIN, VALIDATION = sentences(31, 0), sentences(12, 1)


def small_store(folder, train=TRAIN, validation=VALIDATION):
    write_store(folder, train, validation, hashed=True)
    edit_manifest(folder, lambda manifest: manifest.update(vocab_size=VOCABULARY))
    return folder


def config_of(store, out, *changes, **training):
    config = {
        "token_dir": store,
        "output_dir": out,
        "model": {"context_length": 12, "d_model": 16, "n_heads": 2, "n_layers": 2, "d_ff": 24, "dropout": 0.2},
        "training": {"device": "cpu", "cpu_threads": 1, "batch_size": 4, "gradient_accumulation": 2, "epochs": 2},
    }
    usual = {"learning_rate": 0.01, "warmup_steps": 2, "eval_every": 4, "eval_batches": 2, "checkpoint_every": 3}
    usual |= {"prefix_crop_probability": 0.6, "prefix_crop_min_remaining_tokens": 3, "bucket_multiplier": 3}
    for change in ({"training": usual | {"log_every": 1}}, *changes, {"training": training}):
        config = merged(config, change)
    return config


def run_until(config, step, monkeypatch, number=signal.SIGINT):
    """Run or resume `config`, with a real signal during update `step`."""
    usual = gpt.learning_rate

    def rate(now, settings):
        if now == step:
            signal.raise_signal(number)
        return usual(now, settings)

    with monkeypatch.context() as patch:
        patch.setattr(gpt, "learning_rate", rate)
        return gpt.run(config, resume=True)


def load(path):
    return torch.load(path, map_location="cpu", weights_only=True)


def plain(value):
    """`value`, with each tensor as its bytes."""
    if isinstance(value, torch.Tensor):
        return value.shape, value.numpy().tobytes()
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, list | tuple) else value


def untimed(folder):
    rows = read_jsonl(folder / "metrics.jsonl")
    return [{name: row[name] for name in row if name not in ("seconds", "time", "timed")} for row in rows]


def assert_same_run(one, other):
    """Every checkpoint, whole; the metrics but for their times; and the export."""
    names = [sorted(path.relative_to(folder) for path in folder.rglob("*.pt")) for folder in (one, other)]
    assert names[0] == names[1] and names[0]
    for name in names[0]:
        first, second = (plain(load(folder / name)) for folder in (one, other))
        assert [key for key in first if first[key] != second[key]] == [], name
    assert untimed(one) == untimed(other)
    assert (one / "model/model.safetensors").read_bytes() == (other / "model/model.safetensors").read_bytes()

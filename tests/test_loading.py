import os
import shutil
import socket

import pytest
import torch
from helpers import samples, workbench, write_jsonl
from huggingface_hub import constants
from quantisers import edit_config, edit_weights

from analysis_lib.core.errors import InputError
from analysis_lib.models.loading import load_model_and_tokenizer
from analysis_lib.models.tiny import tiny_model
from analysis_lib.routing.capture import capture

NORM = "model.norm.weight"


@pytest.fixture
def folder(model_dir, tmp_path):
    return shutil.copytree(model_dir, tmp_path / "model")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: edit_weights(folder, {NORM: None}), f"missing: {NORM}"),
        (lambda folder: edit_weights(folder, {NORM: torch.ones(3)}), f"wrong shape: {NORM}"),
        (lambda folder: edit_weights(folder, {"stray": torch.ones(3)}), "unexpected: stray"),
        (lambda folder: edit_config(folder, num_hidden_layers=3), "unexpected: model.layers.3"),
        (lambda folder: edit_config(folder, model_type="novel"), "config.json"),
        (lambda folder: edit_config(folder, quantization_config={"quant_method": "awq"}), "quantised with awq"),
        (lambda folder: os.truncate(folder / "model.safetensors", 9000), "model.safetensors is cut short"),
        (lambda folder: (folder / "model.safetensors").unlink(), "no weights"),
        (lambda folder: (folder / "config.json").write_text("{"), "config.json"),
        (lambda folder: (folder / "config.json").unlink(), "no config.json"),
        (lambda folder: (folder / "tokenizer.json").write_text("{}"), "tokenizer cannot be read"),
        (shutil.rmtree, "does not exist"),
    ],
)
def test_a_faulty_checkpoint_is_refused(folder, damage, message):
    damage(folder)
    with pytest.raises(InputError, match=message):
        load_model_and_tokenizer(folder)


def test_code_shipped_with_a_model_never_runs(folder):
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    edit_config(folder, model_type="own", auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"})
    with pytest.raises(InputError, match="remote code"):
        load_model_and_tokenizer(folder)
    assert not (folder / "ran").exists()


def test_sharded_weights_and_precisions(tmp_path, model_dir):
    saved = tiny_model("qwen3_moe").bfloat16()
    saved.save_pretrained(tmp_path, max_shard_size="50KB")
    edit_config(tmp_path, dtype=None)
    for dtype, expected in [(None, torch.bfloat16), ("fp32", torch.float32), (torch.float32, torch.float32)]:
        model, tokenizer = load_model_and_tokenizer(tmp_path, dtype=dtype)
        assert (model.dtype, tokenizer) == (expected, None)
        assert all(tensor.bfloat16().equal(saved.state_dict()[key]) for key, tensor in model.state_dict().items())
    assert len(load_model_and_tokenizer(tmp_path, tokenizer=model_dir)[1]) == 512


@pytest.mark.parametrize("features", [{}, {"amx_bf16": True}])
def test_auto_is_float32_on_any_cpu(tmp_path, monkeypatch, features):
    tiny_model("granitemoe").bfloat16().save_pretrained(tmp_path)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
    assert load_model_and_tokenizer(tmp_path, device="cpu", dtype="auto")[0].dtype == torch.float32


def cache_model(cache, model_dir, commit):
    """Lay `model_dir` out as the hub's cache would hold the main branch of some/tiny."""
    repository = cache / "models--some--tiny"
    shutil.copytree(model_dir, repository / "snapshots" / commit)
    (repository / "refs").mkdir(exist_ok=True)
    (repository / "refs/main").write_text(commit)
    return repository / "snapshots" / commit


def test_a_cached_model_works_offline_and_a_run_keeps_its_commit(model_dir, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    first = cache_model(tmp_path / "cache", model_dir, "a" * 40)
    records = write_jsonl(tmp_path / "in.jsonl", samples(1))
    assert capture("some/tiny", records, tmp_path / "run")["revision"] == "a" * 40

    cache_model(tmp_path / "cache", model_dir, "b" * 40)
    for model in ("some/tiny", first):
        assert capture(model, write_jsonl(records, samples(2)), tmp_path / "run")["revision"] == "a" * 40
    with pytest.raises(InputError, match="made with revision = 'a+', not 'b+'"):
        capture("some/tiny", records, tmp_path / "run", revision="b" * 40)


def test_a_hub_that_cannot_be_reached_gets_one_message(tmp_path):
    with socket.socket() as refusing:  # bound and not listening, so nothing else can be on this port
        refusing.bind(("127.0.0.1", 0))
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{refusing.getsockname()[1]}", "HF_HUB_OFFLINE": "0"}
        environment = os.environ | hub | {"HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path / "hub")}
        result = workbench("run", "capture", "--model", "some/tiny", "--out", tmp_path / "run", env=environment)
    assert result.returncode == 2
    assert result.stderr.startswith("workbench: model 'some/tiny' cannot be downloaded")
    assert result.stderr.count("\n") == 1

"""What differs on a GPU, a Mac, an ARM machine or a crowded one, as far as a CPU can show it."""

import errno
import os
import sys
import time
from types import SimpleNamespace

import psutil
import pytest
import torch
from family_check import memory_for
from helpers import samples, snapshot, write_jsonl
from transformers import AttentionInterface, RwkvConfig, RwkvForCausalLM
from transformers.core_model_loading import MergeModulelist

from analysis_lib.core import manifest
from analysis_lib.core.errors import InputError, RunFailed
from analysis_lib.core.system import memory
from analysis_lib.core.tables import read_rows
from analysis_lib.core.tokenization import hub
from analysis_lib.folds import workers
from analysis_lib.generation.pipeline import generate
from analysis_lib.models import corrections, devices, placement
from analysis_lib.models.decoding import loop
from analysis_lib.models.loading import load_config
from analysis_lib.models.placement import Placement
from analysis_lib.models.tiny import tiny_model
from analysis_lib.models.weights.checkpoints import locate_checkpoint
from analysis_lib.models.weights.layer_reading import read_ahead
from analysis_lib.models.weights.meta_model import HollowModel
from analysis_lib.routing.analysis import analyse_routing
from analysis_lib.routing.attributing import attribute
from analysis_lib.routing.capture import capture
from analysis_lib.routing.engine import batching
from analysis_lib.routing.engine.batching import CaptureEngine
from analysis_lib.routing.engine.device_map import open_engine
from analysis_lib.routing.engine.layout_checks import batching_holds
from analysis_lib.routing.experiment import steer_specialists
from analysis_lib.routing.report.capture_findings import capture_findings
from analysis_lib.scoring.score import score_folds

CPU, GB = torch.device("cpu"), 10**9


@pytest.mark.filterwarnings("ignore")
def test_steer_attribute_and_score_give_the_same_streamed_or_spread(model_dir, captured, tmp_path, monkeypatch):
    routing, found = tmp_path / "routing", []
    analyse_routing(captured, out=routing, holdout=0.3)
    monkeypatch.setattr(placement, "share_out", lambda *_: [0, 0, 1, 1])
    ways = {"whole": {}, "Streaming": {"max_memory": "1MB"}, "Layers: 2 on cpu,": {"device_map": "cpu,cpu:0"}}
    for number, (said, how) in enumerate(ways.items()):
        out, short = tmp_path / str(number), {"label": "restate", "max_tokens": 24} | how
        writing = {"model": model_dir, "experts": "1:1", "mode": "force", "limit": 2, "max_new_tokens": 3} | how
        folds = tmp_path / "0/d/folds" if number else None
        found.append([
            attribute(routing, out / "a", target="likelihood", candidates=1, **short)["top"],
            steer_specialists(routing, out / "b", experts="1:1", controls=3, new_tokens=2, **short)["changes"],
            steer_specialists(out=out / "c", **writing) and snapshot(out / "c", "records.jsonl"),
            score_folds(folds, model_dir, out / "d", resamples=100, **how)["measures"],
        ])  # fmt: skip
        assert {said in (out / name / "run.log").read_text() for name in "abcd"} == {bool(how)}
    assert found[0] == found[1] == found[2]


def test_grouped_heads_are_repeated_where_no_fused_kernel_takes_them(model, monkeypatch):
    ids, calls, attend = torch.arange(20, 40)[None], [], torch.nn.functional.scaled_dot_product_attention

    def spy(query, key, value, **options):
        calls.append((query.shape[1], key.shape[1], options.get("enable_gqa", False), options["is_causal"]))
        return attend(query, key, value, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", spy)
    monkeypatch.setattr(AttentionInterface, "_global_mapping", dict(AttentionInterface._global_mapping))
    monkeypatch.setattr(corrections, "_fuses_groups", lambda query: False)
    plain = model(ids).logits
    corrections.fuse_attention(torch.device("cuda"))
    torch.testing.assert_close(model(ids).logits, plain)
    assert (calls[0], calls[-1]) == ((4, 2, True, True), (4, 4, False, True))


@pytest.mark.parametrize("limit", ["what is free", "max_memory"])
def test_eager_attention_keeps_within_the_memory_that_is_left(tmp_path, monkeypatch, limit):
    (model := tiny_model("gpt_oss")).save_pretrained(tmp_path)
    if limit == "max_memory":
        monkeypatch.setattr(placement, "resident_memory", lambda: 0)
        checkpoint, room = locate_checkpoint(tmp_path), Placement(placement.SPARE + 8 * 10**7)
        engine = open_engine(checkpoint, load_config(checkpoint), torch.float32, CPU, room, len, most_tokens=256)
    else:
        monkeypatch.setattr(batching, "free_memory", lambda device: 8 * 10**7)
        engine = CaptureEngine(model, 256)
    rows = []
    engine.model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: rows.append(inputs[0].numel()))
    list(engine.route([torch.arange(2000) % 512]))
    assert max(rows[-3:]) > 100 and max(rows) * 2000 * 4 * 16 < 8 * 10**7  # four heads, and four copies in float32


def test_a_batch_grows_back_when_memory_does(model):
    engine, sequences, sizes = (
        CaptureEngine(model, batch_tokens=256),
        list(torch.arange(32) + torch.arange(200)[:, None]),
        [],
    )
    engine.planner.layout = "packed"
    waves = engine.route(sequences)
    with memory_for(model, 64):
        sizes.append(len(next(waves)))
    sizes += map(len, waves)
    assert (sizes[0], sizes[-2], sum(sizes)) == (2, 8, 200)

    notes = []
    with memory_for(model, 64):  # and where it does not, the tries grow rarer
        assert sum(map(len, CaptureEngine(model, 128, notes.append).route(sequences))) == 200
    assert len(notes) <= 5


def test_a_layout_is_proven_again_if_its_proof_ran_out_of_memory(model):
    engine = CaptureEngine(model, batch_tokens=256)
    waves = engine.route([torch.arange(20, 24)] * 2000)
    with memory_for(model, 4):
        next(waves)
        assert engine.planner.layout == "alone"
    assert max(map(len, waves)) == 64 and engine.planner.layout == "packed"


def test_rwkv4_is_not_streamed(tmp_path):
    config = RwkvConfig(vocab_size=64, hidden_size=16, num_hidden_layers=2)
    RwkvForCausalLM(config).save_pretrained(tmp_path)
    with pytest.raises(InputError, match="RWKV-4 cannot be streamed"):
        placement.placed_model(locate_checkpoint(tmp_path), config, torch.float32, CPU, Placement(1), len)


def test_generate_keeps_its_cache_within_max_memory(model_dir, tmp_path, monkeypatch):
    sizes, write = [], loop._continuously
    monkeypatch.setattr(loop, "_continuously", lambda *given: (sizes.append(given[2]), write(*given)))
    for limit in ("auto", "1MB"):
        generate(model=model_dir, out=tmp_path / limit, limit=2, samples=2, max_new_tokens=2, max_memory=limit)
    assert sizes == [4, 1]


@pytest.mark.parametrize("where", ["reading", "converting"])
def test_running_out_while_loading_streams_the_model(tmp_path, tokenizer, monkeypatch, where):
    def full(*arguments, **named):
        if not any(each.is_meta for each in torch.utils._pytree.tree_leaves(arguments[1]) if torch.is_tensor(each)):
            raise torch.OutOfMemoryError("CUDA out of memory")
        return convert(*arguments, **named)

    for part in (tiny_model("qwen3_moe"), tokenizer):
        part.save_pretrained(folder := tmp_path / "model")
    records, convert = write_jsonl(tmp_path / "in.jsonl", samples(2)), MergeModulelist.convert
    capture(folder, records, tmp_path / "roomy")
    monkeypatch.setattr(*((MergeModulelist, "convert") if where == "converting" else (torch.nn.Module, "to")), full)
    capture(folder, records, tmp_path / "tight")
    assert "Out of memory while loading" in (tmp_path / "tight/run.log").read_text()
    assert snapshot(tmp_path / "tight/shards") == snapshot(tmp_path / "roomy/shards")


def test_a_gpus_room_is_what_no_process_holds(monkeypatch):
    sizes = {
        "memory_reserved": 5 * GB,
        "memory_allocated": 3 * GB,
        "get_memory_info": (8 * GB, 80 * GB),
        "device_count": 2,
    }
    for name, size in sizes.items():
        monkeypatch.setattr(torch.accelerator, name, lambda *_, size=size: size)
    placements = Placement(), Placement(sharers=2), Placement(sharers=4), Placement(7 * GB), Placement(70 * GB)
    assert [each.room(torch.device("cuda")) / GB for each in placements] == [9, 9, 4.5, 4, 10]


def test_a_mac_has_no_proc_and_its_gpu_shares_main_memory(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=32 * GB, available=7 * GB))
    monkeypatch.setattr(memory, "_own_limits", list)
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 20 * GB)
    for held, free in ((1, 7), (18, 2)):
        monkeypatch.setattr(torch.mps, "current_allocated_memory", lambda held=held: held * GB)
        assert (devices.free_memory(CPU), devices.free_memory(torch.device("mps"))) == (7 * GB, free * GB)


@pytest.mark.parametrize("has_kernels", [True, False])
def test_bfloat16_is_chosen_on_mps_where_torch_computes_it(monkeypatch, has_kernels):
    monkeypatch.setattr(torch.backends.mps, "is_macos_or_newer", lambda *_: has_kernels)
    chosen = devices.default_dtype(torch.bfloat16, torch.device("mps"))
    assert chosen == (torch.bfloat16 if has_kernels else torch.float32)


def test_workers_are_not_forked_on_a_mac(monkeypatch):
    monkeypatch.setattr(workers, "sys", SimpleNamespace(platform="darwin"))
    found = list(workers.in_order(lambda number: (number**2, "pytest" in sys.modules), range(6), workers=2))
    assert found == [(number**2, False) for number in range(6)]


def test_a_proof_says_why_it_failed_and_passes_on_a_fault_of_the_machine(model, tmp_path):
    def failing(error):
        def hook(module, inputs):
            raise error

        return model.get_input_embeddings().register_forward_pre_hook(hook)

    notes = []
    with failing(TypeError("no such mask")):
        assert not batching_holds(model, "packed", 256, notes.append)
    assert notes == ["Not using packed batches (TypeError: no such mask)"]
    for error in (RuntimeError("CUDA error: an illegal memory access"), OSError(errno.EIO, "I/O"), InputError("NaN")):
        with failing(error), pytest.raises(type(error)):
            batching_holds(model, "packed", 256)
    tiny_model("lfm2_moe").save_pretrained(tmp_path / "model")
    report = capture(tmp_path / "model", write_jsonl(tmp_path / "in.jsonl", [{"token_ids": [4, 5]}]), tmp_path / "run")
    assert any(line.startswith("Not using packed batches") for line in capture_findings(report))


def test_the_versions_of_optional_kernels_are_recorded(tmp_path, monkeypatch):
    (folder := tmp_path / "mamba_ssm-2.9.dist-info").mkdir()
    (folder / "METADATA").write_text("Metadata-Version: 2.1\nName: mamba-ssm\nVersion: 2.9\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert manifest.library_versions("torch", "transformers")["mamba-ssm"] == "2.9"
    assert "mamba-ssm" not in manifest.library_versions("numpy")


def test_the_next_layer_is_read_ahead(model_dir, tmp_path, heavy, monkeypatch):
    asked, sent, send = [], [], os.sendfile
    monkeypatch.setattr(os, "sendfile", lambda *given: sent.append(send(*given)) or sent[-1])
    read_ahead(tensors := locate_checkpoint(model_dir).tensors)
    assert sum(sent) == sum(each.form.nbytes for each in tensors)
    fill = HollowModel.fill
    monkeypatch.setattr(HollowModel, "read_ahead", lambda self, number: asked.append(number))
    monkeypatch.setattr(HollowModel, "fill", lambda *given: time.sleep(0.05) or fill(*given))  # lets that thread end
    capture(model_dir, write_jsonl(tmp_path / "in.jsonl", samples(1)), tmp_path / "run")
    assert asked[-3:] == [2, 3, 0]


def too_many():
    error = OSError("cannot find the files in the cache")
    error.__cause__ = Exception("rate limited")
    error.__cause__.response = SimpleNamespace(status_code=429)
    return error


@pytest.mark.parametrize(
    ("error", "raised", "message"),
    [
        (OSError(errno.ENOSPC, "No space left on device"), OSError, "No space left on device: .*hub"),
        (RuntimeError("Data processing error: No space left on device (os error 28)"), OSError, "No space left"),
        (too_many(), RunFailed, r"too many requests \(429\). Wait"),
    ],
)
def test_a_full_disk_or_a_rate_limit_is_not_blamed_on_the_name(monkeypatch, tmp_path, error, raised, message):
    def download(*arguments, **named):
        raise error

    monkeypatch.setattr(hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(hub, "snapshot_download", download)
    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    for fetch in (lambda: hub.small_files("some/model"), lambda: list(read_rows("hf://datasets/some/data"))):
        with pytest.raises(raised, match=message):
            fetch()

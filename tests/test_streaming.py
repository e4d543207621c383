"""Capturing with a model that does not fit, or that lies on several devices."""

import json
import shutil

import pytest
import torch
from helpers import GRANITE, snapshot, workbench
from safetensors.torch import load_file, save_file

from analysis_lib.core.errors import InputError
from analysis_lib.models import placement as placing
from analysis_lib.models.tiny import tiny_model
from analysis_lib.models.weights import meta_model as hollow
from analysis_lib.models.weights.checkpoints import locate_checkpoint
from analysis_lib.models.weights.meta_model import HollowModel
from analysis_lib.routing.capture import capture
from analysis_lib.routing.engine import device_map
from analysis_lib.routing.store import RoutingStore


def test_auto_streams_all_shards_through_one_layer_at_a_time(model_dir, captured, tmp_path, heavy):
    capture(model_dir, out=tmp_path, shard_size=10, device="cpu")
    assert snapshot(tmp_path / "shards") == snapshot(captured / "shards") and len(snapshot(tmp_path / "shards")) == 3
    assert {held for _, held in heavy} == {1} and [number for number, _ in heavy].count(3) == 1
    assert "Streaming one layer at a time" in (tmp_path / "run.log").read_text()


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
def test_a_stop_or_no_memory_in_a_wave_loses_nothing(model_dir, captured, tmp_path, heavy, monkeypatch, error):
    fill, errors = HollowModel.fill, [error]

    def failing(self, number, *more):
        fill(self, number, *more)
        if number == 3 and errors:
            raise errors.pop()

    monkeypatch.setattr(HollowModel, "fill", failing)
    if error is KeyboardInterrupt:
        with pytest.raises(KeyboardInterrupt):
            capture(model_dir, out=tmp_path, shard_size=10, device="cpu")
    capture(model_dir, out=tmp_path, shard_size=10, device="cpu")
    assert snapshot(tmp_path / "shards") == snapshot(captured / "shards") and not errors


def test_little_memory_gives_small_batches_and_pieces(model_dir, captured, tmp_path, monkeypatch):
    monkeypatch.setattr(placing, "resident_memory", lambda: 0)
    monkeypatch.setattr(device_map, "_token_bytes", lambda *_: (10**6, 10**4))
    capture(model_dir, out=tmp_path, shard_size=10, device="cpu", max_memory="350MB")
    assert "in batches of 256" in (tmp_path / "run.log").read_text()
    pairs = list(zip(RoutingStore(tmp_path).values(), RoutingStore(captured).values(), strict=True))
    assert max(len(one.topk_ids) for one, _ in pairs) > 300
    assert torch.cat([one.topk_ids == other.topk_ids for one, other in pairs]).float().mean() > 0.999


@pytest.mark.parametrize(("family", "count"), [("qwen3_moe", "num_experts"), ("mixtral", "num_local_experts")])
def test_experts_are_read_in_the_order_of_their_numbers(tmp_path, family, count):
    (model := tiny_model(family, **{count: 24})).save_pretrained(tmp_path)
    assert any(".experts.23." in key for key in load_file(tmp_path / "model.safetensors"))
    (empty := HollowModel(locate_checkpoint(tmp_path), model.config, torch.float32)).start(cpu := torch.device("cpu"))
    empty.fill(1, cpu)
    torch.testing.assert_close(empty.layers[1].state_dict(), model.model.layers[1].state_dict(), rtol=0, atol=0)


def test_a_streamed_model_is_checked_as_strictly(model_dir, tmp_path, heavy):
    folder = shutil.copytree(model_dir, tmp_path / "model")
    tensors = load_file(path := folder / "model.safetensors")
    key = "model.layers.2.self_attn.q_proj.weight"
    for changed, message in [(tensors[key] * torch.nan, "holds NaN"), (tensors[key][1:], "wrong shape")]:
        save_file(tensors | {key: changed.clone()}, path)
        with pytest.raises(InputError, match=message):
            capture(folder, out=tmp_path / "run", overwrite=True)


def test_device_map_takes_each_layers_inputs_to_its_device(model_dir, captured, tmp_path, monkeypatch):
    moves, moved = [], hollow._moved
    monkeypatch.setattr(placing, "share_out", lambda *_: [0, 0, 1, 1])
    monkeypatch.setattr(hollow, "_moved", lambda value, device: moves.append(str(device)) or moved(value, device))
    capture(model_dir, out=tmp_path, shard_size=10, device_map="cpu, cpu:0")
    assert snapshot(tmp_path / "shards") == snapshot(captured / "shards")
    assert "Layers: 2 on cpu, 2 on cpu:0" in (tmp_path / "run.log").read_text()
    assert moves[-3:] == ["cpu:0", "cpu", "cpu:0"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_memory": "2"}, "a size such as 2GB"),
        ({"max_memory": "100MB"}, "more memory on cpu. Raise max_memory"),
        ({"device_map": "cpu,cpu"}, "names a device twice"),
        ({"device_map": "cuda:7,cuda:8"}, "not available"),
        ({"device_map": "cuda:0", "device": "cpu"}, "Leave device out"),
        ({"device_map": "cpu", "max_memory": "100MB"}, "do not fit on cpu"),
    ],
)
def test_a_placement_that_cannot_be_is_refused(model_dir, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        capture(model_dir, out=tmp_path, **options)


@pytest.mark.slow
def test_granite_is_captured_within_two_gigabytes(tmp_path):
    done = workbench("run", "capture", "--model", GRANITE, "--max-memory", "2GB", "--device", "cpu", "--out", tmp_path)
    assert done.returncode == 0 and "Streaming" in done.stderr and "over max_memory" not in done.stderr
    assert json.loads((tmp_path / "report.json").read_text())["tokens"] == 5108

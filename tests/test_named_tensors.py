"""Logits and norms through shards, resuming and old folders; and stores that have no gates."""

import json
import shutil
import subprocess
import sys

import polars as pl
import pytest
import torch
from helpers import ROOT, samples, snapshot, write_jsonl

from analysis_lib.core.errors import InputError
from analysis_lib.core.manifest import read_manifest, write_manifest
from analysis_lib.models.tiny import tiny_model
from analysis_lib.routing.analysis import analyse_routing
from analysis_lib.routing.capture import capture
from analysis_lib.routing.hooks import RoutingCapture
from analysis_lib.routing.results import read_analysis
from analysis_lib.routing.store import RoutingStore
from analysis_lib.runner.verifying import verify_run
from analysis_lib.widgets import RoutingExplorer

BOTH = ["router_logits", "expert_norms"]


@torch.no_grad()
def granite_extras(model, ids):
    """Logits, and the norm of every expert's output, (token, layer, expert), from the weights."""
    inputs, blocks = [], [layer.block_sparse_moe for layer in model.model.layers]
    hooks = [block.register_forward_pre_hook(lambda module, args: inputs.append(args[0][0])) for block in blocks]
    model(ids[None])
    logits, norms = [], []
    for hook, block, hidden in zip(hooks, blocks, inputs, strict=True):
        hook.remove()
        logits.append(hidden @ block.router.weight.T)
        gate, up = torch.einsum("tw,eiw->tei", hidden, block.experts.gate_up_proj).chunk(2, dim=-1)
        norms.append(
            torch.einsum("tei,ewi->tew", torch.nn.functional.silu(gate) * up, block.experts.down_proj).norm(dim=-1)
        )
    return torch.stack(logits, dim=1), torch.stack(norms, dim=1)


def test_a_growing_capture_stores_what_the_weights_give_and_routes_as_without(model, model_dir, tmp_path):
    rows = [{"prompt_token_ids": [7, 8, 9], "token_ids": list(range(20 * n, 25 * n + 9))} for n in range(1, 6)]
    for count in (2, 5):  # the second call adds to a shard that is half full
        records = write_jsonl(tmp_path / "in.jsonl", rows[:count])
        capture(model_dir, records, tmp_path / "run", record=BOTH, shard_size=3)
        capture(model_dir, records, tmp_path / "plain", shard_size=3)
    store, plain = RoutingStore(tmp_path / "run"), RoutingStore(tmp_path / "plain")

    assert store.tensors == ["topk_ids", "topk_gates", *BOTH] and "matches" in verify_run(store.path)
    for idx, record in store.items():
        logits, norms = (each[3:] for each in granite_extras(model, torch.tensor([7, 8, 9, *record.token_ids])))
        torch.testing.assert_close(record.router_logits, logits, atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(record.expert_norms, norms.gather(2, record.topk_ids.long()), atol=1e-4, rtol=1e-4)
        assert record.topk_ids.equal(plain[idx].topk_ids) and record.topk_gates.equal(plain[idx].topk_gates)
        assert plain[idx].router_logits is None and "expert_norms" in dir(record)

    capture(model_dir, records, tmp_path / "run", record=BOTH[::-1], shard_size=3)
    with pytest.raises(InputError, match="made with record = None, not"):
        capture(model_dir, records, tmp_path / "plain", record="router_logits", shard_size=3)


def test_a_family_refuses_what_it_cannot_give_before_reading_weights(tmp_path):
    tiny_model("llama4").config.save_pretrained(tmp_path / "model")
    with pytest.raises(InputError, match="Llama4.* cannot give expert_norms: its gates scale"):
        capture(tmp_path / "model", out=tmp_path / "run", record=BOTH)
    with pytest.raises(InputError, match="Did you mean 'router_logits'"):
        RoutingCapture(tiny_model("llama4"), record=["router_logit"])


def test_extras_are_recorded_once_in_training_and_hold_no_graph():
    model, tokens = tiny_model("granitemoe").train(), torch.arange(24)[None]
    model.activation_checkpointing_enable({"use_reentrant": False})
    with RoutingCapture(model, record=BOTH) as recording:
        model(tokens, labels=tokens, use_cache=False).loss.backward()
    layer = recording.stop()[1]
    assert not any(tensor.requires_grad for tensor in layer.values())
    torch.testing.assert_close(layer["router_logits"], granite_extras(model.eval(), tokens[0])[0][:, 1])


def test_version_2_opens():
    store = RoutingStore(ROOT / "tests/fixtures/routing_capture_v2")
    expected = json.loads((ROOT / "tests/fixtures/routing_expected_v2.json").read_bytes())
    assert {
        idx: {name: getattr(record, name).tolist() for name in store.tensors} for idx, record in store.items()
    } == expected
    verify_run(store.path)


def test_a_version_1_folder_that_is_extended_is_marked_2_and_keeps_its_shards(model_dir, tmp_path):
    out = tmp_path / "run"
    capture(model_dir, write_jsonl(tmp_path / "in.jsonl", samples(2)), out, shard_size=2)
    old = read_manifest(out)
    old.format = old.format.model_copy(update={"version": 1})
    del (
        old.identity["record"],
        old.parameters["record"],
        old.details["tensors"],
        old.details["survey"],
        old.details["model_files"],
    )
    write_manifest(out, old)
    before = snapshot(out / "shards")

    with pytest.raises(InputError, match="made with record = None"):
        capture(model_dir, tmp_path / "in.jsonl", out, shard_size=2, record=BOTH)
    assert read_manifest(out) == old
    report = capture(model_dir, write_jsonl(tmp_path / "in.jsonl", samples(3)), out, shard_size=2)
    assert (report["shards_reused"], read_manifest(out).format.version) == (1, 2)
    assert before.items() < snapshot(out / "shards").items() and read_manifest(out).identity == old.identity


def test_a_finished_capture_is_reported_without_torch_unless_anything_has_changed(model_dir, tmp_path):
    model, records = shutil.copytree(model_dir, tmp_path / "model"), write_jsonl(tmp_path / "in.jsonl", samples(2))
    first = capture(model, records, tmp_path / "run")
    program = "import json, sys; sys.modules['torch'] = None; import analysis_lib as wb"
    program += "; print(json.dumps(wb.capture(*sys.argv[1:])))"
    again = subprocess.check_output([sys.executable, "-c", program, model, records, tmp_path / "run"])
    assert json.loads(again) == first | {"shards_reused": 1}

    (model / "adapter_config.json").write_text("{}")
    with pytest.raises(InputError, match="holds an adapter"):
        capture(model, records, tmp_path / "run")
    (model / "adapter_config.json").unlink()
    with pytest.raises(InputError, match="dtype = 'float32', not 'bfloat16'"):
        capture(model, records, tmp_path / "run", dtype="bfloat16")
    tiny_model("granitemoe", seed=1).save_pretrained(model)
    with pytest.raises(InputError, match="made with model = "):
        capture(model, records, tmp_path / "run")


@pytest.mark.filterwarnings("ignore:The store has no gates")
def test_a_store_without_gates_gives_the_same_effects_and_no_gate_figures(captured, model_dir, tmp_path):
    for path in RoutingStore(captured).export_pt(tmp_path / "ids"):
        torch.save({name: value for name, value in torch.load(path).items() if name != "topk_gates"}, path)
    store = RoutingStore(tmp_path / "ids", num_experts=8)
    assert store.tensors == ["topk_ids"] and store["tank"].topk_gates is None
    assert "topk_gates" not in torch.load(store.export_pt(tmp_path / "again")[0])

    given = {"records": captured / "records.jsonl", "tokenizer": model_dir, "num_experts": 8}
    report = analyse_routing(store.path, out=tmp_path / "without", **given)
    analyse_routing(captured, out=tmp_path / "with")
    found, expected = (read_analysis(tmp_path / name).tables for name in ("without", "with"))
    assert found["specialists"].equals(expected["specialists"]) and found["persistence"].equals(expected["persistence"])
    assert found["load"].select(pl.col("gate_mass", "gate_share", "mean_gate").count()).row(0) == (0, 0, 0)
    assert found["top_contexts"].is_empty() and any("no gates" in sentence for sentence in report["findings"])

    explorer = RoutingExplorer(tmp_path / "without")
    with pytest.raises(InputError, match="measure cannot be 'mean_gate'"):
        explorer.select(measure="mean_gate")
    explorer.select(view="chain", record="tank", layer=2, expert=3)
    assert explorer.frame("chain")["gate"].count() == (store["tank"].topk_ids[:400, 2] == 3).sum()

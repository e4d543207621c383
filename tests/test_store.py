import json
import shutil
from collections import Counter

import numpy as np
import pytest
import torch
from helpers import ROOT, samples, write_jsonl

from analysis_lib.core.errors import InputError
from analysis_lib.routing.capture import capture
from analysis_lib.routing.load import expert_load, layer_evenness
from analysis_lib.routing.store import RoutingStore
from analysis_lib.runner.verifying import verify_run

FIXTURES = ROOT / "tests/fixtures"


@pytest.fixture(scope="module")
def store(model_dir, tmp_path_factory):
    folder = tmp_path_factory.mktemp("store")
    capture(model_dir, write_jsonl(folder / "in.jsonl", samples(5)), folder / "run", shard_size=2)
    return RoutingStore(folder / "run")


def script_shard(**changes):
    ids, gates = torch.tensor([[0, 1], [2, 3], [4, 5]], dtype=torch.int16), torch.full((3, 2), 0.5).half()
    return {
        "sample_ids": ["a", "b"],
        "sample_lengths": [1, 2],
        "topk_ids": {2: ids},
        "topk_gates": {2: gates},
    } | changes


@pytest.mark.parametrize("name", ["routing_capture_v1", "routing_pt"])
def test_every_released_format_opens_whole(name):
    store = RoutingStore(FIXTURES / name)
    expected = json.loads((FIXTURES / "routing_expected.json").read_text(encoding="utf-8"))
    assert (store.sample_ids, store.layers, store.top_k) == (["crane", 7, 3], [1, 2, 3], 2)
    for record, values in zip(store.values(), expected, strict=True):
        assert (record.topk_ids.tolist(), record.topk_gates.tolist()) == (values["topk_ids"], values["topk_gates"])
        if name != "routing_pt":
            assert (record.token_ids.tolist(), record.offsets.tolist()) == (values["token_ids"], values["offsets"])
            assert record.text == values["text"]
    if name != "routing_pt":
        assert "matches" in verify_run(FIXTURES / name)


def test_export_writes_the_layout_of_peoples_scripts(store, tmp_path):
    paths = store.export_pt(tmp_path)
    assert [path.name for path in paths] == ["shard_0000.pt", "shard_0001.pt", "shard_0002.pt"]
    shard = torch.load(paths[1], weights_only=True)
    first, second = store["round-trip"], store["quadratic"]
    assert list(shard) == ["sample_ids", "sample_lengths", "topk_ids", "topk_gates"]
    assert shard["sample_ids"] == ["round-trip", "quadratic"]
    assert shard["sample_lengths"] == [len(first.token_ids), len(second.token_ids)]
    assert (shard["topk_ids"][3].dtype, shard["topk_gates"][3].dtype) == (torch.int16, torch.float16)
    assert shard["topk_ids"][3].tolist() == first.topk_ids[:, 3].tolist() + second.topk_ids[:, 3].tolist()

    for again, record in zip(RoutingStore(tmp_path).values(), store.values(), strict=True):
        assert again.topk_ids.equal(record.topk_ids) and again.topk_gates.equal(record.topk_gates)
        assert again.token_ids is None
    with pytest.raises(InputError, match="already holds"):
        store.export_pt(tmp_path)


def test_opening_reads_no_tensor(store, tmp_path):
    folder = shutil.copytree(store.path, tmp_path / "copy")
    last = folder / "shards/shard_0002.safetensors"
    last.write_bytes(last.read_bytes()[:-50] + bytes(50))
    damaged = RoutingStore(folder)
    assert damaged["tank"].topk_ids.equal(store["tank"].topk_ids)
    with pytest.raises(InputError, match="shard_0002"):
        damaged["tickets"]


def test_a_store_notices_its_folder_being_rewritten(model_dir, tmp_path):
    capture(model_dir, write_jsonl(tmp_path / "in.jsonl", samples(2)), tmp_path / "run")
    store = RoutingStore(tmp_path / "run")
    assert store["tank"].text.startswith("The tank")
    capture(model_dir, tmp_path / "in.jsonl", tmp_path / "run", overwrite=True, max_tokens=5)
    with pytest.raises(InputError, match="changed since"):
        store["tank"]


def test_load_and_evenness_equal_a_plain_count(store):
    counts, tokens = Counter(), 0
    for record in store.values():
        for token in record.topk_ids.tolist():
            tokens += 1
            counts.update((layer, expert) for layer, slots in zip(store.layers, token, strict=True) for expert in slots)
    load = expert_load(store)
    assert load.rows() == [(la, e, counts[la, e], counts[la, e] / tokens) for la in range(4) for e in range(8)]

    shares = np.array([counts[2, expert] for expert in range(8) if counts[2, expert]]) / (2 * tokens)
    expected = (2, -(shares * np.log2(shares)).sum() / 3, 1 / 3, 8 - len(shares))
    assert layer_evenness(load).row(2) == pytest.approx(expected)


def test_shards_go_in_numeric_order_and_a_gap_is_told(tmp_path):
    for number in (10, 2):
        torch.save(script_shard(sample_ids=torch.tensor([number, number + 100])), tmp_path / f"shard_{number}.pt")
    (tmp_path / "manifest.json").write_text('{"my": "own"}')
    with pytest.warns(UserWarning, match="gap"):
        assert RoutingStore(tmp_path).sample_ids == [2, 102, 10, 110]


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (script_shard(), "duplicate sample id 'a'"),
        (script_shard(sample_lengths=[1, 1]), "sample_lengths call for"),
        (script_shard(sample_lengths=[4, -1]), "sample_lengths must"),
        (script_shard(sample_ids=[None, 1]), "sample_ids must"),
        (script_shard(topk_gates={}), "same layers"),
        (script_shard(topk_ids={2: torch.ones(3, 2)}), "whole ids"),
        (script_shard(topk_ids={3: torch.ones(3, 2).long()}, topk_gates={3: torch.ones(3, 2)}), "other layers"),
        (script_shard(sample_ids=[1, 2], topk_ids={2: torch.full((3, 2), -1)}), "ids outside"),
        (script_shard(sample_ids=[1, 2], topk_ids={2: torch.full((3, 2), 70_000)}), "ids outside"),
        (script_shard(sample_ids=[1, 2], topk_gates={2: torch.full((3, 2), torch.nan)}), "not finite"),
        (script_shard(sample_ids=Counter), "objects other than tensors|not a routing shard"),
        (script_shard(sample_ids=np.arange(2)), "objects other than tensors"),
        ([1, 2], "lacks sample_ids"),
    ],
)
def test_a_faulty_script_shard_is_named(tmp_path, second, message):
    torch.save(script_shard(), tmp_path / "shard_0000.pt")
    torch.save(second, tmp_path / "shard_0001.pt")
    with pytest.raises(InputError, match=f"shard_0001.pt.*({message})"):
        list(RoutingStore(tmp_path).values())


def test_the_number_of_experts_can_be_given_and_is_checked(tmp_path):
    torch.save(script_shard(), tmp_path / "shard_0000.pt")
    with pytest.warns(UserWarning, match="taking 6 experts a layer"):
        assert RoutingStore(tmp_path).num_experts == 6
    assert RoutingStore(tmp_path, num_experts=64).num_experts == 64
    with pytest.raises(InputError, match="outside 0 to 3"):
        RoutingStore(tmp_path, num_experts=4)["b"]
    with pytest.raises(InputError, match="not a folder with"):
        RoutingStore(tmp_path / "absent")

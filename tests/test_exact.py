"""What `auto` computes on a CPU, and the work that is shared or skipped without changing it."""

import pytest
import torch
import transformers
from helpers import snapshot, write_jsonl

from analysis_lib.core.system.allocator import compact_heap
from analysis_lib.models.cpu.widening import Widened, held_as
from analysis_lib.models.loading import load_config
from analysis_lib.models.placement import Placement, Placer, placed_model
from analysis_lib.models.tiny import tiny_model
from analysis_lib.models.weights.checkpoints import locate_checkpoint
from analysis_lib.routing import gathering, joining
from analysis_lib.routing.analysis import analyse_routing
from analysis_lib.routing.capture import capture
from analysis_lib.routing.causal.layer_cache import LayerCache, skipping_holds
from analysis_lib.routing.engine import shard_writer
from analysis_lib.routing.engine.batching import CaptureEngine
from analysis_lib.routing.experiment import steer_specialists
from analysis_lib.routing.load import expert_load
from analysis_lib.routing.overlap import shared_slots
from analysis_lib.routing.report.capture_findings import capture_findings
from analysis_lib.routing.store import RoutingStore, StoredTokenIds
from analysis_lib.steering import loss_experiment

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def pair(tmp_path_factory, tokenizer):
    """One model with 40 experts, stored in bfloat16 and in float32."""
    model = tiny_model("granitemoe", num_local_experts=40, num_experts_per_tok=6).bfloat16()
    folders = tmp_path_factory.mktemp("narrow"), tmp_path_factory.mktemp("wide")
    for folder in folders:
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        model.float()
    return folders


def routed(engine, sequences):
    found = {at: each for wave in engine.route(sequences) for at, each in wave.items()}
    return [found[at] for at in range(len(sequences))]


def test_by_default_a_bfloat16_checkpoint_gives_float32s_shards(pair, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"amx_bf16": True, "avx512_bf16": True})
    narrow, wide = (capture(folder, out=tmp_path / folder.name, device="cpu") for folder in pair)
    assert (narrow["dtype"], narrow["float32_agreement"]) == ("float32", None)
    assert snapshot(tmp_path / pair[0].name / "shards") == snapshot(tmp_path / pair[1].name / "shards")


def test_its_matrices_take_half_the_memory_and_are_planned_so(pair):
    sizes = []
    for checkpoint in map(locate_checkpoint, pair):
        placer = Placer(checkpoint, load_config(checkpoint), torch.float32, CPU, Placement(), len)
        model = placer.resident(0, with_head=True)
        sizes.append(sum(held_as(weight).nbytes for weight in model.parameters()))
        assert (model.dtype, placer.hollow.whole_bytes) == (torch.float32, sizes[-1])
    assert 0.5 < sizes[0] / sizes[1] < 0.51


def test_a_weight_that_is_stored_wider_is_not_rounded(tmp_path):
    model = tiny_model("granitemoe").bfloat16()
    router = model.model.layers[1].block_sparse_moe.router.float()
    router.weight.data += 1e-5
    model.save_pretrained(tmp_path)
    checkpoint = locate_checkpoint(tmp_path)
    loaded = placed_model(checkpoint, load_config(checkpoint), torch.float32, CPU, Placement(), len)
    assert loaded.model.layers[1].block_sparse_moe.router.weight.equal(router.weight)
    assert isinstance(loaded.model.layers[0].block_sparse_moe.router.weight, Widened)


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2", "gpt_neox", "opt", "phi3", "mamba", "rwkv", "bloom"])
def test_a_dense_model_is_widened_too(family, tmp_path):
    sizes = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(family, **sizes, num_key_value_heads=4, word_embed_proj_dim=32)
    transformers.AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(tmp_path)
    checkpoint, ids = locate_checkpoint(tmp_path), torch.arange(3, 33).view(2, 15)
    found = placed_model(checkpoint, load_config(checkpoint), torch.float32, CPU, Placement(), len)
    plain = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    torch.testing.assert_close(found(ids).logits, plain(ids).logits, atol=1e-4, rtol=0)


def test_experts_do_not_change_with_the_batch():
    model = tiny_model("granitemoe", num_local_experts=40, num_experts_per_tok=6)
    sequences = list(torch.randint(3, 512, (30, 70), generator=torch.Generator().manual_seed(0)))
    small, large = (routed(CaptureEngine(model, size, record=["router_logits"]), sequences) for size in (70, 4096))
    torch.testing.assert_close(small, large, atol=1e-5, rtol=0)


def test_a_folder_keeps_its_precision_and_says_how_far_that_agrees(pair, tmp_path):
    ids = torch.randint(3, 512, (12, 60), generator=torch.Generator().manual_seed(0)).tolist()
    rows = [{"token_ids": each[20:], "prompt_token_ids": each[:20]} for each in ids]
    capture(pair[0], write_jsonl(tmp_path / "in.jsonl", rows[:2]), tmp_path / "narrow", dtype="bfloat16", device="cpu")
    records = write_jsonl(tmp_path / "in.jsonl", rows)
    report = capture(pair[0], records, tmp_path / "narrow")
    capture(pair[1], records, tmp_path / "wide", device="cpu")
    stored = (torch.cat([r.topk_ids for r in RoutingStore(tmp_path / name).values()]) for name in ("narrow", "wide"))
    shared, found = shared_slots(*(each.numpy() for each in stored)), report["float32_agreement"]
    assert (report["dtype"], found["records"], found["tokens"]) == ("bfloat16", 12, 480)
    assert found["ci_low"] < found["same_sets"] == pytest.approx((shared == 6).mean()) and found["ci_high"] < 1
    assert found["same_experts"] == pytest.approx(shared.mean() / 6)
    assert any(f"in {found['same_sets']:.1%} of layers" in line for line in capture_findings(report))
    assert capture(pair[0], records, tmp_path / "narrow")["float32_agreement"] == found


def test_a_shared_prefix_is_computed_once(model):
    generator, sizes, progress = torch.Generator().manual_seed(0), [], []
    system, *parts = (torch.randint(3, 512, (length,), generator=generator) for length in (30, 40, 40, *[10] * 8))
    sequences = [torch.cat([system, parts[number % 2], chain]) for number, chain in enumerate(parts[2:])]
    sequences += [sequences[3], sequences[0][:75], parts[0]]
    engine = CaptureEngine(model, record=["router_logits"])
    alone = [routed(engine, [sequence])[0] for sequence in sequences]
    routed(engine, sequences[:2])  # which proves the sharing
    with model.get_input_embeddings().register_forward_pre_hook(lambda _, given: sizes.append(given[0].numel())):
        (together,) = engine.route(sequences, progress.append)
    assert sizes == [30 + 2 * 40 + 8 * 10 + 40] and sum(progress) == sum(map(len, sequences))
    torch.testing.assert_close([together[at] for at in range(len(sequences))], alone, atol=1e-5, rtol=0)


def test_a_shared_prompts_routing_is_not_copied_for_each_record(model_dir, tmp_path, monkeypatch):
    stored, sizes = shard_writer.stored_routing, []

    def watched(chain, routed, experts):
        sizes.append(routed["router_logits"].untyped_storage().nbytes())
        return stored(chain, routed, experts)

    monkeypatch.setattr(shard_writer, "stored_routing", watched)
    rows = [{"prompt_token_ids": list(range(9, 409)), "token_ids": [first, 7, 8]} for first in range(20, 40)]
    capture(model_dir, write_jsonl(tmp_path / "in.jsonl", rows), tmp_path / "run", record="router_logits")
    assert sizes == [3 * 4 * 8 * 4] * 20  # tokens, layers, experts, bytes


def test_a_model_that_counts_along_the_row_does_not_share(monkeypatch):
    model, sequences = tiny_model("granitemoe"), [torch.tensor([*range(9, 40), end]) for end in (50, 60)]
    rotary, expected = model.model.rotary_emb.forward, routed(CaptureEngine(model), sequences)

    def counted(hidden, position_ids):  # from the last start of a sequence
        places = torch.arange(position_ids.shape[1])
        return rotary(hidden, (places - (places * (position_ids[0] == 0)).cummax(0).values)[None])

    monkeypatch.setattr(model.model.rotary_emb, "forward", counted)
    engine = CaptureEngine(model)
    torch.testing.assert_close(routed(engine, sequences), expected)
    assert (engine.planner.layout, engine.planner.shares) == ("packed", False)


def test_steering_skips_the_layers_that_it_leaves_alone(captured, tmp_path, monkeypatch):
    analyse_routing(captured, out=tmp_path / "routing", holdout=0.3)
    losses, calls, reports = loss_experiment.trial_losses, [], []

    def counted(model, *given):
        calls.append([0, 0])
        with (
            model.model.layers[1].self_attn.register_forward_hook(lambda *_: calls[-1].__setitem__(0, 1)),
            model.model.layers[2].self_attn.register_forward_hook(lambda *_: calls[-1].__setitem__(1, 1)),
        ):
            return losses(model, *given)

    monkeypatch.setattr(loss_experiment, "trial_losses", counted)
    for name in ("skipped", "whole"):
        options = {"experts": "2:1,3:4", "controls": 3, "generations": 0, "device": "cpu"}
        reports.append(steer_specialists(tmp_path / "routing", tmp_path / name, **options)["changes"])
        monkeypatch.setattr(loss_experiment, "skipping_holds", lambda *_: False)
    assert calls == [[1, 1], *[[0, 1]] * 4, *[[1, 1]] * 5]
    assert reports[0] == reports[1] and any(row["loss_change"] for row in reports[0])


def test_layers_are_not_skipped_if_they_pass_on_more_than_their_output():
    model, aside = tiny_model("granitemoe"), []
    model.model.layers[0].register_forward_hook(lambda layer, given, output: aside.append(output))
    model.model.layers[3].register_forward_hook(lambda layer, given, output: output + aside[-1])
    assert not skipping_holds(model, 2) and skipping_holds(tiny_model("granitemoe"), 2)


def test_kept_layers_stay_within_their_room(model):
    ids, calls = torch.arange(10)[None], []
    cache = LayerCache(model, 10 * model.config.hidden_size * 4)
    with torch.no_grad(), model.model.layers[0].register_forward_hook(lambda *_: calls.append(batch)):
        for batch in "abab":
            with cache.skipping(2, batch):
                model(ids)
    assert calls == list("abb")


def test_a_shards_counts_are_those_of_its_ids(pair, tmp_path):
    report = capture(pair[0], out=tmp_path, shard_size=7, device="cpu")
    store = RoutingStore(tmp_path)
    ids = torch.cat([record.topk_ids for record in store.values()])
    counts = [int((ids[:, layer] == expert).sum()) for layer in range(4) for expert in range(40)]
    load = expert_load(store)
    assert load["tokens"].to_list() == counts and load["rate"].to_list() == [each / len(ids) for each in counts]
    assert len(report["dead_experts"]) == counts.count(0)


def test_an_analysis_is_the_same_with_its_token_ids_left_in_the_shards(captured, tmp_path, monkeypatch):
    analyse_routing(captured, out=tmp_path / "held", group_field="topic")
    monkeypatch.setattr(gathering, "_HELD_TOKENS", 700)
    kinds = [isinstance(record.token_ids, StoredTokenIds) for record in joining.label_routing(captured).records]
    assert not kinds[0] and sum(kinds) > 18
    analyse_routing(captured, out=tmp_path / "stored", group_field="topic")
    assert snapshot(tmp_path / "held/tables") == snapshot(tmp_path / "stored/tables")


def test_a_users_own_heap_settings_come_last_and_so_win(monkeypatch):
    monkeypatch.setenv("GLIBC_TUNABLES", "glibc.malloc.tcache_count=9")
    assert compact_heap()["GLIBC_TUNABLES"].split(":")[::2] == [f"glibc.malloc.tcache_count={n}" for n in (0, 9)]

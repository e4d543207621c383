import nbformat
import pytest
import torch
from family_check import (
    MANUAL,
    assert_same_choices,
    check_attribution,
    check_control,
    check_extras,
    check_family,
    check_forcing,
    check_padding,
    check_steering,
    check_writing,
    manual_table,
    own_choices,
)
from helpers import write_jsonl

from analysis_lib.models.cpu.widening import held_as
from analysis_lib.models.families import slots_of, text_decoder
from analysis_lib.models.loading import load_config, load_weights
from analysis_lib.models.placement import Placement, placed_model
from analysis_lib.models.tiny import moe_families, tiny_model
from analysis_lib.models.weights.checkpoints import locate_checkpoint
from analysis_lib.models.weights.meta_model import HollowModel, spread
from analysis_lib.models.weights.streaming import LayerStream
from analysis_lib.routing.attribution import attribute_experts, moe_layers
from analysis_lib.routing.capture import capture
from analysis_lib.routing.causal.layer_cache import LayerCache, skipping_holds, untouched_layers
from analysis_lib.routing.causal.settings import Setting
from analysis_lib.routing.engine.batching import CaptureEngine
from analysis_lib.routing.engine.recorder import route_alone
from analysis_lib.routing.steering import steer
from analysis_lib.routing.store import RoutingStore

# Every special router, and: selection biases in groups, sinks and windows, a recurrent state, looped layers.
QUICK = {"granitemoe", "llama4", "jetmoe", "doge", "longcat_flash", "zaya"}
QUICK |= {"gemma4", "deepseek_v3", "gpt_oss", "jamba", "inkling2_loop"}
CANNOT_SKIP = {"inkling2_loop", "kolibri1_1"}
FAMILIES = [pytest.param(family, marks=[] if family in QUICK else pytest.mark.slow) for family in moe_families()]


def manual_rows():
    return manual_table(nbformat.read(MANUAL, as_version=4)).source.split("\n")[2:]


def test_the_manual_lists_the_installed_families():
    assert [row.split("`")[1] for row in manual_rows()] == list(moe_families()), "run python tests/family_check.py"


@pytest.mark.parametrize("family", FAMILIES)
def test_capture_gives_the_routers_own_choices(family):
    model = tiny_model(family)
    assert slots_of(model.config) == route_alone(model, [3, 4])["topk_ids"].shape[-1]
    assert check_family(family) in manual_rows(), "run python tests/family_check.py"


@pytest.mark.parametrize("family", FAMILIES)
def test_a_row_of_a_padded_batch_is_captured_as_it_is_alone(family):
    check_padding(family)


@pytest.mark.parametrize("family", FAMILIES)
def test_steering_an_expert_is_editing_its_weights(family):
    check_steering(family)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_forced_expert_is_always_chosen_and_a_banned_one_never(family):
    check_forcing(family)


@pytest.mark.parametrize("family", FAMILIES)
def test_attribution_is_the_slope_of_steering(family):
    check_attribution(family)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_control_gives_the_same_dose(family):
    check_control(family)


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_and_norms_are_the_models_own(family):
    check_extras(family)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_saved_model_goes_through_the_pipeline(family, tmp_path):
    model, sequences = tiny_model(family), [torch.arange(10, 40), torch.arange(200, 225)]
    model.save_pretrained(tmp_path / "model")
    records = write_jsonl(tmp_path / "ids.jsonl", [{"token_ids": sequence.tolist()} for sequence in sequences])
    capture(tmp_path / "model", records, tmp_path / "run")

    store = RoutingStore(tmp_path / "run")
    for record, sequence in zip(store.values(), sequences, strict=True):
        expected = own_choices(family, model, sequence)
        assert store.layers == list(expected)
        assert_same_choices(record.topk_ids, record.topk_gates, expected)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_saved_model_streams_and_spreads_to_the_same_bits(family, tmp_path):
    tiny_model(family).save_pretrained(tmp_path)
    model = (checkpoint := locate_checkpoint(tmp_path)), load_config(checkpoint)
    sequences, cpu = [torch.arange(start, start + 9 + start // 4) for start in range(10, 200, 40)], torch.device("cpu")
    for dtype in (torch.float32, torch.bfloat16):
        streamed, shared = HollowModel(*model, dtype), HollowModel(*model, dtype)
        streamed.start(cpu)
        spread(shared, cpu, [torch.device("cpu:0")] * len(shared.layers))
        record = ["router_logits"] if family == "llama4" else ["router_logits", "expert_norms"]
        engines = [CaptureEngine(each, 100, record=record) for each in (load_weights(*model, dtype, cpu), shared.model)]
        engines.append(CaptureEngine(streamed.model, 100, stream=LayerStream(streamed, cpu, 1000), record=record))
        found = [{at: each for wave in engine.route(sequences) for at, each in wave.items()} for engine in engines]
        assert len({engine.planner.layout for engine in engines}) == 1
        torch.testing.assert_close(found[1:], [found[0]] * 2, atol=0, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_weights_held_in_bfloat16_give_what_they_do_in_float32(family, tmp_path):
    tiny_model(family).bfloat16().save_pretrained(tmp_path)
    given = (checkpoint := locate_checkpoint(tmp_path)), load_config(checkpoint), torch.float32, torch.device("cpu")
    plain, narrow, ids = load_weights(*given), placed_model(*given, Placement(), len), torch.arange(9, 49)
    held = sum(held_as(weight).nbytes for weight in text_decoder(narrow).parameters())
    assert held < 0.8 * sum(weight.nbytes for weight in text_decoder(plain).parameters())
    ((routed,),) = (wave.values() for wave in CaptureEngine(narrow, 128).route([ids]))
    assert_same_choices(routed["topk_ids"], routed["topk_gates"], own_choices(family, plain, ids))
    found, expected = (attribute_experts(each, ids, lambda logits: logits[0, -1, 7]) for each in (narrow, plain))
    assert (found - expected).norm() < 2e-3 * expected.norm()
    check_writing(narrow)


@pytest.mark.parametrize("family", FAMILIES)
def test_layers_are_skipped_only_where_that_changes_nothing(family):
    model, ids = tiny_model(family), torch.arange(9, 69).view(2, 30)
    cells = {(moe_layers(model)[-1], 1): 0.0}
    cache, count = LayerCache(model, 10**9), untouched_layers(model, Setting(cells))
    if not skipping_holds(model, count):
        assert family in CANNOT_SKIP
        return
    with torch.no_grad():
        for batch in (0, 1):
            with cache.skipping(count, batch):
                model(ids + batch, use_cache=False)
        with steer(model, cells):
            expected = model(ids, use_cache=False).logits
            with cache.skipping(count, 0):
                assert model(ids, use_cache=False).logits.equal(expected)


@pytest.mark.parametrize(("family", "choices"), [("longcat_flash", 12), ("zaya", 9)])
def test_choosing_no_expert_is_not_credited_to_a_real_one(family, choices, tmp_path):
    model = tiny_model(family)
    for name, bias in model.named_buffers():
        if name.endswith(("balancing_biases", "e_score_correction_bias")):
            bias[-1] = 5.0  # every token now takes the last choice, which is no expert
    model.save_pretrained(tmp_path / "model")
    records = write_jsonl(tmp_path / "ids.jsonl", [{"token_ids": [4, 5, 6]}])
    capture(tmp_path / "model", records, tmp_path / "run", record="expert_norms")

    store = RoutingStore(tmp_path / "run")
    assert store.num_experts == choices
    assert (store[0].topk_ids == choices - 1).any(dim=-1).all()

    given, block = [], model.model.layers[0].mlp
    with block.register_forward_pre_hook(lambda module, args: given.append(args[0][0].detach())):
        model(torch.tensor([[4, 5, 6]]))
    passed_on = given[0].norm(dim=-1) if family == "longcat_flash" else torch.zeros(3)
    torch.testing.assert_close(store[0].expert_norms[:, 0][store[0].topk_ids[:, 0] == choices - 1], passed_on)

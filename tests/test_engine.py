import pytest
import torch
from family_check import assert_same_choices, memory_for, own_choices
from hypothesis import given
from hypothesis import strategies as st

from analysis_lib.core.bucketing import packed_batches, padded_batches
from analysis_lib.core.errors import InputError
from analysis_lib.models.tiny import tiny_model
from analysis_lib.routing.engine import batching as engine_module
from analysis_lib.routing.engine.batching import CaptureEngine
from analysis_lib.routing.engine.layout_checks import batching_holds


def sequences_of(*lengths):
    generator = torch.Generator().manual_seed(2)
    return [torch.randint(3, 512, (length,), generator=generator) for length in lengths]


def assert_routes_as_alone(family, engine, sequences, room=10**9):
    with memory_for(engine.model, room):
        routed = {index: choice for batch in engine.route(sequences) for index, choice in batch.items()}
    for index, sequence in enumerate(sequences):
        assert_same_choices(*routed[index].values(), own_choices(family, engine.model, sequence))


@pytest.mark.parametrize("family", ["granitemoe", "lfm2_moe"])
@pytest.mark.parametrize("room", [150, 40, 7])
def test_running_out_of_memory_changes_no_choice(family, room):
    engine = CaptureEngine(tiny_model(family), batch_tokens=512)
    assert_routes_as_alone(family, engine, sequences_of(30, 100, 31, 5, 29, 64), room)
    assert room // 4 <= engine.planner.batch_tokens <= room


def test_a_real_failed_allocation_counts_as_out_of_memory(model):
    def greedy(module, inputs):
        if inputs[0].numel() > 50:
            torch.empty(2**60, dtype=torch.uint8)

    with model.get_input_embeddings().register_forward_pre_hook(greedy):
        (batch,) = CaptureEngine(model).route(sequences_of(120))
    assert_same_choices(*batch[0].values(), own_choices("granitemoe", model, *sequences_of(120)))


def test_no_memory_at_all_ends_with_an_error(model):
    with memory_for(model, 0), pytest.raises((MemoryError, InputError), match="memory"):
        list(CaptureEngine(model).route(sequences_of(9, 9)))


def test_other_errors_are_not_retried(model):
    with pytest.raises(IndexError):
        list(CaptureEngine(model, batch_tokens=64).route([torch.tensor([10**6])]))


def test_eager_attention_is_cut_up_before_it_outgrows_memory(monkeypatch):
    monkeypatch.setattr(engine_module, "_affordable_pairs", lambda model, room: (100 * 40, 10**9))
    notes = []
    engine = CaptureEngine(tiny_model("gpt_oss"), batch_tokens=40, note=notes.append)
    assert_routes_as_alone("gpt_oss", engine, sequences_of(100), room=40)
    assert notes == []


def longrope_model():
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 100, "factor": 8.0}
    return tiny_model("mixtral", rope_parameters=rope | {"short_factor": [1.0] * 8, "long_factor": [9.0] * 8})


def test_a_long_neighbour_does_not_change_a_records_rotary_embedding():
    engine = CaptureEngine(longrope_model(), batch_tokens=190)
    assert_routes_as_alone("mixtral", engine, sequences_of(30, 110, 40))
    assert engine.planner.layout == "packed"


def test_pieces_are_refused_where_they_would_change_the_rotary_embedding():
    model = longrope_model()
    with memory_for(model, 64), pytest.raises(InputError, match="max_tokens"):
        list(CaptureEngine(model).route(sequences_of(110)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_smallest_leak_between_records_rules_packing_out(dtype):
    model = tiny_model("granitemoe").to(dtype)
    assert batching_holds(model, "packed", 256)
    norm = model.model.layers[0].input_layernorm
    norm.register_forward_hook(lambda module, inputs, output: output + 1e-12 * output.roll(1, dims=1))
    assert not batching_holds(model, "packed", 256)


def test_a_dependence_on_the_place_in_the_row_rules_packing_out():
    model = tiny_model("llama4", floor_scale=200, attn_scale=2.0)  # further than any probe alone would reach
    assert batching_holds(model, "packed", 192)
    assert not batching_holds(model, "packed", 1024)


def test_a_faint_dependence_on_the_place_is_seen_in_16_bits():
    model = tiny_model("llama4", floor_scale=200, attn_scale=0.01).bfloat16()
    assert batching_holds(model, "packed", 192)
    assert not batching_holds(model, "packed", 1024)


def test_a_model_that_cannot_pack_is_never_given_a_full_row():
    model, rows = tiny_model("deepseek_v32"), []
    model.get_input_embeddings().register_forward_pre_hook(lambda module, inputs: rows.append(inputs[0].numel()))
    assert not batching_holds(model, "packed", 4096)
    assert max(rows) == 256


def test_nothing_runs_after_the_last_router_and_the_model_is_left_as_it_was():
    model, ran = tiny_model("granitemoe"), []
    before = model.config._attn_implementation, model.config._experts_implementation
    for module in (model.lm_head, model.model.layers[3].block_sparse_moe.experts):
        module.register_forward_hook(lambda module, *_: ran.append(module))

    assert len(list(CaptureEngine(model, batch_tokens=64).route(sequences_of(20, 20, 20, 20)))) == 2
    assert ran == []
    assert (model.config._attn_implementation, model.config._experts_implementation) == before


@pytest.mark.parametrize("plan", [packed_batches, padded_batches])
@given(lengths=st.lists(st.integers(1, 40), max_size=30), limit=st.integers(1, 80))
def test_a_plan_covers_everything_fits_and_resumes(plan, lengths, limit):
    batches = plan(lengths, limit)
    assert sorted(index for batch in batches for index in batch) == list(range(len(lengths)))
    for batch in batches:
        sizes = [lengths[index] for index in batch]
        assert len(batch) == 1 or (sum(sizes) if plan is packed_batches else max(sizes) * len(sizes)) <= limit
    left = sorted(index for batch in batches[1:] for index in batch)
    assert [[left[i] for i in batch] for batch in plan([lengths[i] for i in left], limit)] == batches[1:]


@pytest.mark.parametrize("family", ["granitemoe", "gpt_oss", "deepseek_v3"])
def test_the_kernels_do_the_products_of_a_batch_of_many_rounds(family):
    engine, sequences = CaptureEngine(tiny_model(family), batch_tokens=1024), sequences_of(150, 3, 170, 200, 190, 180)
    assert_routes_as_alone(family, engine, sequences)
    with torch.profiler.profile() as profiler:
        list(engine.route(sequences))
    assert engine.planner.layout == "packed"
    assert {event.key for event in profiler.key_averages()}.isdisjoint({"aten::linear", "aten::_grouped_mm"})

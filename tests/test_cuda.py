"""The paths that only a GPU takes. Skipped without one."""

import gc

import pytest
import torch
from family_check import check_attribution, check_extras, check_family, check_forcing, check_steering
from helpers import write_jsonl
from quantisers import LAYOUTS, write_pair
from rwkv_models import peer_logits, random_weights, write_layouts
from trainings import MOE, assert_same_run, config_of, run_until, small_store

from analysis_lib.generation.pipeline import generate
from analysis_lib.models.loading import load_model_and_tokenizer
from analysis_lib.models.tiny import moe_families, tiny_model
from analysis_lib.models.weights.checkpoints import locate_checkpoint
from analysis_lib.routing.analysis import analyse_routing
from analysis_lib.routing.attributing import attribute
from analysis_lib.routing.capture import capture
from analysis_lib.routing.engine.batching import CaptureEngine
from analysis_lib.routing.experiment import steer_specialists
from analysis_lib.routing.overlap import routing_overlap, shared_slots
from analysis_lib.routing.store import RoutingStore
from analysis_lib.scoring.inspection import inspect_model
from analysis_lib.scoring.score import score_folds
from analysis_lib.training import gpt

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")]
torch.backends.cudnn.allow_tf32 = False  # the families with convolutions are compared to within float32 rounding


@pytest.mark.parametrize("family", moe_families())
def test_a_family_is_captured_and_steered(family):
    for check in (check_family, check_steering, check_forcing, check_attribution, check_extras):
        check(family, "cuda")


@pytest.mark.parametrize(("dtype", "least"), [("float32", 0.9995), ("float16", 0.98), ("bfloat16", 0.93)])
def test_a_capture_agrees_with_the_cpus(model_dir, captured, tmp_path, dtype, least):
    report = capture(model_dir, out=tmp_path, dtype=dtype)
    assert (report["device"], report["layout"]) == ("cuda", "packed")
    assert routing_overlap(RoutingStore(captured), RoutingStore(tmp_path))["overlap"].mean() >= least
    assert "gpu" in (tmp_path / "run.log").read_text()
    assert dtype == "float32" or least <= report["float32_agreement"]["same_experts"] < 1


@pytest.mark.parametrize("scheduler", [None, "local:2"])
def test_samples_and_attributions_are_the_cpus(model_dir, captured, tmp_path, scheduler):
    analyse_routing(captured, out=tmp_path / "routing")
    records, effects = [], []
    for device, where in {"cpu": None, "cuda": scheduler}.items():
        options = {"device": device, "scheduler": where}
        generate(model_dir, out=tmp_path / device, limit=6, samples=2, max_new_tokens=12, batch_size=4, **options)
        records.append((tmp_path / device / "records.jsonl").read_text())
        report = attribute(tmp_path / "routing", tmp_path / f"{device}-causes", target="likelihood", **options)
        effects.append([row["effect"] for row in report["top"]] + [row["measured"] for row in report["ablations"]])
    assert records[0] == records[1] and effects[1] == pytest.approx(effects[0], abs=1e-3)
    assert routing_overlap(RoutingStore(tmp_path / "cpu"), RoutingStore(tmp_path / "cuda"))["overlap"].mean() > 0.999


def test_a_gpu_that_is_not_there_is_refused(model_dir, tmp_path):
    records = write_jsonl(tmp_path / "in.jsonl", [{"cot": "One."}])
    with pytest.raises(ValueError, match="is not available"):
        capture(model_dir, records, tmp_path / "run", device=f"cuda:{torch.cuda.device_count()}")


def test_grouped_heads_in_float32_take_no_memory_for_each_pair():
    engine = CaptureEngine(tiny_model("granitemoe", max_position_embeddings=32768).cuda())
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    assert len(list(engine.route([torch.arange(30_000) % 512]))) == 1
    assert torch.cuda.max_memory_allocated() - before < 30_000**2


@pytest.mark.parametrize("layout", LAYOUTS)
def test_weights_are_dequantised_on_a_gpu_as_on_a_cpu(tmp_path, tokenizer, layout):
    for weight in locate_checkpoint(write_pair(tmp_path, layout, tokenizer)[0]).tensors:
        if weight.form.is_floating_point() and weight.form.itemsize > 1:
            assert weight.read(torch.float32, "cuda").cpu().equal(weight.read(torch.float32))


@pytest.mark.parametrize("lengths", [[500] * 64, [30_000]])
def test_running_out_of_gpu_memory_shrinks_the_work_and_keeps_the_result(lengths):
    model = tiny_model("granitemoe", intermediate_size=8192, max_position_embeddings=32768).cuda()
    generator, notes = torch.Generator().manual_seed(0), []
    sequences = [torch.randint(3, 512, (length,), generator=generator) for length in lengths]

    def routed():
        batches = CaptureEngine(model, note=notes.append).route(sequences)
        found = {index: each["topk_ids"] for batch in batches for index, each in batch.items()}
        return torch.cat([found[index] for index in range(len(sequences))]).numpy()

    expected = routed()
    assert notes == []
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(1.5e9 / torch.cuda.get_device_properties(0).total_memory)
    try:
        squeezed = routed()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert notes and all(note.startswith("Out of memory") for note in notes)
    assert shared_slots(squeezed, expected).mean() / 2 > 0.999


def test_steering_measures_what_it_does_on_a_cpu(captured, tmp_path):
    analyse_routing(captured, out=tmp_path / "routing", holdout=0.3)
    changes = {}
    for device in ("cpu", "cuda"):
        report = steer_specialists(tmp_path / "routing", tmp_path / device, top=2, controls=3, device=device)
        assert report["device"] == device and len(report["generations"]) == 2
        changes[device] = [row["loss_change"] for row in report["changes"]]
    assert any(changes["cpu"]) and changes["cuda"] == pytest.approx(changes["cpu"], abs=1e-3)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("architecture", [{}, MOE], ids=["dense", "moe"])
def test_training_resumes_bit_for_bit(tmp_path, monkeypatch, architecture, precision):
    store, options = small_store(tmp_path / "store"), {"device": "cuda", "precision": precision}
    report = run_until(config_of(store, tmp_path / "whole", architecture, **options), None, monkeypatch)
    assert report["full_validation"]["last"]["loss"] < 3.6
    for step in (2, 6, None):
        run_until(config_of(store, tmp_path / "broken", architecture, **options), step, monkeypatch)
    assert_same_run(tmp_path / "whole", tmp_path / "broken")


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_rwkv7_equals_the_rwkv_package(tmp_path, backend):
    paths, ids = write_layouts(tmp_path, random_weights()), torch.arange(90)
    for path in paths.values():
        logits = load_model_and_tokenizer(path, backend=backend)[0](ids[None].cuda()).logits[0]
        torch.testing.assert_close(logits.cpu(), peer_logits(paths["pth"], ids)[0], atol=1e-4, rtol=0)
    report = inspect_model(out=tmp_path / "run", backend=backend)
    assert report["device"] == "cuda" and all(check["passed"] for check in report["checks"])


def test_scores_equal_the_cpus(model_dir, tmp_path):
    cpu, cuda = (score_folds(model=model_dir, out=tmp_path / name, device=name) for name in ("cpu", "cuda"))
    assert cuda["temperature"] == pytest.approx(cpu["temperature"], rel=0.01)


@pytest.mark.parametrize("placing", [{"max_memory": 80}, {"device_map": "auto"}, {"scheduler": "local:2"}])
def test_a_streamed_spread_or_remote_model_routes_as_a_resident_one(model_dir, tmp_path, placing):
    record, is_limited = ["router_logits", "expert_norms"], "max_memory" in placing
    capture(model_dir, out=tmp_path / "resident", record=record)
    if is_limited:  # the limit counts what torch holds already, such as the workspace of cuBLAS
        gc.collect()
        placing = {"max_memory": f"{placing['max_memory'] + torch.cuda.memory_allocated() // 10**6}MB"}
    capture(model_dir, out=tmp_path / "other", record=record, **placing)
    assert ("Streaming" in (tmp_path / "other/run.log").read_text()) == is_limited
    pairs = zip(RoutingStore(tmp_path / "resident").values(), RoutingStore(tmp_path / "other").values(), strict=True)
    assert torch.cat([one.topk_ids == other.topk_ids for one, other in pairs]).float().mean() > 0.999


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus_train_as_one(tmp_path):
    store = small_store(tmp_path / "store")
    configs = [config_of(store, tmp_path / name, {"model": {"dropout": 0}}, device="cuda") for name in "ab"]
    one, two = (gpt.run(config, processes=size)["full_validation"]["last"] for size, config in enumerate(configs, 1))
    assert two["loss"] == pytest.approx(one["loss"], rel=1e-3)

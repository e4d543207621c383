"""Quantised checkpoints, against unquantised ones that were decoded independently."""

import json

import pytest
import torch
from helpers import samples, snapshot, write_jsonl
from quantisers import BLOCKS, FP8, INT4, LAYOUTS, compressed, edit_config, edit_weights, write_pair
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from analysis_lib.core.errors import InputError
from analysis_lib.core.manifest import read_manifest
from analysis_lib.models.loading import load_model_and_tokenizer
from analysis_lib.routing.analysis import analyse_routing
from analysis_lib.routing.capture import capture
from analysis_lib.routing.experiment import steer_specialists
from analysis_lib.routing.report.capture_findings import capture_findings
from analysis_lib.scoring.inspection import inspect_model


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_weights_are_those_of_the_formats_definition(tmp_path, tokenizer, layout, dtype):
    quantised, plain = write_pair(tmp_path, layout, tokenizer)
    model = load_model_and_tokenizer(quantised, dtype=dtype)[0]
    expected = AutoModelForCausalLM.from_pretrained(plain, dtype=dtype)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), atol=0, rtol=0)
    model.save_pretrained(tmp_path / "again")
    assert "quantization_config" not in (tmp_path / "again/config.json").read_text()


@pytest.mark.parametrize("layout", ["gpt-oss", "DeepSeek-R1", "Qwen3-FP8", "Kimi int4"])
def test_capture_and_steer_resident_and_streamed(tmp_path, tokenizer, layout, request):
    quantised, plain = write_pair(tmp_path, layout, tokenizer)
    records, found = write_jsonl(tmp_path / "chains.jsonl", samples(10)), []
    for name, model in {"reference": plain, "resident": quantised, "streamed": quantised}.items():
        if name == "streamed":
            request.getfixturevalue("heavy")
        run = tmp_path / name
        report = capture(model, records, run / "capture", dtype="float32", max_tokens=60)
        analyse_routing(run / "capture", out=run / "routing", holdout=0.3)
        options = {"experts": "1:2,2:5", "dtype": "float32"}
        read = steer_specialists(run / "routing", run / "loss", label="restate", controls=3, new_tokens=3, **options)
        steer_specialists(out=run / "writing", model=model, limit=2, max_new_tokens=4, **options)
        written = (run / "writing/records.jsonl").read_bytes()
        found.append((snapshot(run / "capture/shards"), read["changes"], read["generations"], written))
        for stage in ("capture", "loss", "writing"):
            assert ("Streaming" in (run / stage / "run.log").read_text()) == (name == "streamed")
            said = read_manifest(run / stage).details.get("dequantised", {})
            assert said.get("to") == (None if name == "reference" else "float32")
    assert found[0] == found[1] == found[2] and any(row["loss_change"] for row in found[0][1])
    for findings in (capture_findings(report), read["findings"]):
        assert any(line.startswith("Weights were dequantised to float32") for line in findings)


def test_load_model_lists_the_stored_parts(tmp_path, tokenizer):
    quantised, _ = write_pair(tmp_path, "gpt-oss", tokenizer)
    edit_config(quantised, dtype=None)  # as published
    report = inspect_model(quantised, tmp_path / "run", passages=1, new_tokens=2, dtype="bfloat16")
    assert report["dequantised"] == {"from": {"MXFP4": 8}, "to": "bfloat16"}
    assert sum(row["tensors"] for row in report["tensors"]) == len(load_file(quantised / "model.safetensors"))
    assert load_model_and_tokenizer(quantised)[0].dtype == torch.bfloat16


UP, DOWN = "model.layers.1.mlp.experts.0.up_proj.weight", "model.layers.1.mlp.experts.down_proj"
FAULTS = [
    ("Qwen3-FP8", f"{UP}_scale_inv", lambda old: None, f"missing: {UP}_scale_inv"),
    ("Qwen3-FP8", f"{UP}_scale_inv", lambda old: old[:1], r"is \(1, 2\), not \(2, 2\)"),
    ("Qwen3-FP8", f"{UP}_scale_inv", lambda old: old.int(), "is int32"),
    ("Qwen3-FP8", f"{UP}_scale_inv", lambda old: old * torch.nan, "scale_inv holds NaN"),
    ("Qwen3-FP8", UP, lambda old: (old.view(torch.uint8) | 127).view(old.dtype), "weight holds NaN"),
    ("Qwen3-FP8", UP, lambda old: old.bfloat16(), "belongs to no quantised weight"),
    ("Qwen3-FP8", UP, lambda old: None, "belongs to no quantised weight"),
    ("Qwen3-FP8", UP, lambda old: old[:15], "wrong shape"),
    ("Qwen3-FP8", UP, lambda old: old.view(torch.int8), "FP4 beside fp8"),
    ("gpt-oss", f"{DOWN}_scales", lambda old: None, f"missing: {DOWN}_scales"),
    ("gpt-oss", f"{DOWN}_scales", lambda old: old[..., :1], "wrong shape"),
    ("gpt-oss", f"{DOWN}_scales", lambda old: old | 255, "holds NaN"),
    ("gpt-oss", f"{DOWN}_blocks", lambda old: old[..., :8], "wrong shape"),
    ("gpt-oss", f"{DOWN}_blocks", lambda old: None, "belongs to no quantised weight"),
    ("gpt-oss", DOWN, lambda old: torch.ones(8, 64, 32), "duplicate"),
    ("Kimi int4", f"{UP}_shape", lambda old: None, f"missing: {UP}_shape"),
    ("Kimi int4", f"{UP}_shape", lambda old: old * 2, "wrong shape"),
    ("Kimi int4", f"{UP}_scale", lambda old: old[:, :1], "wrong shape"),
    ("Kimi int4", f"{UP}_zero_point", lambda old: torch.ones(2, 4).int(), "belongs to no quantised weight"),
    ("Kimi int4", f"{UP}_g_idx", lambda old: torch.arange(32), "activation ordering"),
    ("int4 with zero points", f"{UP}_zero_point", lambda old: None, f"missing: {UP}_zero_point"),
]


@pytest.mark.parametrize(("layout", "key", "change", "message"), FAULTS)
def test_a_faulty_scale_or_block_is_refused(tmp_path, tokenizer, layout, key, change, message):
    quantised, _ = write_pair(tmp_path, layout, tokenizer)
    changed = change(load_file(quantised / "model.safetensors").get(key))
    edit_weights(quantised, {key: None if changed is None else changed.contiguous().clone()})
    with pytest.raises(InputError, match=message):
        load_model_and_tokenizer(quantised)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        *(({"quant_method": name}, f"quantised with {name}") for name in ("gptq", "bitsandbytes", "modelopt")),
        ({"bits": 4}, "an unnamed method"),
        (None, "is float8_e4m3fn"),
        (BLOCKS | {"weight_block_size": [128, 128]}, "wrong shape"),
        (BLOCKS | {"weight_block_size": 128}, "two sizes"),
        (compressed("pack-quantized", all=("Linear", INT4 | {"num_bits": 8})), "int8"),
        (compressed("mxfp4-pack-quantized", all=("Linear", INT4 | {"type": "float"})), "float4"),
        (compressed("float-quantized", all=("Linear", FP8)) | {"transform_config": {"a": 1}}, "transforms"),
        (compressed("float-quantized", all=("Linear", {"num_bits": "many"})), "cannot be read"),
    ],
)
def test_any_other_scheme_is_refused_by_name(tmp_path, tokenizer, settings, message):
    quantised, _ = write_pair(tmp_path, "Qwen3-FP8", tokenizer)
    edit_config(quantised, quantization_config=settings)
    with pytest.raises(InputError, match=message):
        load_model_and_tokenizer(quantised)


def test_plain_weights_under_a_stale_config_are_not_called_dequantised(tmp_path, tokenizer):
    quantised, plain = write_pair(tmp_path, "Qwen3-FP8", tokenizer)
    edit_config(plain, quantization_config=json.loads((quantised / "config.json").read_text())["quantization_config"])
    assert capture(plain, write_jsonl(tmp_path / "in.jsonl", samples(1)), tmp_path / "run")["model_notes"] == []

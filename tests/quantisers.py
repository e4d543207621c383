"""Writes tiny checkpoints in published quantised layouts, and decodes them by the formats' definitions, in NumPy."""

import json
import re

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from analysis_lib.models.tiny import tiny_model

E2M1 = np.array([sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])


def e4m3(codes):
    """The value of each byte: a sign, four bits of exponent with a bias of 7, and three of mantissa."""
    bits = codes.view(torch.uint8).numpy().astype(int)
    exponent, mantissa = bits >> 3 & 15, (bits & 7) / 8
    return np.where(bits >> 7, -1, 1) * np.where(exponent, (1 + mantissa) * 2.0 ** (exponent - 7), mantissa * 2.0**-6)


def by_block(weight, height, width, code):
    """The scales of `weight`, and the scale of each of its numbers, if the largest of a block is to be `code`."""
    rows, columns = np.arange(weight.shape[-2]) // height, np.arange(weight.shape[-1]) // width
    scales = np.zeros((*weight.shape[:-2], rows[-1] + 1, columns[-1] + 1), np.float32)
    for row, column in np.ndindex(scales.shape[-2:]):
        block = weight[..., row * height : (row + 1) * height, column * width : (column + 1) * width]
        scales[..., row, column] = np.abs(block).max(axis=(-2, -1)) / code
    return scales, lambda given: given[..., rows, :][..., columns]


def fp8(key, weight, block=(12, 24), suffix="_scale_inv", powers=False):
    scales, spread = by_block(weight, *block, 448)
    scales = 2 ** np.ceil(np.log2(scales)) if powers else scales
    codes = torch.from_numpy(weight / spread(scales)).to(torch.float8_e4m3fn)
    stored = torch.from_numpy(scales).to(torch.float8_e8m0fnu if powers else torch.float32)
    return {key: codes, key + suffix: stored}, e4m3(codes) * spread(scales)


def fp8_whole(key, weight, shape=()):
    stored, decoded = fp8(key, weight, weight.shape, "_scale")
    activations = {key.removesuffix("weight") + "input_scale": torch.ones(shape)}
    return stored | activations | {f"{key}_scale": stored[f"{key}_scale"].reshape(shape)}, decoded


def mxfp4(key, weight):
    blocks = weight.swapaxes(1, 2).reshape(len(weight), weight.shape[2], -1, 32)
    exponents = np.floor(np.log2(np.abs(blocks).max(axis=-1, keepdims=True))) - 2
    codes = np.abs((blocks / 2**exponents)[..., None] - E2M1).argmin(axis=-1)
    stored = {f"{key}_blocks": codes[..., 0::2] | codes[..., 1::2] << 4, f"{key}_scales": exponents[..., 0] + 127}
    decoded = (E2M1[codes] * 2**exponents).reshape(*blocks.shape[:2], -1).swapaxes(1, 2)
    return {name: torch.from_numpy(each.astype(np.uint8)).contiguous() for name, each in stored.items()}, decoded


def nibbles(numbers):
    """Eight of each row's `numbers`, from -8 to 7, in an int32."""
    padded = np.pad(numbers.astype(np.int64) + 8, [(0, 0), (0, -numbers.shape[1] % 8)])
    words = (padded.reshape(len(padded), -1, 8) << np.arange(0, 32, 4)).sum(axis=-1)
    return torch.from_numpy(words.astype(np.uint32).view(np.int32))


def int4(key, weight, symmetric=True):
    scales, spread = by_block(weight, 1, 8, 7 if symmetric else 5)
    scales = torch.from_numpy(scales).bfloat16()
    zero = np.random.default_rng(0).integers(-2, 3, scales.shape) * (not symmetric)
    codes = np.round(weight / spread(scales.float().numpy())).clip(-8, 7) + spread(zero)
    stored = {f"{key}_packed": nibbles(codes), f"{key}_scale": scales, f"{key}_shape": torch.tensor(weight.shape)}
    stored |= {} if symmetric else {f"{key}_zero_point": nibbles(zero.T).T.contiguous()}
    return stored, (codes - spread(zero)) * spread(scales.float().numpy())


def compressed(layout, **groups):
    described = {name: {"targets": [target], "weights": coding} for name, (target, coding) in groups.items()}
    for group in described.values() if layout == "mixed-precision" else ():
        group["format"] = "pack-quantized" if group["weights"]["type"] == "int" else "float-quantized"
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": described, "ignore": ["lm_head"]}


def mixed(key, weight):
    if "experts" in key:
        return int4(key, weight)
    return fp8(key, weight, (1, 99), "_scale") if "mlp" in key else fp8_whole(key, weight, (1,))


INT4, FP8 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 8}, {"type": "float", "num_bits": 8}
BLOCKS = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [12, 24]}
LINEAR, EXPERTS = r"_proj\w*\.weight$", r"experts\.\d+\.\w+\.weight$"
# By name: the family, which of its keys are quantised, how, and what the config then says.
LAYOUTS = {
    "gpt-oss": ("gpt_oss", r"experts\.\w+_proj$", mxfp4, {"quant_method": "mxfp4"}),
    "DeepSeek-R1": ("deepseek_v3", LINEAR, fp8, BLOCKS),
    "Qwen3-FP8": ("qwen3_moe", LINEAR, fp8, BLOCKS),
    "powers of two": ("qwen3_moe", LINEAR, lambda *given: fp8(*given, powers=True), BLOCKS | {"scale_fmt": "ue8m0"}),
    "one scale": ("qwen3_moe", LINEAR, fp8_whole, {"quant_method": "fp8", "activation_scheme": "static"}),
    "Kimi int4": ("deepseek_v3", EXPERTS, int4, compressed("pack-quantized", all=("Linear", INT4))),
    "int4 with zero points": (
        "qwen3_moe",
        LINEAR,
        lambda *given: int4(*given, symmetric=False),
        compressed("pack-quantized", all=("Linear", INT4 | {"symmetric": False})),
    ),
    "compressed FP8 blocks": (
        "qwen3_moe",
        LINEAR,
        lambda *given: fp8(*given, suffix="_scale"),
        compressed("float-quantized", all=("Linear", FP8 | {"strategy": "block", "block_structure": [12, 24]})),
    ),
    "three groups": (
        "deepseek_v3",
        LINEAR,
        mixed,
        compressed(
            "mixed-precision",
            attention=("Linear", FP8 | {"strategy": "tensor"}),
            dense=(r"re:.*mlp\.\w+_proj", FP8 | {"strategy": "channel"}),
            experts=("re:.*experts.*", INT4),
        ),
    ),
}


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(folder, changes):
    tensors = {key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()} | changes
    save_file({key: tensor for key, tensor in tensors.items() if tensor is not None}, folder / "model.safetensors")


def quantise(folder, pattern, quantiser, settings):
    """Quantise the checkpoint in `folder`. Returns the weights that it now stands for, in float32."""
    plain = {key: each.float() for key, each in load_file(folder / "model.safetensors").items()}
    changes = {}
    for key in [key for key in plain if re.search(pattern, key)]:
        stored, decoded = quantiser(key, plain[key].numpy())
        changes |= {key: None} | {name: each.contiguous() for name, each in stored.items()}
        plain[key] = torch.from_numpy(decoded).float().contiguous()
    assert changes
    edit_weights(folder, changes)
    edit_config(folder, quantization_config=settings)
    return plain


def write_pair(parent, layout, tokenizer):
    """The folders of a checkpoint in `layout`, and of an unquantised one with the weights that it stands for."""
    family, *how = LAYOUTS[layout]
    model = tiny_model(family, **({"intermediate_size": 64} if family == "gpt_oss" else {})).bfloat16()
    for folder in (quantised := parent / "quantised", plain := parent / "plain"):
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    if layout == "DeepSeek-R1":  # its prediction layer is numbered on from the last, and is quantised too
        tensors = load_file(quantised / "model.safetensors")
        extra = {key.replace("layers.3.", "layers.4."): tensors[key].clone() for key in tensors if "layers.3." in key}
        edit_weights(quantised, extra | {"model.layers.4.enorm.weight": torch.ones(32)})
        edit_config(quantised, num_nextn_predict_layers=1)
    weights = quantise(quantised, *how)
    save_file({key: each for key, each in weights.items() if "layers.4." not in key}, plain / "model.safetensors")
    return quantised, plain

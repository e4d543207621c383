"""Random RWKV-7 weights, the three layouts and the `rwkv` package, with none of the library's code."""

import json
import os
from functools import cache
from importlib.resources import files
from pathlib import Path

import torch
from safetensors.torch import save_file

BACKENDS = ["reference", "chunked", "numba"]
WORLD = Path(str(files("rwkv") / "rwkv_vocab_v20230424.txt"))


def random_weights(vocab=97, heads=3, head_size=16, layers=3, inner=80, ranks=(6, 10, 4, 12), seed=0):
    """BlinkDL's tensors, every one of them random, so that any two that are swapped show."""
    generator, width = torch.Generator().manual_seed(seed), heads * head_size

    def normal(*shape, scale=1.0):
        return torch.randn(shape, generator=generator) * scale

    def norm(name):
        return {f"{name}.weight": 1 + normal(width, scale=0.3), f"{name}.bias": normal(width, scale=0.3)}

    weights = {"emb.weight": normal(vocab, width), "head.weight": normal(vocab, width, scale=width**-0.5)}
    weights |= norm("ln_out") | norm("blocks.0.ln0")
    for layer in range(layers):
        block = norm("ln1") | norm("ln2") | norm("att.ln_x") | {"att.r_k": normal(heads, head_size, scale=0.3)}
        for name in [*(f"att.x_{use}" for use in "rwkvag"), "ffn.x_k"]:
            block[name] = torch.rand((1, 1, width), generator=generator)
        block |= {f"att.{name}": normal(1, 1, width) for name in ("w0", "a0", "v0", "k_k", "k_a")}
        for use, rank in zip("wavg", ranks, strict=True):
            block[f"att.{use}1"] = normal(width, rank, scale=width**-0.5)
            block[f"att.{use}2"] = normal(rank, width, scale=rank**-0.5)
        for name in ("receptance", "key", "value", "output"):
            block[f"att.{name}.weight"] = normal(width, width, scale=width**-0.5)
        block["ffn.key.weight"] = normal(inner, width, scale=width**-0.5)
        block["ffn.value.weight"] = normal(width, inner, scale=inner**-0.5)
        weights |= {f"blocks.{layer}.{name}": tensor for name, tensor in block.items()}
    return weights


def native_config(weights):
    (vocab, width), size = weights["emb.weight"].shape, weights["blocks.0.att.r_k"].shape[1]
    ranks = {"decay": "w", "a": "a", "v": "v", "gate": "g"}
    return {
        "architectures": ["Rwkv7ForCausalLM"],
        "vocab_size": vocab,
        "hidden_size": width,
        "num_hidden_layers": sum(key.endswith("ln1.bias") for key in weights),
        "head_dim": size,
        "intermediate_size": len(weights["blocks.0.ffn.key.weight"]),
        "norm_eps": 1e-5,
        "group_norm_epsilon": 64e-5,  # what the `rwkv` package has at every head size
    } | {f"{name}_low_rank_dim": len(weights[f"blocks.1.att.{use}2"]) for name, use in ranks.items()}


def native_tensors(weights):
    return {key if key == "head.weight" else f"rwkv7.{key}": tensor for key, tensor in weights.items()}


def fla_tensors(weights, fused=False):
    tensors = {"model.embeddings.weight": weights["emb.weight"], "lm_head.weight": weights["head.weight"]}
    tensors |= {f"model.norm.{part}": weights[f"ln_out.{part}"] for part in ("weight", "bias")}
    for layer in range(native_config(weights)["num_hidden_layers"]):
        old = {key.split(".", 2)[2]: tensor for key, tensor in weights.items() if key.startswith(f"blocks.{layer}.")}
        new = {f"attn.{name}": old[f"att.{name}"].flatten() for name in ("k_k", "k_a")} | {"attn.r_k": old["att.r_k"]}
        shares = {f"attn.x_{use}": old[f"att.x_{use}"] for use in "rwkvag"}
        new |= {"attn.x_x": torch.stack([share.flatten() for share in shares.values()])} if fused else shares
        norms = {"attn_norm": "ln1", "ffn_norm": "ln2", "attn.g_norm": "att.ln_x", "pre_norm": "ln0"}
        for theirs, ours in list(norms.items())[: 3 if layer else 4]:
            new |= {f"{theirs}.{part}": old[f"{ours}.{part}"] for part in ("weight", "bias")}
        for name in ("receptance", "key", "value", "output"):
            new[f"attn.{name[0]}_proj.weight"] = old[f"att.{name}.weight"]
        for use in "wagv" if layer else "wag":
            lora = f"attn.{use}_lora.lora"
            new |= {f"{lora}.0.weight": old[f"att.{use}1"].T, f"{lora}.2.weight": old[f"att.{use}2"].T}
            new |= {} if use == "g" else {f"{lora}.2.bias": old[f"att.{use}0"].flatten()}
        new |= {"ffn.x_k": old["ffn.x_k"].flatten()} | {key: old[key] for key in ("ffn.key.weight", "ffn.value.weight")}
        tensors |= {f"model.layers.{layer}.{name}": tensor for name, tensor in new.items()}
    return tensors


def write_model(folder, tensors, config=None, shards=1):
    folder.mkdir(parents=True, exist_ok=True)
    names = [f"model-{number + 1:05}-of-{shards:05}.safetensors" for number in range(shards)]
    places = {key: names[at % shards] if shards > 1 else "model.safetensors" for at, key in enumerate(tensors)}
    for name in set(places.values()):
        save_file({key: tensors[key].contiguous().clone() for key in places if places[key] == name}, folder / name)
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    if config is not None:
        (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_layouts(folder, weights):
    """The path of `weights` in each layout."""
    native = native_config(weights)
    fla = native | {"architectures": ["RWKV7ForCausalLM"], "model_type": "rwkv7", "intermediate_size": None}
    flat = {key: tensor.squeeze() for key, tensor in native_tensors(weights).items() if ".0.att.v1" not in key}
    torch.save(weights, folder / "model.pth")
    return {
        "pth": folder / "model.pth",
        "safetensors": write_model(folder / "bare", weights) / "model.safetensors",
        "native": write_model(folder / "native", native_tensors(weights), native, shards=3),
        "squeezed": write_model(folder / "squeezed", flat, native),
        "fla": write_model(folder / "fla", fla_tensors(weights), fla),
        "fused": write_model(folder / "fused", fla_tensors(weights, fused=True), fla | {"num_heads": 32}),
    }


@cache
def _peer_class():
    os.environ["RWKV_V7_ON"] = "1"
    from rwkv.model import RWKV

    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False  # its import turns them on
    return RWKV


def peer_logits(path, ids):
    """The `rwkv` package's logits (token, vocab) and last state for the .pth file `path`."""
    return _peer_class()(str(path.with_suffix("")), "cpu fp32").forward(ids.tolist(), None, full_output=True)

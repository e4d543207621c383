"""Faulty and unusual checkpoints, of RWKV-7 and of transformers models alike."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from rwkv.rwkv_tokenizer import TRIE_TOKENIZER
from rwkv_models import WORLD, fla_tensors, native_config, native_tensors, random_weights, write_model
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.testing import assert_close

from analysis_lib.core.errors import InputError
from analysis_lib.core.tokenization.rwkv_world import world_tokenizer
from analysis_lib.models.loading import load_model_and_tokenizer
from analysis_lib.models.rwkv7 import RWKV7Config, RWKV7ForCausalLM
from analysis_lib.models.tiny import tiny_model, tiny_tokenizer
from analysis_lib.models.weights.tensor_files import StoredTensor
from analysis_lib.routing.capture import capture

INDEX, FIRST, SECOND = "model.safetensors.index.json", *(f"model-0000{n}-of-00002.safetensors" for n in (1, 2))
WEIGHTS = random_weights()


class Stored:
    """A checkpoint of two shards. `key` is one of its matrices, and `alias` another name for that."""

    def __init__(self, kind, folder):
        self.folder = folder
        if kind == "rwkv7":
            self.tensors, self.config = native_tensors(WEIGHTS), native_config(WEIGHTS)
            self.key = "rwkv7.blocks.1.ffn.key.weight"
        else:
            model = tiny_model("qwen3_moe", tie_word_embeddings=False)
            model.save_pretrained(folder / "saved")
            self.tensors, self.config = load_file(folder / "saved/model.safetensors"), model.config.to_dict()
            self.key = "model.embed_tokens.weight"
        self.alias = self.key.partition(".")[2]
        self.write({})

    def write(self, changes, **config):
        tensors = {key: tensor for key, tensor in (self.tensors | changes).items() if tensor is not None}
        write_model(self.folder, tensors, self.config | config, shards=2)

    def change(self, how):
        self.write({self.key: how(self.tensors[self.key].clone())})

    def index(self, how):
        places = json.loads((self.folder / INDEX).read_text())["weight_map"]
        (self.folder / INDEX).write_text(json.dumps({"weight_map": how(places)}))

    def link(self):
        (self.folder / FIRST).symlink_to((self.folder / FIRST).rename(self.folder.parent / "elsewhere"))


@pytest.fixture(params=["rwkv7", "transformers"])
def stored(request, tmp_path):
    return Stored(request.param, tmp_path / "model")


IN_HEADERS = {
    "no index": (lambda s: (s.folder / INDEX).unlink(), "several shards .* no index"),
    "empty map": (lambda s: s.index(lambda _: {}), "weight_map is empty or malformed"),
    "list map": (lambda s: s.index(list), "weight_map is empty or malformed"),
    "number in map": (lambda s: s.index(lambda places: places | {s.key: 3}), "malformed, with 3 for KEY"),
    "up": (lambda s: s.index(lambda places: places | {s.key: f"../{FIRST}"}), "outside the folder.*KEY"),
    "absolute": (lambda s: s.index(lambda places: places | {s.key: str(s.folder / FIRST)}), "outside the folder"),
    "lost shard": (lambda s: (s.folder / SECOND).unlink(), f"{SECOND} is listed .* but is missing"),
    "stale": (lambda s: shutil.copy(s.folder / FIRST, s.folder / "model.safetensors"), "present but not listed"),
    "moved": (
        lambda s: s.index(lambda places: places | {s.key: FIRST if places[s.key] == SECOND else SECOND}),
        f"{FIRST}: its keys differ from the index .*KEY",
    ),
    "duplicate": (lambda s: s.write({s.alias: s.tensors[s.key]}), "duplicate after renaming: .*KEY"),
    "unexpected": (lambda s: s.write({"stray": torch.ones(2)}), "unexpected: stray in model-0"),
    "missing": (lambda s: s.write({s.key: None}), "missing: KEY"),
    "transposed": (lambda s: s.change(lambda weight: weight.T), "wrong shape: KEY in model-0"),
    "flattened": (lambda s: s.change(torch.flatten), "wrong shape: KEY"),
    "integers": (lambda s: s.change(lambda weight: weight.to(torch.int8)), "wrong dtype: KEY .* is int8"),
    "float8": (lambda s: s.change(lambda weight: weight.to(torch.float8_e4m3fn)), "wrong dtype: KEY"),
    "cut": (lambda s: os.truncate(s.folder / SECOND, (s.folder / SECOND).stat().st_size - 1), f"{SECOND} is cut short"),
    "lfs": (lambda s: (s.folder / FIRST).write_text("version https://git-lfs.github.com/spec/v1"), "LFS pointer"),
    "architecture": (lambda s: s.write({}, architectures=["Own"], model_type="rwkv7"), "unknown architecture"),
    "link": (Stored.link, f"{FIRST} is a symbolic link"),
    "adapter": (lambda s: (s.folder / "adapter_config.json").write_text("{}"), "adapter"),
    "dtype": (lambda s: s.write({}, dtype="int8"), "int8"),
}


@pytest.mark.parametrize("fault", IN_HEADERS)
def test_a_fault_is_named_before_any_weight_is_read(stored, fault, monkeypatch):
    damage, message = IN_HEADERS[fault]
    damage(stored)
    monkeypatch.setattr(StoredTensor, "read", lambda *_, **__: pytest.fail("a weight was read"))
    with pytest.raises(InputError, match=message.replace("KEY", re.escape(stored.key))):
        load_model_and_tokenizer(stored.folder)


@pytest.mark.parametrize(
    ("value", "message"), [(torch.nan, "NaN"), (torch.inf, "infinity"), (1e6, "infinity, or a number too large")]
)
def test_a_weight_that_is_no_number_is_refused(stored, value, message):
    stored.change(lambda weight: weight.index_put_((torch.tensor(5), torch.tensor(7)), torch.tensor(value)))
    with pytest.raises(InputError, match=rf"model-0.*: {stored.key} holds {message}"):
        load_model_and_tokenizer(stored.folder, dtype="float16")


def test_a_tied_head_may_be_absent_or_equal_but_not_different(stored):
    head, embedding = (next(key for key in stored.tensors if part in key) for part in ("head.", "emb"))
    weight = stored.tensors[embedding]
    for changes in [{head: None}, {head: weight}, {head: weight, embedding: None}]:
        stored.write(changes, tie_word_embeddings=True)
        model, _ = load_model_and_tokenizer(stored.folder, device="cpu")
        assert model.get_output_embeddings().weight is model.get_input_embeddings().weight
        assert model.get_output_embeddings().weight.equal(weight)
    for changes, message in [({}, "the stored values differ"), ({head: None, embedding: None}, "missing")]:
        stored.write(changes, tie_word_embeddings=True)
        with pytest.raises(InputError, match=message):
            load_model_and_tokenizer(stored.folder)


def test_a_snapshot_may_be_links_and_home_is_expanded(stored, tmp_path, monkeypatch):
    snapshot = tmp_path / "hub/models--some--tiny/snapshots" / ("c" * 40)
    snapshot.mkdir(parents=True)
    for path in stored.folder.glob("*.*"):
        (snapshot / path.name).symlink_to(path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in (snapshot, f"~/{snapshot.relative_to(tmp_path)}/{SECOND}"):
        model, tokenizer = load_model_and_tokenizer(name, device="cpu")
        assert (model.config._commit_hash, model.training, tokenizer) == ("c" * 40, False, None)
        assert model.state_dict()[stored.key].equal(stored.tensors[stored.key])


def test_the_precision_is_the_configs_and_then_the_stored_one(stored):
    halves = {key: tensor.half() for key, tensor in stored.tensors.items()}
    for config, expected in [
        ({}, torch.float16),
        ({"torch_dtype": "bfloat16"}, torch.bfloat16),
        ({"dtype": "float32"}, torch.float32),
        ({"dtype": "float64"}, torch.float32),
    ]:
        stored.write(halves, **{"dtype": None} | config)
        assert {weight.dtype for weight in load_model_and_tokenizer(stored.folder)[0].parameters()} == {expected}


def test_auto_rounds_no_weight_whatever_the_config_says(stored):
    stored.write({}, dtype="bfloat16")
    model, _ = load_model_and_tokenizer(stored.folder, dtype="auto", device="cpu")
    assert_close(model.state_dict()[stored.key], stored.tensors[stored.key], atol=0, rtol=0)


def test_a_generation_config_keeps_the_stop_token_and_can_be_saved(stored, tmp_path):
    stored.write({}, eos_token_id=7)
    (stored.folder / "generation_config.json").write_text('{"temperature": 0.5}')
    model, _ = load_model_and_tokenizer(stored.folder)
    model.save_pretrained(tmp_path / "again")
    assert load_model_and_tokenizer(tmp_path / "again")[0].generation_config.eos_token_id == [7]


def test_a_world_text_starts_and_ends_with_id_0_in_every_layout(tmp_path):
    weights = random_weights(vocab=65536, heads=1, layers=2)
    defaults = {"architectures": ["RWKV7ForCausalLM"], "bos_token_id": 1, "eos_token_id": 2}
    write_model(tmp_path, fla_tensors(weights), native_config(weights) | defaults)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": 2}')
    model, tokenizer = load_model_and_tokenizer(tmp_path, tokenizer=WORLD)
    assert (tokenizer.bos_token_id, tokenizer.eos_token_id, model.generation_config.eos_token_id) == (None, 0, [2, 0])


def test_an_empty_config_does_not_hide_a_named_file(tmp_path):
    torch.save(WEIGHTS, tmp_path / "model.pth")
    (tmp_path / "config.json").write_text("{}\n")
    assert load_model_and_tokenizer(tmp_path / "model.pth")[0].head.weight.equal(WEIGHTS["head.weight"])
    with pytest.raises(InputError, match="does not exist"):
        load_model_and_tokenizer("~no-such-user/model")


def test_a_tokenizer_larger_than_the_embedding_is_refused(stored):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["one more"])
    tokenizer.save_pretrained(stored.folder)
    with pytest.raises(InputError, match="tokenizer is larger than the embedding: it needs 513 rows"):
        load_model_and_tokenizer(stored.folder)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"backend": "nubma"}, "Did you mean 'numba'"),
        ({"state_dtype": "int8"}, "state_dtype 'int8'"),
        ({"dtype": "int8"}, "dtype 'int8'"),
        ({"device": "gpu"}, "is not a device"),
    ],
)
def test_arguments_are_checked_first(arguments, message):
    with pytest.raises(InputError, match=message):
        load_model_and_tokenizer("/absent/model", **arguments)


def test_a_gap_among_the_experts_is_refused(tmp_path):
    stored = Stored("transformers", tmp_path)
    key = "model.layers.2.mlp.experts.1.up_proj.weight"
    stored.write({key: None, key.replace(".1.", ".99."): stored.tensors[key]})
    with pytest.raises(InputError, match=f"missing: .*{key}"):
        load_model_and_tokenizer(tmp_path)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"head_dim": None}, "head_dim must be given"),
        ({"head_dim": 20}, "not a multiple"),
        ({"head_dim": "16"}, "head_dim must be a whole number"),
        ({"num_heads": 4}, "num_heads is 4"),
        ({"norm_eps": 0}, "norm_eps must be a positive number"),
        ({"tie_word_embeddings": "false"}, "true or false"),
        ({"attn": {"layers": [1]}}, "hybrid"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"value_dim": [48, 96, 48]}, "value_dim"),
    ],
)
def test_an_rwkv7_config_is_checked_before_its_weights(tmp_path, config, message):
    (tmp_path / "config.json").write_text(json.dumps(native_config(WEIGHTS) | config))
    with pytest.raises(InputError, match=f"config.json: .*{message}"):
        load_model_and_tokenizer(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"blocks.1.ffn.s_emb.weight": torch.ones(2)}, "is a DeepEmbed model"),
        ({"blocks.1.qkv.qq.weight": torch.ones(2)}, "is a hybrid"),
        ({"blocks.0.att.time_maa_x": torch.ones(2)}, "is an RWKV-4, 5 or 6 model"),
        ({"blocks.2.att.v0": None}, r"\(missing: blocks.2.att.v0\)"),
        ({"head.weight": None}, r"\(missing: head.weight\)"),
        ({"blocks.1.ln0.bias": torch.ones(48)}, "unexpected: blocks.1.ln0.bias"),
        (
            {"blocks.0.att.w1": torch.ones(48, 7)},
            r"\(of the wrong shape: blocks.0.att.w1 in model.pth is \(48, 7\), not \(48, 6\)\)",
        ),
        ({key: each.flatten() for key, each in WEIGHTS.items() if "r_k" in key}, "the heads are unknown"),
        ({key: None for key in WEIGHTS if ".1." in key}, "missing: blocks.1"),
        ({"step": range(3)}, "never unpickled"),
    ],
)
def test_a_faulty_blinkdl_file_is_refused(tmp_path, changes, message):
    torch.save({key: each for key, each in (WEIGHTS | changes).items() if each is not None}, tmp_path / "model.pth")
    with pytest.raises(InputError, match=f"model.pth.*{message}"):
        load_model_and_tokenizer(tmp_path / "model.pth")


def test_a_fused_mix_beside_its_parts_is_a_duplicate(tmp_path):
    config = native_config(WEIGHTS) | {"architectures": ["RWKV7ForCausalLM"]}
    write_model(tmp_path, fla_tensors(WEIGHTS) | fla_tensors(WEIGHTS, fused=True), config)
    with pytest.raises(InputError, match="duplicate after renaming: .*x_x"):
        load_model_and_tokenizer(tmp_path)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pth_file_may_hold_views_of_one_storage(tmp_path, zipped):
    pool = torch.cat([weight.transpose(0, -1).flatten() for weight in WEIGHTS.values()])
    parts = pool.split([weight.numel() for weight in WEIGHTS.values()])
    views = {
        key: part.view(each.transpose(0, -1).shape).transpose(0, -1)
        for (key, each), part in zip(WEIGHTS.items(), parts, strict=True)
    }
    torch.save(views, tmp_path / "model.pth", _use_new_zipfile_serialization=zipped)
    found = load_model_and_tokenizer(tmp_path, device="cpu")[0].state_dict()
    assert_close(found, {key: native_tensors(WEIGHTS)[key] for key in found}, atol=0, rtol=0)


def test_the_group_norms_epsilon_is_the_layouts(tmp_path):
    config = native_config(WEIGHTS) | {"group_norm_epsilon": None, "norm_eps": 2e-5}
    native, bare = (
        write_model(tmp_path / "native", native_tensors(WEIGHTS), config),
        write_model(tmp_path / "bare", WEIGHTS),
    )
    load_model_and_tokenizer(bare)[0].save_pretrained(tmp_path / "saved")
    described = write_model(tmp_path / "described", WEIGHTS, config)
    for folder, eps in [(native, 16 * 2e-5), (described, 16 * 2e-5), (bare, 64e-5), (tmp_path / "saved", 64e-5)]:
        assert {block.att.ln_x.eps for block in load_model_and_tokenizer(folder)[0].rwkv7.blocks} == {eps}


def test_capture_refuses_a_model_without_experts(tmp_path):
    with pytest.raises(InputError, match="RWKV-7 has no experts"):
        capture(write_model(tmp_path / "model", WEIGHTS), out=tmp_path / "run")


@pytest.fixture(scope="module")
def worlds():
    return world_tokenizer(WORLD), TRIE_TOKENIZER(str(WORLD))


_PIECES = [
    " the",
    "\n",
    "\r\n",
    " " * 130,
    "=" * 90,
    "鶴",
    "😀",
    "<|endoftext|>",
    "\0",
    "é",
    "e\u0301",
    "Ā",
    "'s",
    " .",
]


@given(st.lists(st.sampled_from(_PIECES) | st.text(max_size=8)).map("".join))
def test_the_world_tokenizer_is_the_rwkv_packages(worlds, text):
    ours, theirs = worlds
    assert ours.encode(text) == theirs.encode(text)
    assert ours.decode(ours.encode(text)) == text


def test_the_world_vocabulary_is_found_given_or_left_out(worlds, tmp_path):
    text, small = "Ōsaka's ferries left at 5:30.\n\n" * 300, tmp_path / "small.pth"
    torch.save(random_weights(vocab=65536, heads=1, layers=2), large := tmp_path / "large.pth")
    torch.save(WEIGHTS, small)
    assert load_model_and_tokenizer(large)[1] is None
    assert load_model_and_tokenizer(large, tokenizer=WORLD)[1].encode(text) == worlds[1].encode(text)
    with pytest.raises(InputError, match="larger than the embedding"):
        load_model_and_tokenizer(small, tokenizer=WORLD)

    shutil.copy(WORLD, tmp_path)
    assert load_model_and_tokenizer(large)[1].encode(text) == worlds[1].encode(text)
    with pytest.warns(match="It is left out"):
        assert load_model_and_tokenizer(small)[1] is None

    pieces = Tokenizer(
        models.WordPiece(
            worlds[0].get_vocab(),
            unk_token="<|endoftext|>",
            continuing_subword_prefix="",
            max_input_chars_per_word=1000,
        )
    )
    pieces.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    pieces.save(str(tmp_path / "tokenizer.json"))  # as it stands, it gives up on a text of this length
    assert load_model_and_tokenizer(large)[1].encode(text) == worlds[1].encode(text)


_MEASURE = """
import sys
from analysis_lib.core.progress import peak_memory
from analysis_lib.models.loading import load_model_and_tokenizer

load_model_and_tokenizer(sys.argv[1], device="cpu")  # the imports are no part of it
before = peak_memory()["resident"]
model, _ = load_model_and_tokenizer(sys.argv[2], device="cpu", dtype=sys.argv[3])
print((peak_memory()["resident"] - before) / sum(weight.nbytes for weight in model.parameters()))
"""


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("kind", ["pth", "safetensors", "qwen3_moe"])
def test_loading_takes_little_more_memory_than_the_weights(tmp_path, model_dir, kind, dtype):
    if kind == "qwen3_moe":
        sizes = {"hidden_size": 512, "moe_intermediate_size": 512, "num_experts": 16, "num_hidden_layers": 12}
        tiny_model(kind, **sizes).save_pretrained(path := tmp_path)
    else:
        weights = RWKV7ForCausalLM(RWKV7Config(num_hidden_layers=4)).state_dict()
        weights = {key.removeprefix("rwkv7."): weight for key, weight in weights.items()}
        (torch.save if kind == "pth" else save_file)(weights, path := tmp_path / f"model.{kind}")
    assert 0.9 < float(subprocess.check_output([sys.executable, "-c", _MEASURE, model_dir, path, dtype])) < 1.2

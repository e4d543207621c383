"""Published checkpoints: prediction layers, multimodal wrappers, bare vocabularies, and Phi's long context."""

import base64
import io
import json
import shutil
from collections import Counter

import pytest
import sentencepiece
import tiktoken
import torch
import transformers
from family_check import assert_same_choices, own_choices
from helpers import read_jsonl, samples, snapshot, write_jsonl
from quantisers import BLOCKS, EXPERTS, INT4, compressed, edit_config, edit_weights, fp8, int4, quantise
from safetensors.torch import load_file, save_file

from analysis_lib.core.errors import InputError
from analysis_lib.core.tokenization.hub import load_tokenizer
from analysis_lib.generation.pipeline import generate
from analysis_lib.models.decoding.loop import Writer
from analysis_lib.models.decoding.replies import Request
from analysis_lib.models.decoding.sampling import Sampling
from analysis_lib.models.loading import load_model_and_tokenizer
from analysis_lib.models.tiny import tiny_model
from analysis_lib.routing.analysis import analyse_routing
from analysis_lib.routing.capture import capture
from analysis_lib.routing.causal.settings import Setting
from analysis_lib.routing.causal.steerer import Steerer
from analysis_lib.routing.experiment import steer_specialists
from analysis_lib.routing.store import RoutingStore

IDS = torch.arange(20, 50)[None]


def assert_loads_as(folder, model):
    with torch.no_grad():
        torch.testing.assert_close(load_model_and_tokenizer(folder)[0](IDS).logits, model(IDS).logits)


@pytest.mark.parametrize("family", ["deepseek_v3", "glm4_moe", "qwen3_moe"])
def test_prediction_layers_are_spared_by_their_count(tmp_path, family):
    (model := tiny_model(family)).save_pretrained(tmp_path)
    edit_weights(tmp_path, {f"model.layers.{layer}.eh_proj.weight": torch.ones(2, 2) for layer in (4, 5)})
    edit_config(tmp_path, num_nextn_predict_layers=2)
    assert_loads_as(tmp_path, model)
    edit_weights(tmp_path, {f"model.layers.{layer}.eh_proj.weight": torch.ones(2, 2) for layer in (46, 6, 61)})
    with pytest.raises(InputError, match="unexpected: model.layers.46.* model.layers.6[.].* model.layers.61"):
        load_model_and_tokenizer(tmp_path)


@pytest.mark.parametrize("kind", ["unlisted", "no index", "absent keys", "absent file", "listed"])
def test_prediction_weights_may_be_unlisted_or_absent(tmp_path, kind):
    (model := tiny_model("qwen3_moe")).save_pretrained(tmp_path, max_shard_size="5GB" if kind == "no index" else "99KB")
    edit_config(tmp_path, num_nextn_predict_layers=1)
    keys, path = ["mtp.fc.weight", "model.layers.4.enorm.weight"], tmp_path / "model.safetensors.index.json"
    if not kind.startswith("absent"):
        save_file({key: torch.ones(2) for key in keys}, tmp_path / "mtp.safetensors")
    if kind not in ("unlisted", "no index"):
        places = json.loads(path.read_text())["weight_map"]
        file = places["model.norm.weight"] if kind == "absent keys" else "mtp.safetensors"
        path.write_text(json.dumps({"weight_map": places | dict.fromkeys(keys, file)}))
    assert_loads_as(tmp_path, model)


SIZES = {"vocab_size": 512, "hidden_size": 32, "intermediate_size": 16, "moe_intermediate_size": 24, "head_dim": 16}
SIZES |= {"num_hidden_layers": 3, "num_attention_heads": 2, "num_key_value_heads": 1, "num_experts_per_tok": 2}
ROPE = {"rope_type": "default", "rope_theta": 1e4}
TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}


def multimodal(name):
    if name == "kimi_k25":
        text = tiny_model("deepseek_v3").config.to_dict()
        vision = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    elif name == "glm4v_moe":
        rope = ROPE | {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5}
        text, vision = SIZES | {"n_routed_experts": 8, "pad_token_id": 0, "rope_parameters": rope}, TOWER
    else:
        text = SIZES | {"num_experts": 8, "rope_parameters": ROPE | {"mrope_section": [4, 2, 2]}}
        vision = TOWER | {"deepstack_visual_indexes": [0]}
    config = transformers.AutoConfig.for_model(name, text_config=text, vision_config=vision)
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    for weight in (weight for weight in model.parameters() if weight.ndim > 1):
        weight.data.normal_(std=0.2)
    return model


def save_as_published(model, folder):
    model.save_pretrained(folder)
    if model.config.model_type == "kimi_k25":  # transformers gives the text layers the vision tower's name for them
        tensors = load_file(folder / "model.safetensors")
        renamed = {key.replace("model.blocks.", "model.layers."): each.clone() for key, each in tensors.items()}
        assert "language_model.model.layers.1.mlp.experts.0.up_proj.weight" in renamed
        save_file(renamed, folder / "model.safetensors")


@pytest.mark.parametrize("name", ["qwen3_vl_moe", "kimi_k25", "glm4v_moe"])
def test_the_text_part_of_a_multimodal_model_is_captured_and_writes(tmp_path, tokenizer, name, request):
    model, folder = multimodal(name), tmp_path / "model"
    save_as_published(model, folder)
    tokenizer.save_pretrained(folder)
    assert_loads_as(folder, model)
    assert not [key for key in load_model_and_tokenizer(folder)[0].state_dict() if "vis" in key or "mm_" in key]

    records = write_jsonl(tmp_path / "ids.jsonl", [{"token_ids": IDS[0].tolist()}])
    capture(folder, records, tmp_path / "resident")
    record = RoutingStore(tmp_path / "resident")[0]
    assert_same_choices(record.topk_ids, record.topk_gates, own_choices(name, model, IDS[0]))
    generate(folder, out=tmp_path / "written", limit=1, max_new_tokens=5, temperature=0)
    (written,) = read_jsonl(tmp_path / "written/records.jsonl")
    expected = model.generate(torch.tensor([written["prompt_token_ids"]]), max_new_tokens=5, do_sample=False)
    assert written["token_ids"] == expected[0, -5:].tolist()

    request.getfixturevalue("heavy")
    capture(folder, records, tmp_path / "streamed")
    assert snapshot(tmp_path / "streamed/shards") == snapshot(tmp_path / "resident/shards")
    lost = next(
        key for key in load_file(folder / "model.safetensors") if key.endswith("layers.1.self_attn.o_proj.weight")
    )
    edit_weights(folder, {lost: None})
    with pytest.raises(InputError, match="missing: .*o_proj"):
        load_model_and_tokenizer(folder)


@pytest.mark.parametrize("name", ["qwen3_vl_moe", "kimi_k25"])
def test_a_quantised_multimodal_model(tmp_path, name):
    for folder in ("quantised", "plain"):
        save_as_published(multimodal(name), tmp_path / folder)
    if name == "kimi_k25":  # as published: the names of its own code, and the settings in the text config
        settings = compressed("pack-quantized", all=("Linear", INT4))
        weights = quantise(tmp_path / "quantised", EXPERTS, int4, None)
        text = json.loads((tmp_path / "plain/config.json").read_text())["text_config"]
        text |= {"model_type": "kimi_k2", "quantization_config": settings}
        edit_config(tmp_path / "quantised", text_config=text, architectures=["KimiK25ForConditionalGeneration"])
    else:
        weights = quantise(tmp_path / "quantised", r"experts\.\w+_proj$", fp8, BLOCKS)
    save_file(weights, tmp_path / "plain/model.safetensors")
    assert_loads_as(
        tmp_path / "quantised", transformers.AutoModelForImageTextToText.from_pretrained(tmp_path / "plain")
    )


def test_kimi_k2_is_a_deepseek_v3(tmp_path):
    (model := tiny_model("deepseek_v3")).save_pretrained(tmp_path)
    edit_config(tmp_path, model_type="kimi_k2", auto_map={"AutoConfig": "configuration_deepseek.DeepseekV3Config"})
    assert_loads_as(tmp_path, model)


TEXTS = [*(record["cot"] for record in samples(6)), "It's 1234567 camelCase 漢字abc\n\n  x"]
OWN_PATTERN = [r"[\p{Han}]+", r"[\p{Lu}&&[^\p{Han}]]?[\p{Ll}]+", r"\p{N}", r"\s+", r"."]


def tiktoken_folder(folder, name):
    """Write ranks for the bytes and the commonest runs of them, which cross words. Returns those."""
    data = "".join(TEXTS * 9).encode()
    pairs = Counter(data[at : at + 2] for at in range(len(data) - 1))
    ranks = {
        token: rank for rank, token in enumerate([bytes([n]) for n in range(256)] + [*dict(pairs.most_common(200))])
    }
    (folder / name).write_text("".join(f"{base64.b64encode(token).decode()} {rank}\n" for token, rank in ranks.items()))
    return ranks


@pytest.mark.parametrize("name", ["tiktoken.model", "tokenizer.model"])
def test_a_tiktoken_file_takes_the_pattern_of_its_code_without_running_it(tmp_path, name):
    tiny_model("qwen3_moe").save_pretrained(tmp_path)
    ranks = tiktoken_folder(tmp_path, name)
    special = {"460": {"content": "<|im_end|>", "special": True}}
    own = {"auto_map": {"AutoTokenizer": ["tokenization_own.Own", None]}, "tokenizer_class": "Own"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(own | {"added_tokens_decoder": special}))
    with pytest.raises(InputError, match="pat_str"):
        load_tokenizer(tmp_path)
    code = f"open({str(tmp_path / 'ran')!r}, 'w')\nclass Own:\n    pat_str = '|'.join({OWN_PATTERN!r})"
    (tmp_path / "tokenization_own.py").write_text(code)
    reference = tiktoken.Encoding("a", pat_str="|".join(OWN_PATTERN), mergeable_ranks=ranks, special_tokens={})
    tokenizer = load_model_and_tokenizer(tmp_path)[1]
    assert [tokenizer.encode(text) for text in TEXTS] == [reference.encode(text) for text in TEXTS]
    assert tokenizer.encode("<|im_end|>") == [460] and not (tmp_path / "ran").exists()


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", None])
@pytest.mark.parametrize("kind", ["bpe", "unigram"])
def test_a_sentencepiece_file_gives_sentencepieces_tokens(tmp_path, family, kind):
    options = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False, "byte_fallback": True}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS), model_writer=(file := io.BytesIO()), vocab_size=420, model_type=kind, **options
    )
    (tmp_path / "tokenizer.model").write_bytes(file.getvalue())
    if family:
        tiny_model(family).config.save_pretrained(tmp_path)
    reference, tokenizer = sentencepiece.SentencePieceProcessor(model_proto=file.getvalue()), load_tokenizer(tmp_path)
    assert [tokenizer.encode(text, add_special_tokens=False) for text in TEXTS] == reference.encode(TEXTS)


def test_a_named_tokenizer_is_used_kept_to_and_passed_on(model_dir, captured, tmp_path):
    bare = shutil.copytree(model_dir, tmp_path / "bare", ignore=shutil.ignore_patterns("token*", "chat*"))
    with pytest.raises(InputError, match="Give one as tokenizer"):
        capture(bare, out=tmp_path / "capture")
    capture(bare, out=tmp_path / "capture", tokenizer=model_dir, shard_size=10)
    assert snapshot(tmp_path / "capture/shards") == snapshot(captured / "shards")
    (tmp_path / "other").mkdir()
    tiktoken_folder(tmp_path / "other", "tiktoken.model")
    with pytest.raises(InputError, match="made with tokenizer"):
        capture(bare, out=tmp_path / "capture", tokenizer=tmp_path / "other", shard_size=10)

    analyse_routing(tmp_path / "capture", out=tmp_path / "routing", holdout=0.3)
    report = steer_specialists(tmp_path / "routing", tmp_path / "steer", top=1, controls=3, max_tokens=40, new_tokens=2)
    assert report["generations"][0]["lead_in"]
    for name, model in {"own": {"model": model_dir}, "named": {"model": bare, "tokenizer": model_dir}}.items():
        generate(out=tmp_path / name / "generate", limit=2, max_new_tokens=4, **model)
        steer_specialists(out=tmp_path / name / "steer", experts="1:1", limit=2, max_new_tokens=4, **model)
    assert snapshot(tmp_path / "own", "records.jsonl") == snapshot(tmp_path / "named", "records.jsonl") != {}


SHORT, LONG = [1.0, 1.1, 1.2, 1.3], [3.0, 5.0, 7.0, 9.0]


def phi(short=SHORT):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 24, "factor": 8.0}
    factors = {"short_factor": short, "long_factor": LONG, "short_mscale": 1.2, "long_mscale": 1.2}
    return tiny_model("phimoe", rope_parameters=rope | factors, sliding_window=None)


def test_phi_reads_a_long_record_with_its_long_factors(tmp_path):
    phi().save_pretrained(tmp_path / "model")
    sequences = [IDS[0, :24], IDS[0, :25]]
    records = write_jsonl(tmp_path / "ids.jsonl", [{"token_ids": each.tolist()} for each in sequences])
    for attempt in ("new", "from the release"):
        report = capture(tmp_path / "model", records, tmp_path / "run", shard_size=1)
        assert report["shards_reused"] == (attempt != "new")
        for record, sequence, factors in zip(
            RoutingStore(tmp_path / "run").values(), sequences, (SHORT, LONG), strict=True
        ):
            assert_same_choices(record.topk_ids, record.topk_gates, own_choices("phimoe", phi(factors), sequence))
        path = tmp_path / "run/manifest.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"methods": {}}))


@torch.no_grad()
def test_phi_writes_across_the_switch_and_its_prompt_stays_unsteered(tmp_path):
    phi().save_pretrained(tmp_path)
    model, seen, replies = load_model_and_tokenizer(tmp_path)[0], [], []
    setting = Setting({(layer, expert): 3.0 for layer in range(4) for expert in range(4)}, where="chain")

    class Watched(Sampling):
        def choose(self, logits, keys, steps):
            seen.append(logits[0].clone())
            return super().choose(logits, keys, steps)

    writer, steerer, prompt = Writer(model, Watched(), []), Steerer(model, [setting]), IDS[0, :21].tolist()
    with steerer.hooks():
        writer.write([steerer.under(1, Request(tuple(prompt), 8))], replies.append, announce=steerer.announce)
    assert len(seen) >= 8
    for step, logits in enumerate(seen):
        ids = prompt + replies[0].token_ids[:step]
        reference = Steerer(phi(SHORT if len(ids) <= 24 else LONG), [setting])
        reference.announce([1], [len(prompt)])
        with reference.hooks():
            torch.testing.assert_close(logits, reference.model(torch.tensor([ids])).logits[0, -1], atol=1e-4, rtol=0)

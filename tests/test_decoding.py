"""The generation loop and its sampler, against transformers' own."""

import numpy as np
import pytest
import torch
import transformers
from family_check import check_writing
from scipy import stats

from analysis_lib.core.errors import InputError
from analysis_lib.core.files import sample_path
from analysis_lib.models.cpu import kernel_dispatch
from analysis_lib.models.decoding.loop import Writer
from analysis_lib.models.decoding.replies import Request
from analysis_lib.models.decoding.rows import rows_for
from analysis_lib.models.decoding.sampling import Sampling
from analysis_lib.models.loading import load_model_and_tokenizer
from analysis_lib.models.tiny import tiny_model
from analysis_lib.routing.steering import steer

SIZES = {"vocab_size": 515, "hidden_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}


def dense(family):
    torch.manual_seed(0)
    more = {} if family == "gpt2" else {"intermediate_size": 64, "num_key_value_heads": 2}
    more |= {"sliding_window": 8, "head_dim": 64} if family in ("mistral", "gemma2") else {}
    config = transformers.AutoConfig.for_model(family, **SIZES, **more, initializer_range=0.2, eos_token_id=None)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def written(writer, requests):
    replies = []
    writer.write(requests, replies.append)
    return [reply.token_ids for reply in sorted(replies, key=lambda reply: reply.number)]


@pytest.mark.parametrize("family", ["llama", "qwen2", "mistral", "gemma2", "gpt2", "rwkv7"])
def test_a_model_without_experts_writes_what_generate_does(family):
    model = load_model_and_tokenizer(sample_path("rwkv7"), dtype="float32")[0] if family == "rwkv7" else dense(family)
    assert check_writing(model) == "continuous"


def test_the_kernels_are_used_and_the_cache_survives_growing(monkeypatch):
    calls, own = [], kernel_dispatch.thin_attention
    monkeypatch.setattr(kernel_dispatch, "thin_attention", lambda *given: calls.append(1) or own(*given))
    model = dense("llama")
    requests = [Request((5, 6), 150), Request((7,), 3), Request(tuple(range(10, 210)), 9), Request((8, 9), 140)]
    found = written(Writer(model, Sampling(), [], batch_size=2), requests)
    for request, ids in zip(requests, found, strict=True):
        logits = model(torch.tensor([[*request.prompt, *ids]])).logits[0, len(request.prompt) - 1 : -1]
        assert (logits.max(dim=1).values - logits[range(len(ids)), ids]).max() < 1e-3
    assert len(calls) > 200


def test_a_prompt_is_read_once_and_finished_rows_cost_nothing(model):
    writer, sizes = Writer(model, Sampling(1), [], batch_size=3), []
    first, second = tuple(range(10, 30)), (*range(10, 25), 99, 98)
    requests = [Request(prompt, most, most) for prompt in (first, second) for most in (1, 9, 4)]
    with model.get_input_embeddings().register_forward_pre_hook(lambda _, given: sizes.append(given[0].shape)):
        written(writer, requests)
    assert sum(size.numel() for size in sizes) == 20 + 2 + 2 * (1 + 9 + 4)
    assert max(rows for rows, _ in sizes) == 3


@pytest.mark.parametrize("family", ["granitemoe", "jamba"])
def test_a_sample_does_not_depend_on_its_batch(family):
    model, sampling = tiny_model(family), Sampling(0.9, 0.8)
    requests = [Request(tuple(range(9, 12 + key // 2)), 12, key) for key in range(6)]
    together = written(Writer(model, sampling, [], batch_size=6), requests)
    assert written(Writer(model, sampling, [], batch_size=2), requests[::-1])[::-1] == together
    assert len(set(map(tuple, together))) == 6


def test_a_repetition_penalty_in_the_checkpoint_is_not_applied():
    model, request = tiny_model("jamba"), [Request(tuple(range(3, 400)), 8)]
    plain = written(Writer(model, Sampling(), []), request)
    model.generation_config.repetition_penalty = 50.0
    assert written(Writer(model, Sampling(), []), request) == plain


def test_steering_reaches_the_loop(model):
    writer, prompt = Writer(model, Sampling(), []), tuple(range(20, 30))
    plain = written(writer, [Request(prompt, 10)])
    with steer(model, {(layer, expert): 0 for layer in range(4) for expert in range(5)}):
        expected = model.generate(torch.tensor([prompt]), max_new_tokens=10, eos_token_id=[])[:, 10:].tolist()
        assert written(writer, [Request(prompt, 10)]) == expected != plain


def test_rows_that_would_share_rotary_frequencies_are_written_alone():
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    writer = Writer(tiny_model("granitemoe", rope_parameters=rope, max_position_embeddings=64), Sampling(), [])
    assert (writer.way(64), writer.way(65)) == ("continuous", "alone")


def test_a_family_that_takes_positions_from_the_cache_fails_at_once():
    with pytest.raises(NotImplementedError), torch.inference_mode():
        rows_for(tiny_model("llama4", floor_scale=8192), 1).read([5, 6])


@pytest.mark.parametrize(("temperature", "top_p"), [(1, 1), (0.6, 0.95), (2, 0.5), (1.3, 0.01)])
def test_tokens_are_drawn_as_transformers_would_draw_them(temperature, top_p):
    logits, count = torch.randn(1, 30, generator=torch.Generator().manual_seed(0)), 20_000
    expected = transformers.TopPLogitsWarper(top_p)(None, logits / temperature).double().softmax(dim=1)[0].numpy()
    tokens = Sampling(temperature, top_p).choose(
        logits.expand(count, -1), [*range(100)] * 200, [n // 100 for n in range(count)]
    )
    counts, kept = np.bincount(tokens, minlength=30), expected > 0
    assert (counts > 0).tolist() == kept.tolist()
    assert kept.sum() == 1 or stats.chisquare(counts[kept], count * expected[kept]).pvalue > 0.001


def test_logits_that_are_not_finite_are_refused():
    with pytest.raises(InputError, match="not finite"):
        Sampling().choose(torch.tensor([[0, torch.nan]]), [0], [0])

import pytest
import torch
from helpers import granite_routing
from transformers import LlamaConfig, LlamaForCausalLM

from analysis_lib.core.errors import InputError
from analysis_lib.models.tiny import tiny_model
from analysis_lib.routing.hooks import RoutingCapture


def hook_count(model):
    return sum(len(module._forward_hooks) + len(module._forward_pre_hooks) for module in model.modules())


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_records_each_token_once(reentrant):
    model, tokens = tiny_model("granitemoe").train(), torch.arange(24)[None]
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    with RoutingCapture(model) as capture:
        model(tokens, labels=tokens, use_cache=False).loss.backward()
    assert [len(layer["topk_ids"]) for layer in capture.stop().values()] == [24] * 4


def test_hooks_come_off_after_an_error():
    model = tiny_model("longcat_flash")
    with pytest.raises(IndexError), RoutingCapture(model):
        assert hook_count(model) == 2
        model(torch.tensor([[10**6]]))
    assert hook_count(model) == 0


def test_a_dense_model_is_refused():
    config = LlamaConfig(vocab_size=16, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2)
    with pytest.raises(InputError, match="dense"):
        RoutingCapture(LlamaForCausalLM(config))


def test_a_layer_that_does_not_run_is_an_error():
    model = tiny_model("granitemoe")
    model.config.num_hidden_layers = 3
    with RoutingCapture(model) as capture:
        model(torch.tensor([[1, 2]]))
    with pytest.raises(InputError, match="never fired in layer 3"):
        capture.stop()


def test_half_a_forward_pass_is_an_error(model):
    with RoutingCapture(model) as capture:
        model(torch.tensor([[1, 2]]))
        model.model.layers[0].block_sparse_moe(torch.zeros(1, 2, 32))
    with pytest.raises(InputError, match="different numbers of tokens"):
        capture.stop()


def test_generation_is_recorded_token_after_token(model):
    with RoutingCapture(model) as capture:
        tokens = model.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=5, min_new_tokens=5, do_sample=False)
    expected, _ = granite_routing(model, tokens[0, :-1].tolist())
    assert capture.stop()[2]["topk_ids"].tolist() == expected[:, 2].tolist()


def test_starting_again_forgets_and_starting_twice_is_refused(model):
    capture = RoutingCapture(model)
    for length in (4, 2):
        capture.start()
        with pytest.raises(InputError, match="already running"):
            capture.start()
        model(torch.arange(length)[None])
        gates = capture.stop()[0]["topk_gates"]
        assert gates.shape == (length, 2) and not gates.requires_grad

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
        assert hook_count(model) > 0
        model(torch.tensor([[10**6]]))
    assert hook_count(model) == 0 and not any(map(callable, vars(model).values()))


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


ROWS = [[5, 6, 7], [20, 21, 22, 23, 24, 25], [40]]


def padded(side):
    rows = [torch.tensor(row) for row in ROWS]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side=side)
    return ids, (ids != 0).long()


def assert_each_as_alone(capture, model, rows):
    found = [sequence[3]["topk_ids"].tolist() for sequence in capture.by_sequence()]
    assert found == [granite_routing(model, row)[0][:, 3].tolist() for row in rows]
    assert sorted(capture.stop()[3]["topk_ids"].tolist()) == sorted(sum(found, []))


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("call", ["keyword", "positional", "decoder", "forward", "embeddings", "four axes"])
def test_what_the_mask_hides_is_left_out(model, side, call):
    ids, mask = padded(side)
    square = (mask.bool()[:, None, None] & torch.ones(6, 6).tril().bool()).logical_not() * torch.finfo().min
    calls = {
        "keyword": lambda: model(input_ids=ids, attention_mask=mask.bool()),
        "positional": lambda: model(ids, mask),
        "decoder": lambda: model.model(ids, mask),
        "forward": lambda: model.forward(ids, attention_mask=mask),
        "embeddings": lambda: model(inputs_embeds=model.model.embed_tokens(ids), attention_mask=mask),
        "four axes": lambda: model(ids, square),
    }
    with RoutingCapture(model) as capture:
        calls[call]()
        model(torch.tensor([[8, 9]]))
    assert_each_as_alone(capture, model, [*ROWS, [8, 9]])


@pytest.mark.parametrize("options", [{}, {"cache_implementation": "static"}, {"prefill_chunk_size": 4}])
@pytest.mark.parametrize("pad_is_end", [False, True])
def test_generate_leaves_out_the_filler_of_finished_rows(model, options, pad_is_end):
    end = int(model.generate(torch.tensor(ROWS[:1]), max_new_tokens=2)[0, -1])
    given = {"max_new_tokens": 7, "eos_token_id": end, "pad_token_id": end if pad_is_end else 0}
    read = [model.generate(torch.tensor([row]), **given)[0, :-1].tolist() for row in ROWS]
    assert len(read[0]) < 5 and len(read[1]) == 12
    ids, mask = padded("left")
    with RoutingCapture(model) as capture:
        for _ in range(2):
            model.generate(ids, attention_mask=mask, **given, **options)
        model(ids, mask)
    assert_each_as_alone(capture, model, read * 2 + ROWS)


def test_a_beam_search_keeps_every_beam(model):
    ids, mask = padded("left")
    with RoutingCapture(model) as capture:
        model.generate(ids, attention_mask=mask, num_beams=2, max_new_tokens=3, min_new_tokens=3)
    assert [len(each[0]["topk_ids"]) for each in capture.by_sequence()] == [5, 5, 8, 8, 3, 3]

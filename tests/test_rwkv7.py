"""The RWKV-7 runtime, against the `rwkv` package and published logits."""

import copy
import json
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import ROOT
from hypothesis import given, settings
from hypothesis import strategies as st
from rwkv_models import BACKENDS, peer_logits, random_weights, write_layouts
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from analysis_lib.core.errors import InputError
from analysis_lib.models.loading import load_model_and_tokenizer
from analysis_lib.models.rwkv import fused_pass as rwkv7_fused
from analysis_lib.models.rwkv7 import RWKV7Config, RWKV7ForCausalLM, RWKV7State

IDS = torch.randint(1, 97, (4, 75), generator=torch.Generator().manual_seed(1))
CLOSE = {"atol": 1e-4, "rtol": 0}
every_backend = pytest.mark.parametrize("backend", BACKENDS)


def load(path, backend="auto", **options):
    return load_model_and_tokenizer(path, backend=backend, **{"device": "cpu"} | options)[0].requires_grad_(False)


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return write_layouts(tmp_path_factory.mktemp("rwkv"), random_weights())


@pytest.fixture(scope="module")
def models(paths):
    return {backend: load(paths["pth"], backend) for backend in BACKENDS}


@pytest.fixture(scope="module")
def expected(paths):
    return torch.stack([peer_logits(paths["pth"], row)[0] for row in IDS])


@every_backend
def test_every_layout_equals_the_rwkv_package(paths, expected, backend, subtests):
    for layout, path in paths.items():
        with subtests.test(layout):
            assert_close(load(path, backend)(IDS).logits, expected, **CLOSE)


@every_backend
def test_every_layout_gives_the_published_logits(public_data, tmp_path, backend):
    published = json.loads((public_data / "rwkv7/tiny-rwkv7-834k.json").read_text())
    original = public_data / "rwkv7/tiny-rwkv7-834k.safetensors"
    for path in [original, *write_layouts(tmp_path, load_file(original)).values()]:
        logits = load(path, backend)(torch.tensor([published["prompt_token_ids"]])).logits[0, -1]
        assert_close(logits, torch.tensor(published["expected_logits_last_position"]), atol=5e-6, rtol=0)


@every_backend
@pytest.mark.parametrize(("heads", "head_size", "inner"), [(1, 64, 256), (2, 64, 64), (5, 7, 33), (2, 24, 48)])
def test_other_sizes_and_the_state_equal_the_rwkv_package(tmp_path, backend, heads, head_size, inner):
    weights = random_weights(heads=heads, head_size=head_size, inner=inner, ranks=(35, 2, 17, 48), layers=2)
    torch.save(weights, path := tmp_path / "model.pth")
    for length in (9, 40):
        output, (logits, state) = load(path, backend)(IDS[:1, :length]), peer_logits(path, IDS[0, :length])
        assert_close(output.logits[0], logits, **CLOSE)
        for start, name in enumerate(["time_shift", "memory", "channel_shift"]):
            assert_close(getattr(output.state, name)[:, 0], torch.stack(state[start::3]), **CLOSE)


@every_backend
@pytest.mark.parametrize("w0", [30.0, -30.0])
def test_a_saturated_decay_over_a_long_text(tmp_path, backend, w0):
    weights = {key: torch.full_like(each, w0) if "w0" in key else each for key, each in random_weights().items()}
    torch.save(weights, path := tmp_path / "model.pth")
    assert_close(load(path, backend)(IDS.view(1, -1)).logits[0], peer_logits(path, IDS.flatten())[0], **CLOSE)


@every_backend
def test_token_by_token_and_in_pieces_equal_all_at_once(models, expected, backend):
    for rows, sizes in [(1, [1] * 75), (3, [1] * 5 + [33, 2, 35]), (4, [4, 5, 66])]:
        state, logits = None, []
        for piece in IDS[:rows].split(sizes, dim=1):
            output = models[backend](piece, state=state)
            state = output.state
            logits.append(output.logits)
        assert_close(torch.cat(logits, dim=1), expected[:rows], **CLOSE)


@every_backend
@settings(max_examples=25)
@given(data=st.data())
def test_padding_anywhere_changes_nothing(models, expected, backend, data):
    width = data.draw(st.sampled_from([1, 4, 40]))
    mask = torch.tensor(
        data.draw(st.lists(st.lists(st.booleans(), min_size=width, max_size=width), min_size=4, max_size=4))
    )
    before, ids = models[backend](IDS[:, :3]).state, torch.full((4, width), 96)
    counts = mask.sum(1)
    for row in range(4):
        ids[row, mask[row]] = IDS[row, 3 : 3 + counts[row]]
    output = models[backend](ids, mask.long(), before)
    seen = mask.cumsum(1)
    wanted = expected.take_along_dim(2 + seen[..., None], dim=1) * (seen > 0)[..., None]
    assert_close(output.logits, wanted, **CLOSE)
    following = models[backend](IDS[range(4), 3 + counts, None], state=output.state).logits[:, 0]
    assert_close(following, expected[range(4), 3 + counts], **CLOSE)


def test_segments_and_threads_change_nothing(models, expected, monkeypatch):
    monkeypatch.setattr(rwkv7_fused, "SEGMENT_ROWS", 28)
    mask = torch.ones_like(IDS)
    mask[2, :20] = 0
    with ThreadPoolExecutor(3) as pool:
        for output in pool.map(lambda _: models["numba"](IDS, mask), range(3)):
            assert_close(output.logits[[0, 1, 3]], expected[[0, 1, 3]], **CLOSE)
            assert_close(output.logits[2, 20:], models["reference"](IDS[2:3, 20:]).logits[0], **CLOSE)


@every_backend
def test_a_state_is_never_changed_and_can_be_saved_and_forked(models, expected, backend, tmp_path):
    state = models[backend](IDS[:2, :30], logits_to_keep=1).state
    kept = copy.deepcopy(state)
    state.save(tmp_path / "state")
    torch.save(state, tmp_path / "state.pt")
    for each in [state, state, RWKV7State.load(tmp_path / "state"), torch.load(tmp_path / "state.pt")]:
        for other in BACKENDS:
            assert_close(models[other](IDS[:2, 30:33], state=each).logits, expected[:2, 30:33], **CLOSE)
    assert_close(vars(state), vars(kept), rtol=0, atol=0)
    rows = [1, 1, 0, 0]
    forked = models[backend](IDS[rows, 30:34], torch.ones(4, 34), state.select([1, 0]).fork(2), logits_to_keep=2)
    assert_close(forked.logits, expected[rows, 32:34], **CLOSE)


def test_a_model_and_a_state_of_version_1_still_open():
    folder = ROOT / "tests/fixtures/rwkv7_v1"
    stored = json.loads((folder / "expected.json").read_text())
    output = load(folder / "model")(torch.tensor([stored["next"]]), state=RWKV7State.load(folder / "state.safetensors"))
    assert_close(output.logits[0, -1], torch.tensor(stored["logits"]), **CLOSE)


def test_a_file_that_is_no_state_is_refused(models, paths, tmp_path):
    parts = {name: part.contiguous() for name, part in vars(models["chunked"](IDS).state).items()}
    save_file(parts, tmp_path / "new", {"format": "rwkv7_state", "version": "2"})
    (tmp_path / "cut").write_bytes((tmp_path / "new").read_bytes()[:-9])
    faults = {
        "new": "version 2. Upgrade",
        "cut": "cut short",
        "absent": "cannot be read",
        paths["safetensors"]: "not a state",
    }
    for name, message in faults.items():
        with pytest.raises(InputError, match=message):
            RWKV7State.load(tmp_path / name)


@every_backend
def test_generate_is_the_greedy_loop_on_either_side_of_padding(models, paths, backend):
    def greedy(ids):
        for _ in range(6):
            ids = torch.cat([ids, peer_logits(paths["pth"], ids)[0][-1:].argmax(-1)])
        return ids[-6:].tolist()

    ids, mask = IDS[:3, :9], torch.tensor([[1] * 9, [0] * 4 + [1] * 5, [1] * 3 + [0] * 6])
    wanted = [greedy(row[real.bool()]) for row, real in zip(ids, mask, strict=True)]
    for options in [{}, {"temperature": 0}, {"top_p": 1e-6}, {"use_cache": False}]:
        written = models[backend].generate(ids, attention_mask=mask, max_new_tokens=6, eos_token_id=None, **options)
        assert written[:, 9:].tolist() == wanted


def test_generate_reads_a_token_that_may_also_pad(models):
    ids, options = (
        IDS[:1, :4].index_fill(1, torch.tensor(2), 0),
        {"output_logits": True, "return_dict_in_generate": True},
    )
    found = models["numba"].generate(ids, max_new_tokens=1, eos_token_id=5, **options)
    assert_close(found.logits[0], models["reference"](ids).logits[:, -1], **CLOSE)


def test_padding_does_not_change_the_loss(models):
    ids, mask = IDS[:1, :9], torch.tensor([[0, 0, 1, 1, 1, 1, 1, 0, 0]])
    assert_close(models["chunked"](ids, mask, labels=ids).loss, models["chunked"](ids[:, 2:7], labels=ids[:, 2:7]).loss)


def test_autocast_and_a_larger_vocabulary(paths, expected):
    model = load(paths["pth"])
    with torch.autocast("cpu"):
        assert (model(IDS).logits - expected).abs().mean() < 0.05
    model.resize_token_embeddings(100, mean_resizing=False)
    assert model.backend() == "numba"
    assert_close(model(IDS).logits[..., :97], expected, **CLOSE)


def test_beams_keep_their_own_states(models):
    options = {"num_beams": 3, "num_return_sequences": 3, "length_penalty": 0.0, "eos_token_id": None}
    state = models["numba"](IDS[:1, :5]).state
    found = models["numba"].generate(
        IDS[:1, 5:8], state=state, max_new_tokens=5, output_scores=True, return_dict_in_generate=True, **options
    )
    whole = torch.cat([IDS[[0, 0, 0], :5], found.sequences], dim=1)
    scores = models["reference"](whole[:, :-1]).logits.log_softmax(-1).take_along_dim(whole[:, 1:, None], dim=-1)
    assert_close(found.sequences_scores, scores[:, -5:, 0].sum(1), **CLOSE)


@pytest.mark.parametrize(("temperature", "top_p"), [(2.0, 1.0), (0.6, 0.7)])
def test_samples_follow_the_temperature_and_top_p(models, expected, temperature, top_p):
    chances, order = (expected[0, 0] / temperature).softmax(-1).sort(descending=True)
    chances = chances * (chances.cumsum(0) - chances < top_p)
    torch.manual_seed(0)
    drawn = models["chunked"].generate(
        IDS[:1, :1].repeat(4000, 1), max_new_tokens=1, temperature=temperature, top_p=top_p
    )
    shares = drawn[:, 1].bincount(minlength=97)[order] / 4000
    assert (shares > 0).equal(chances > 0)
    assert_close(shares, chances / chances.sum(), atol=0.025, rtol=0)


def test_chunked_has_the_gradients_of_the_plain_recurrence(paths):
    gradients = {}
    for backend in ("reference", "chunked", "auto"):
        model = load(paths["pth"], backend).requires_grad_().double()
        model(IDS, (IDS > 9).long(), labels=IDS).loss.backward()
        gradients[backend] = {name: weight.grad for name, weight in model.named_parameters()}
    assert all(gradient.abs().max() > 0 for gradient in gradients["reference"].values())
    for backend in ("chunked", "auto"):
        assert_close(gradients[backend], gradients["reference"], atol=1e-7, rtol=1e-5)


def test_sixteen_bits(paths, tmp_path):
    rounded = {key: weight.bfloat16() for key, weight in random_weights().items()}
    torch.save(rounded, path := tmp_path / "model.pth")
    wanted = peer_logits(path, IDS[0])[0]
    assert load(path).dtype == load(path, dtype="auto").dtype == torch.bfloat16
    for length in (5, 75):
        assert_close(load(path, "numba")(IDS[:1, :length]).logits[0], wanted[:length], **CLOSE)
    for dtype, most in [("bfloat16", 0.03), ("float16", 0.004)]:
        assert 0 < (load(path, "chunked", dtype=dtype)(IDS[:1]).logits[0] - wanted).abs().mean() < most
    model = load(path, state_dtype="float16")
    state = model(IDS[:1, :70]).state
    assert state.memory.dtype == torch.float16
    assert_close(model(IDS[:1, 70:], state=state).logits[0], wanted[70:], atol=0.01, rtol=0)


def _halve(module, given, output):
    return output / 2


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.rwkv7.blocks[1].att.key.weight.mul_(2),
        lambda model: setattr(model.rwkv7.blocks[1].att.key.weight, "data", model.rwkv7.blocks[1].att.key.weight.T),
        lambda model: model.load_state_dict({key: 0.9 * each for key, each in model.state_dict().items()}, assign=True),
        lambda model: setattr(model.rwkv7.blocks[1].att.ln_x, "eps", 0.5),
        lambda model: model.rwkv7.blocks[2].ffn.value.register_forward_hook(_halve),
        lambda model: model.head.register_forward_hook(_halve),
        lambda model: setattr(model.rwkv7.blocks[0].att, "output", torch.nn.Identity()),
        lambda model: setattr(model.rwkv7.blocks[0].att.key, "bias", torch.nn.Parameter(torch.ones(48), False)),
        lambda model: setattr(model.rwkv7.blocks[0].ln2, "forward", torch.tanh),
        lambda model: model.half(),
    ],
)
def test_auto_never_leaves_out_a_change_to_the_model(paths, expected, change):
    model, plain = load(paths["pth"]), load(paths["pth"], "chunked")
    assert model.backend() == "numba"
    model(IDS)
    change(model), change(plain)
    assert_close(model(IDS).logits, plain(IDS).logits, **CLOSE)
    assert (model(IDS).logits - expected).abs().max() > 1e-3


def test_a_copy_has_weights_of_its_own(paths, expected):
    model = load(paths["pth"])
    model(IDS)
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    model.rwkv7.blocks[0].att.key.weight.zero_()
    for each in copies:
        assert_close(each(IDS).logits, expected, **CLOSE)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"input_ids": IDS[0]}, "shaped"),
        ({"input_ids": IDS[:, :0]}, "at least one token"),
        ({"input_ids": IDS.float()}, "integers"),
        ({"input_ids": IDS + 50}, "from 0 to 96"),
        ({"input_ids": IDS, "attention_mask": IDS}, "0 for padding"),
        ({"input_ids": IDS, "attention_mask": torch.ones(1, 75)}, "shaped"),
        ({"input_ids": IDS, "labels": IDS, "logits_to_keep": 1}, "need all logits"),
        ({"input_ids": IDS, "state": [1]}, "not a list"),
        ({"input_ids": IDS, "logits_to_keep": -1}, "logits_to_keep"),
        ({"input_ids": IDS, "output_hidden_states": True}, "no hidden states"),
    ],
)
def test_bad_inputs_are_refused(models, arguments, message):
    with pytest.raises(InputError, match=message):
        models["numba"](**arguments)


@pytest.mark.parametrize("tied", [False, True])
def test_a_new_model_is_saved_and_loaded(tmp_path, tied):
    sizes = {"vocab_size": 97, "hidden_size": 16, "head_size": 8, "num_hidden_layers": 2, "decay_lora_rank": 3}
    model = RWKV7ForCausalLM(RWKV7Config(**sizes, tie_word_embeddings=tied, layer_norm_epsilon=1e-3))
    model.save_pretrained(tmp_path, max_shard_size="20KB")
    loaded = load(tmp_path)
    assert (loaded.head.weight is loaded.get_input_embeddings().weight) == tied
    assert_close(loaded(IDS).logits, model(IDS).logits, **CLOSE)


_FORKING = """
import multiprocessing, sys, torch
from analysis_lib.models.loading import load_model_and_tokenizer

def same(_):
    return all(model(ids[:, :length]).logits.allclose(logits[:, :length], atol=1e-4) for length in (2, 20))

def decodes(_):  # with torch still set to two threads
    return model(ids[:, :1]).logits.allclose(logits[:, :1], atol=1e-4)

torch.set_grad_enabled(False)
model, ids = load_model_and_tokenizer(sys.argv[1], backend="numba", device="cpu")[0], torch.arange(20)[None]
for threads in (1, 2):
    torch.set_num_threads(threads)
    logits = model(ids).logits
    assert same(0) and torch.get_num_threads() == threads
with multiprocessing.get_context("fork").Pool(1, torch.set_num_threads, [1]) as pool:
    assert pool.apply_async(same, [0]).get(100)
with multiprocessing.get_context("fork").Pool(1) as pool:
    assert pool.apply_async(decodes, [0]).get(100)
"""


def test_kernels_keep_torchs_threads_and_survive_a_fork(paths):
    environment = os.environ | {"OMP_NUM_THREADS": "2"}
    result = subprocess.run(
        [sys.executable, "-c", _FORKING, paths["pth"]], capture_output=True, text=True, env=environment
    )
    assert result.returncode == 0, result.stderr

"""Checks one family against its own router. Run as a script, it rewrites the manual's table of families."""

from contextlib import ExitStack, suppress
from copy import deepcopy
from dataclasses import replace
from functools import partial

import nbformat
import torch
from helpers import ROOT
from torch.overrides import TorchFunctionMode

from analysis_lib.core.errors import InputError
from analysis_lib.models.decoding.loop import Writer
from analysis_lib.models.decoding.replies import Request
from analysis_lib.models.decoding.sampling import Sampling
from analysis_lib.models.families import find_routers
from analysis_lib.models.tiny import moe_families, tiny_model
from analysis_lib.routing.attribution import attribute_experts
from analysis_lib.routing.causal.settings import Setting
from analysis_lib.routing.causal.steerer import Steerer
from analysis_lib.routing.engine.batching import CaptureEngine
from analysis_lib.routing.hooks import RoutingCapture
from analysis_lib.routing.steering import steer

MANUAL = ROOT / "nbs/guide/families.ipynb"
HEADER = "| Family | Batches | A record too long for memory | Generates |\n|---|---|---|---|\n"


class Spy(TorchFunctionMode):
    """Keeps the latest result of each torch function, which shows what a router computes and does not return."""

    def __init__(self):
        super().__init__()
        self.latest = {}

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.latest[getattr(function, "__name__", "")] = result
        return result


def _choice(family, spy, args, output):
    """The ids and gates of the router call that has just ended."""
    if family == "llama4":
        return spy.latest["topk"].indices, spy.latest["topk"].values.sigmoid()
    if family == "jetmoe":
        return spy.latest["topk"].indices, spy.latest["softmax"]
    if family == "doge":  # this module is the table of experts, and is looked up by their ids
        return args[0], spy.latest["softmax"]
    if family == "zaya":
        return spy.latest["topk"].indices, output[1]
    if family == "dbrx":  # its router gives only logits
        scores, ids = output.softmax(dim=-1).topk(2)
        return ids, scores / scores.sum(dim=-1, keepdim=True)
    return output[2], output[1]


@torch.no_grad()
def own_choices(family, model, sequence):
    """What the routers of `model` choose for `sequence` in a plain forward pass, by layer."""
    endings = (".down_embed",) if family == "doge" else (".gate", ".router")
    choices, passes = {}, []

    def record(layer, module, args, output):
        if layer in choices:  # a looped model's later passes are numbered on from its last layer
            layer = model.config.num_hidden_layers + len(passes)
            passes.append(layer)
        choices[layer] = [part.reshape(len(sequence), -1).cpu().clone() for part in _choice(family, spy, args, output)]

    with ExitStack() as hooks, Spy() as spy:
        for name, module in model.named_modules():
            if name.endswith(endings) and not any(part in name for part in ("attention", "attn", "router.gate")):
                layer = next(int(part) for part in name.split(".") if part.isdigit())
                hooks.enter_context(module.register_forward_hook(partial(record, layer)))
        model(sequence[None].to(model.device))
    return dict(sorted(choices.items()))


def assert_same_choices(ids, gates, expected):
    """`ids` and `gates`, (token, layer, slot), must be `expected`, in any order of slots."""
    expected_ids, expected_gates = (torch.stack(part, dim=1) for part in zip(*expected.values(), strict=True))
    found, wanted = ids.long().sort(), expected_ids.sort()
    assert torch.equal(found.values, wanted.values)
    found_gates, wanted_gates = gates.float().gather(2, found.indices), expected_gates.gather(2, wanted.indices)
    torch.testing.assert_close(found_gates, wanted_gates, atol=2e-3, rtol=2e-3)


def memory_for(model, tokens):
    """Make `model` run out of memory on more than `tokens` at once, within a `with` block."""

    def check(module, inputs):
        if inputs[0].numel() > tokens:
            raise torch.OutOfMemoryError("CUDA out of memory")

    return model.get_input_embeddings().register_forward_pre_hook(check)


def check_family(family, device="cpu"):
    """Assert that hooks, batches and pieces all give the family's own choices. Returns its row of the table."""
    model, generator = tiny_model(family).to(device), torch.Generator().manual_seed(1)
    sequences = [torch.randint(3, 512, (length,), generator=generator) for length in (45, 60, 1, 52)]
    sequences += [
        torch.cat([sequences[0][:shared], sequences[3][:own]]) for shared, own in ((30, 25), (20, 1), (45, 0))
    ]
    expected = [own_choices(family, model, sequence) for sequence in sequences]

    with RoutingCapture(model) as capture, torch.no_grad():
        model(sequences[0][None].to(device))
    routing = capture.stop()
    assert list(routing) == list(expected[0])
    ids, gates = (torch.stack([layer[key] for layer in routing.values()], 1) for key in ("topk_ids", "topk_gates"))
    assert (ids.dtype, gates.dtype) == (torch.int16, torch.float16)
    assert_same_choices(ids, gates, expected[0])

    engine = CaptureEngine(model, batch_tokens=256)
    routed = {index: choice for batch in engine.route(sequences) for index, choice in batch.items()}
    for index, choices in enumerate(expected):
        assert_same_choices(routed[index]["topk_ids"], routed[index]["topk_gates"], choices)

    notes, long_record = [], "refused"
    with memory_for(model, 32), suppress(InputError):
        (batch,) = CaptureEngine(model, batch_tokens=32, note=notes.append).route(sequences[1:2])
        assert_same_choices(batch[0]["topk_ids"], batch[0]["topk_gates"], expected[1])
        long_record = "token by token" if "one token at a time" in notes[-1] else "in pieces"
    assert bool(engine.planner.shares) == (engine.planner.layout == "packed")
    return f"| `{family}` | {engine.planner.layout} | {long_record} | {check_writing(model)} |"


@torch.no_grad()
def check_writing(model):
    """Assert that greedy replies, which join and leave a batch, are those of `generate`. Returns the way."""
    long = tuple(range(40, 59))
    requests = [Request(long[:3], 2), Request(long, 6), Request((*long[:2], 7, 8), 5), Request((*long, 9, 3), 2)]

    requests, seen, expected = [replace(each, key=key) for key, each in enumerate(requests)], {}, {}

    class Watched(Sampling):  # a random model may repeat one token whatever it has read, so the logits count too
        def choose(self, logits, keys, steps):
            seen.update(zip(zip(keys, steps, strict=True), logits.clone(), strict=True))
            return super().choose(logits, keys, steps)

    def generated(request, stops):
        ids = torch.tensor([request.prompt], device=model.device)
        options = {"max_new_tokens": request.most, "do_sample": False, "eos_token_id": stops, "pad_token_id": 0}
        options |= {"return_dict_in_generate": True, "output_logits": True}
        output = model.generate(ids, attention_mask=torch.ones_like(ids), **options)
        expected.update({(request.key, step): logits[0] for step, logits in enumerate(output.logits)})
        found = output.sequences[0, ids.shape[1] :].tolist()
        return (found[:-1], "stop") if found[-1] in stops else (found, "length")

    # The token that ends the third reply must not cut the longest short, or no row would outlive another.
    longest, third = (generated(replace(request, most=6), [1])[0] for request in requests[1:3])
    stops, replies = [next((token for token in third[3::-1] if token not in longest), 1)], []
    way = Writer(model, Watched(), stops, batch_size=2).write(requests, replies.append)
    found = [(each.token_ids, each.finish_reason) for each in sorted(replies, key=lambda each: each.number)]
    expected.clear()
    assert found == [generated(request, stops) for request in requests]
    assert max((seen[at] - logits).norm() / logits.norm() for at, logits in expected.items()) < 2e-3
    return way


@torch.no_grad()
def check_padding(family):
    """Assert that each row of a padded batch is captured as it is alone, in a forward pass and in `generate`."""
    model, rows = tiny_model(family), [torch.arange(20, 23), torch.arange(40, 46)]

    def captured(call, *args, **kwargs):
        with RoutingCapture(model) as capture:
            call(*args, **kwargs)
        return [torch.stack([each["topk_ids"].sort().values for each in one.values()]) for one in capture.by_sequence()]

    def batch(side):
        ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side=side)
        return {"input_ids": ids, "attention_mask": (ids != 0).long()}

    alone = [captured(model, row[None])[0] for row in rows]
    found = captured(model, **batch("right"))
    assert [each.shape for each in found] == [each.shape for each in alone]
    if family == "doge":  # its own output for a token changes with the rest of the batch
        return
    if family != "kolibri1_1":  # and this one's with a mask on the right
        torch.testing.assert_close(found, alone)

    end = int(model.generate(rows[0][None], max_new_tokens=2, do_sample=False)[0, -1])
    options = {"max_new_tokens": 4, "do_sample": False, "eos_token_id": end, "pad_token_id": 0}
    alone = [captured(model.generate, row[None], **options)[0] for row in rows]
    torch.testing.assert_close(captured(model.generate, **batch("left"), **options), alone)


def _with_scaled_outputs(family, model, layer, expert, factor):
    """A copy of `model` in which one expert's output weights are multiplied by `factor`."""
    edited = deepcopy(model)
    endings = ("experts.down_proj", "experts.down_proj_bias", "up_embed.weight", "mlp.output_linear.weight")
    for name, weight in edited.named_parameters():
        if f".{layer}." in name and name.endswith(endings) and "shared" not in name:
            weight[expert] *= factor
        elif f".{layer}." in name and name.endswith("experts.mlp.w2"):
            weight.view(8, -1)[expert] *= factor
    return edited


@torch.no_grad()
def check_steering(family, device="cpu"):
    """Assert that steering an expert is editing its weights, and that a factor of 1 changes nothing."""
    model, sequence = tiny_model(family).to(device), torch.arange(20, 80)
    tokens, choices = sequence[None].to(device), own_choices(family, model, sequence)
    layer = 3 if family == "inkling2_loop" else min(choices)  # one that runs once
    ids = choices[layer][0].flatten()
    expert = int(ids[ids < 8].bincount().argmax())
    plain = model(tokens).logits

    with steer(model, {(layer, expert): 1 for layer in choices for expert in range(8)}):
        assert torch.equal(model(tokens).logits, plain)
    # Where a gate scales an expert's input, or a norm follows its output, only zero has an equivalent in the weights.
    nonlinear = family == "llama4" or any(getattr(part, "has_post_expert_norm", False) for part in model.modules())
    for factor in (0,) if nonlinear else (0, 2.5):
        expected = _with_scaled_outputs(family, model, layer, expert, factor)(tokens).logits
        with steer(model, {(layer, expert): factor}):
            error = (model(tokens).logits - expected).norm()
        assert error < 0.01 * (plain - expected).norm()
    assert torch.equal(model(tokens).logits, plain)


@torch.no_grad()
def check_control(family):
    """Assert that where a layer's experts are all one, it makes no difference which of them takes a change."""
    model, tokens = tiny_model(family), torch.arange(20, 80)[None]
    router, choices = find_routers(model)[-1], own_choices(family, model, tokens[0])
    ids = choices[router.layer][0].flatten()
    factors = {(router.layer, int(ids[ids < 8].bincount().argmax())): 2.5}

    def gap():
        with steer(model, factors):
            own = model(tokens).logits
        with Steerer(model, [Setting(factors, orders={router.layer: range(router.num_experts)})]).hooks():
            return (model(tokens).logits - own).norm()

    unlike = gap()
    assert (unlike == 0) == (family == "zaya")  # it chooses one expert a token
    for name, weight in router.block.named_parameters():
        own = name.startswith(("experts.", "input_linear", "output_linear", "up_embed", "down_embed"))
        if own and (len(weight) == router.num_experts or family == "dbrx"):
            by_expert = weight.view(router.num_experts, -1)
            by_expert[:] = by_expert[0].clone()
    if family not in ("llama4", "longcat_flash"):  # gates that scale the input, and experts that have no weights
        assert gap() <= 1e-3 * unlike


@torch.no_grad()
def check_forcing(family, device="cpu"):
    """Assert that the family's own router takes a forced expert always and a banned one never, in one row alone."""
    model, sequence = tiny_model(family).to(device), torch.arange(20, 80)
    tokens, plain = sequence[None].to(device), own_choices(family, model, sequence)
    layer = 3 if family == "inkling2_loop" else max(plain)
    ids, gates = plain[layer]
    counts = ids[ids < 8].bincount()
    expert = int(torch.where(counts > 0, (counts - 30).abs(), 99).argmin())
    had, sums = (ids == expert).any(dim=1), gates.float().sum(dim=1)
    assert had.any() and not had.all()
    for mode in ("force", "ban"):
        with steer(model, [(layer, expert)], mode=mode), RoutingCapture(model) as capture:
            logits = model(tokens).logits[0]
        found = capture.stop()[layer]
        new_ids, new_gates = found["topk_ids"].long(), found["topk_gates"].float()
        assert ((new_ids == expert).sum(dim=1) == (mode == "force")).all() and (new_gates[new_ids < 8] > 0).all()
        same = had if mode == "force" else ~had
        assert_same_choices(new_ids[same, None], new_gates[same, None], {layer: (ids[same], gates[same].float())})
        assert ((new_ids[:, :, None] == ids[:, None]).sum(dim=(1, 2))[~same] == ids.shape[1] - 1).all()
        if sums.std() < 1e-4:  # the family normalises
            torch.testing.assert_close(new_gates.sum(dim=1), sums, atol=5e-3, rtol=0)
        assert (logits - model(tokens).logits[0])[~same].abs().amax(dim=1).median() > 1e-5

        if family != "doge":  # its own output for a token changes with the rest of the batch
            with steer(model, [None, [(layer, expert)]], mode=mode):
                both = model(tokens.expand(2, -1)).logits
            torch.testing.assert_close(both, torch.stack([model(tokens).logits[0], logits]), atol=2e-3, rtol=0)


def check_attribution(family, device="cpu"):
    """Assert that in each layer the gradient along a random direction is the slope that steering shows."""
    model, tokens = tiny_model(family).to(device), torch.arange(20, 44, device=device).view(2, -1)
    generator = torch.Generator().manual_seed(0)
    weights = torch.randn(2, 12, 512, generator=generator).to(device)

    def target(logits):
        return (logits.double().log_softmax(dim=-1) * weights).sum()

    @torch.no_grad()
    def steered(layer, changes):
        factors = {(layer, expert): 1 + change for expert, change in enumerate(changes.tolist())}
        with steer(model, factors), RoutingCapture(model) as capture:
            value = target(model(tokens).logits).item()
        return value, torch.cat([each["topk_ids"].sort().values for each in capture.stop().values()])

    effects, layers = attribute_experts(model, tokens, target), list(own_choices(family, model, tokens[0].cpu()))
    assert len(effects) == len(layers) and all(weight.grad is None for weight in model.parameters())
    size = 2e-4 if family == "phimoe" else 2e-3  # its gates jump where two scores come near one another
    for layer, gradient in zip(layers, effects, strict=True):
        for _ in range(20):  # a step that changes a later router's choice is no slope
            direction = torch.randn(len(gradient), generator=generator)
            (above, chosen), (below, others) = (steered(layer, step * direction) for step in (size, -size))
            if chosen.equal(others):
                break
        assert abs((above - below) / (2 * size) - gradient @ direction) < 0.03 * gradient.norm(), layer


@torch.no_grad()
def own_logits(family, model, sequence):
    """The product that each router of `model` begins with, in the order of the calls."""
    found = []

    def record(module, args, output):
        found.append(spy.latest["mm" if family.startswith("kolibri") and model.device.type == "cuda" else "linear"])

    with ExitStack() as hooks, Spy() as spy:
        for name, module in model.named_modules():
            if name.endswith((".gate", ".router")) and not any(
                part in name for part in ("attention", "attn", "router.gate")
            ):
                hooks.enter_context(module.register_forward_hook(record))
        model(sequence[None].to(model.device))
    return [logits.reshape(len(sequence), -1).float().cpu() for logits in found]


@torch.no_grad()
def _experts_sum(family, model, layer, tokens):
    """What the experts of `layer` add up to."""
    ending, seen = ".mlp" if family in ("jetmoe", "doge") else ".experts", []
    (module,) = (
        m
        for name, m in model.named_modules()
        if f".{layer}." in name and name.endswith(ending) and "attention" not in name
    )
    with module.register_forward_hook(
        lambda module, args, output: seen.append(output[0] if isinstance(output, tuple) else output)
    ):
        model(tokens)
    return seen[0].reshape(tokens.shape[1], -1).cpu()


@torch.no_grad()
def check_extras(family, device="cpu"):
    """Assert that logits are the router's own product, and a gate times a norm what zeroing the expert removes."""
    model, sequence = tiny_model(family).to(device), torch.arange(20, 80)
    tokens, record = (
        sequence[None].to(device),
        ["router_logits"] if family == "llama4" else ["router_logits", "expert_norms"],
    )
    plain = model(tokens).logits
    with RoutingCapture(model, record=record) as capture:
        assert torch.equal(model(tokens).logits, plain)
    routing = capture.stop()

    if family == "doge":  # an expert's score is the sum of two products
        for layer in routing.values():
            scores, ids = layer["router_logits"].topk(2)
            assert ids.equal(layer["topk_ids"].long())
            torch.testing.assert_close(scores.softmax(dim=-1), layer["topk_gates"].float(), atol=2e-3, rtol=0)
    else:
        order = [0, 1, 2, 4, 5, 6, 7, 3] if family == "inkling2_loop" else list(routing)
        for layer, expected in zip(order, own_logits(family, model, sequence), strict=True):
            found = routing[layer]["router_logits"]
            assert found.dtype == torch.float32 and found.equal(expected[:, : found.shape[1]])  # less shared ones

    layer = 3 if family == "inkling2_loop" else min(routing)
    ids, gates = routing[layer]["topk_ids"], routing[layer]["topk_gates"].float()
    for expert in ids[ids < 8].unique().tolist() if "expert_norms" in record else ():
        without = _with_scaled_outputs(family, model, layer, expert, 0)
        removed = (_experts_sum(family, model, layer, tokens) - _experts_sum(family, without, layer, tokens)).norm(
            dim=-1
        )
        added = (gates.abs() * routing[layer]["expert_norms"] * (ids == expert)).sum(dim=1)
        torch.testing.assert_close(added, removed, atol=2e-5, rtol=2e-3)

    (batch,) = CaptureEngine(model, batch_tokens=256, record=record).route([sequence])
    for name in record:
        torch.testing.assert_close(
            batch[0][name], torch.stack([each[name] for each in routing.values()], 1), atol=1e-3, rtol=1e-3
        )


def manual_table(notebook):
    return next(cell for cell in notebook.cells if cell.source.startswith(HEADER))


if __name__ == "__main__":
    manual = nbformat.read(MANUAL, as_version=4)
    manual_table(manual).source = HEADER + "\n".join(map(check_family, moe_families()))
    nbformat.write(manual, MANUAL)

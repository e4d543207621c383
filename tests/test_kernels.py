"""The CPU's kernels for many rows, against torch in float64, and the weights that they widen."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from analysis_lib.models.cpu import kernel_dispatch
from analysis_lib.models.cpu.kernel_dispatch import CpuKernels
from analysis_lib.models.cpu.widening import Widened, grouped

quick = settings(max_examples=60, deadline=None, derandomize=True)


@quick
@given(
    st.lists(st.sampled_from([0, 1, 5, 16, 33, 193, 400]), min_size=1, max_size=4).filter(any),
    st.sampled_from([1, 2, 7, 48, 49, 110]),
    st.sampled_from([1, 9, 16, 64, 1024, 1030, 2100]),
    st.sampled_from([torch.float32, torch.bfloat16]),
    st.booleans(),
    st.booleans(),
)
def test_a_grouped_product_is_torchs(counts, units, width, dtype, is_transposed, writing):
    torch.manual_seed(0)
    rows, weight = torch.randn(sum(counts), width), torch.randn(len(counts), units, width).to(dtype)
    weight = weight.mT.contiguous().mT if is_transposed else weight
    starts = [0, *torch.tensor(counts).cumsum(0).tolist()]
    expected = torch.cat([part.double() @ own.double().T for part, own in zip(rows.split(counts), weight, strict=True)])
    found = grouped(rows, weight, starts, writing)
    torch.testing.assert_close(found.double(), expected, rtol=0, atol=1e-5 * width**0.5)


@quick
@given(
    st.sampled_from([1, 15, 16, 17, 97, 130, 300]),
    st.sampled_from([0, 1, 40, 96, 200]),
    st.sampled_from([(1, 1), (4, 2), (6, 1)]),
    st.sampled_from([(4, 4), (64, 64), (24, 13)]),
    st.sampled_from([None, 0.01, 5.0]),
)
def test_causal_attention_is_torchs(count, earlier, heads, widths, scale):
    torch.manual_seed(0)
    query, length = torch.randn(2, count, heads[0], widths[0]).transpose(1, 2), count + earlier
    key, value = (torch.randn(2, heads[1], length, width) for width in widths)
    options = {"attn_mask": torch.ones(count, length).tril(earlier).bool()} if earlier else {"is_causal": True}
    options |= {"scale": scale, "enable_gqa": True}
    expected = functional.scaled_dot_product_attention(query.double(), key.double(), value.double(), **options)
    found = kernel_dispatch._causal_attention(query, key, value, **options)
    torch.testing.assert_close(found.double(), expected, rtol=0, atol=3e-4 if scale == 5 else 1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"is_causal": True},  # with more keys than queries, torch aligns their starts
        {"attn_mask": torch.ones(20, 30).tril(10).triu(3).bool()},
        {"attn_mask": torch.ones(20, 30).tril(10)},
        {"attn_mask": torch.ones(20, 30).tril(10).bool(), "scale": -1.0},
    ],
)
def test_other_attention_is_left_to_torch(options):
    query, key = torch.randn(1, 2, 20, 8), torch.randn(1, 2, 30, 8)
    with torch.no_grad(), CpuKernels(writing=False):
        found = functional.scaled_dot_product_attention(query, key, key, **options)
    assert found.equal(functional.scaled_dot_product_attention(query, key, key, **options))


OPERATIONS = {
    "linear": lambda rows, weight: functional.linear(rows.transpose(0, 1), weight[1], weight[0, :, 0]),
    "bias": lambda rows, weight: torch.addmm(rows[0, 0, :12], rows[1], weight[2].T),
    "transposed": lambda rows, weight: rows[..., :12] @ weight[1],
    "batched": lambda rows, weight: torch.bmm(rows, weight.mT),
    "half": lambda rows, weight: rows[0] @ weight.chunk(2, dim=1)[1][2].T,
    "strided": lambda rows, weight: rows[0, :, ::2] @ weight[0, :, ::2].T,
    "left": lambda rows, weight: weight[0] @ rows[0].T,
    "cast": lambda rows, weight: (weight.float() + weight.double()).to(rows.dtype),
    "lookup": lambda rows, weight: functional.embedding(torch.tensor([3, 3, 1]), weight.flatten(0, 1)) * 1.001,
    "groups": lambda rows, weight: functional.grouped_mm(rows[0], weight.mT, offs=torch.tensor([2, 2, 5]).int()),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
@pytest.mark.parametrize("name", OPERATIONS)
def test_a_widened_weight_acts_as_a_float32_one(name, mode):
    torch.manual_seed(0)
    rows, narrow = torch.randn(3, 5, 16), torch.randn(3, 12, 16).bfloat16()
    weight = torch.nn.Parameter(Widened(narrow))
    with mode():
        found, expected = (OPERATIONS[name](rows, each) for each in (weight, narrow.float()))
    assert type(found) is torch.Tensor
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-5)

import math
import sys
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._python_dispatch import TorchDispatchMode

from workflows.core.errors import RunError
from workflows.runtime.attention import qat, qat_torch
from workflows.runtime.quantisers import nvfp4


def inputs(queries, keys, dim=32, batch=2, heads=3, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    sizes = (queries, keys, keys, queries)
    return [torch.randn(batch, n, heads, dim, generator=generator).to(dtype).requires_grad_() for n in sizes]


def results(q, k, v, grad):
    out = qat.attend(q, k, v)
    return [out, *torch.autograd.grad(out, (q, k, v), grad)]


def phi(x):
    return nvfp4(x, tensor_scale=False).values


def by_the_definition(q, k, v, grad):
    """Online softmax a tile at a time, and autograd through plain attention for dQ and dK."""
    q, k, v = (phi(x.detach()).transpose(1, 2).requires_grad_() for x in (q, k, v))
    grad = grad.detach().transpose(1, 2)
    dq, dk = torch.autograd.grad(scaled_dot_product_attention(q, k, v), (q, k), grad)
    scores = (q @ k.mT).detach() / math.sqrt(q.shape[-1])
    weights, total, running_max = scores[..., :0], 0, torch.tensor(-math.inf)
    for tile in scores.split(32, -1):
        new_max = torch.maximum(running_max, tile.amax(-1, keepdim=True))
        rescale, exponentials, running_max = (running_max - new_max).exp(), (tile - new_max).exp(), new_max
        weights = torch.cat([weights * rescale, phi(exponentials)], -1)
        total = total * rescale + exponentials.sum(-1, keepdim=True)
    weights = weights / total
    return [x.transpose(1, 2) for x in (weights @ v, dq, dk, weights.mT @ grad)]


def error(got, expected):
    return ((got - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize(("queries", "keys", "dim"), [(70, 101, 32), (1, 7, 64), (33, 64, 16), (9, 40, 24)])
@pytest.mark.parametrize("chunk", [2**18, 1])
def test_it_follows_the_definition_for_any_lengths_and_chunks(queries, keys, dim, chunk, monkeypatch):
    monkeypatch.setattr(qat_torch, "CPU_CHUNK", chunk)
    tensors = inputs(queries, keys, dim)
    for got, expected in zip(results(*tensors), by_the_definition(*tensors), strict=True):
        assert error(got, expected) < 1e-5


def test_a_single_key_gives_its_value_times_phi_of_one():
    q, k, v, _ = inputs(5, 1)
    torch.testing.assert_close(qat.attend(q, k, v), 1.03125 * phi(v.detach()).expand_as(q))


@pytest.mark.parametrize(("keys", "mass_of_phi_of_softmax"), [(64, 0.99), (1024, 0.23), (4096, 0.006)])
def test_dv_keeps_its_mass_where_a_quantised_softmax_loses_it(keys, mass_of_phi_of_softmax):
    q, k, v, _ = inputs(128, keys, dim=64, batch=1, heads=1)
    softmax = (phi(q.detach())[0, :, 0] @ phi(k.detach())[0, :, 0].T / 8).softmax(-1)
    assert phi(softmax).sum(-1).mean().item() == pytest.approx(mass_of_phi_of_softmax, rel=0.25)
    d_values = results(q, k, v, torch.ones_like(q))[3]
    assert d_values[..., 0].sum().item() / 128 == pytest.approx(1, abs=0.03)


def test_bfloat16_autocast_and_no_grad_change_nothing_but_the_final_rounding():
    halves = inputs(40, 50, dtype=torch.bfloat16)
    expected = results(*(x.detach().float().requires_grad_() for x in halves))
    with torch.autocast("cpu", torch.bfloat16):
        got = results(*halves)
    with torch.no_grad():
        assert torch.equal(qat.attend(*halves[:3]), got[0])
    assert all(torch.equal(a, b.bfloat16()) for a, b in zip(got, expected, strict=True))


def test_zeros_give_zeros_and_nan_is_not_hidden():
    zeros = [torch.zeros(1, 20, 1, 16, requires_grad=True) for _ in range(4)]
    assert not any(x.any() for x in results(*zeros))
    for index in range(3):
        tensors = [x.detach() for x in inputs(20, 40)[:3]]
        tensors[index][0, 3, 0, 0] = math.nan
        out = qat.attend(*tensors)
        assert out[0, 3, 0, 0].isnan()
        assert out[1].isfinite().all()


def test_large_scores_and_infinite_inputs_stay_finite():
    q, k, v, grad = (x.detach() for x in inputs(20, 70))
    q[0, 0, 0, 0] = math.inf
    assert all(x.isfinite().all() for x in results(*(x.requires_grad_() for x in (1e3 * q, 1e3 * k, v)), grad))


def test_it_compiles_into_one_graph():
    q, k, v, grad = inputs(9, 40)
    out = torch.compile(qat.attend, fullgraph=True, backend="aot_eager")(q, k, v)
    torch.testing.assert_close([out, *torch.autograd.grad(out, (q, k, v), grad)], results(q, k, v, grad))


class Census(TorchDispatchMode):
    operations = largest = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.operations += 1
        self.largest = max(self.largest, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


def test_memory_is_linear_in_tokens():
    def largest_tensor(tokens):
        x = torch.empty(1, tokens, 1, 16, device="meta")
        with Census() as census:
            qat_torch.forward(x, x, x, True)
            qat_torch.backward(x, x, x, x)
        return census.largest

    assert max(largest_tensor(2**13), largest_tensor(2**14)) <= qat_torch.GPU_CHUNK


@pytest.mark.parametrize("kernel", qat.KERNELS)
@pytest.mark.parametrize("fake", [False, True])
def test_the_real_size_takes_few_operations_on_meta_and_fake_tensors(kernel, fake):
    with FakeTensorMode() if fake else torch.device("meta"):
        q = torch.empty(1, 47_616, 28, 64, dtype=torch.bfloat16, requires_grad=True)
        with Census() as census:
            qat.attend(q, q, q, kernel=kernel).sum().backward()
    assert (q.grad.shape, q.grad.dtype) == (q.shape, q.dtype)
    assert census.operations < 300


class TestSelfCheck:
    @pytest.fixture
    def install(self, monkeypatch):
        qat.checked_triton.cache_clear()
        yield lambda **parts: monkeypatch.setitem(
            sys.modules,
            "workflows.runtime.attention.qat_triton",
            SimpleNamespace(**{"forward": qat_torch.forward, "backward": qat_torch.backward} | parts),
        )
        qat.checked_triton.cache_clear()

    def test_it_runs_once_and_draws_no_global_random_number(self, install):
        lengths = []
        install(forward=lambda q, *rest: lengths.append(q.shape[1]) or qat_torch.forward(q, *rest))
        state = torch.get_rng_state()
        for _ in range(2):
            qat.attend(*inputs(5, 9)[:3], kernel="triton")
        assert lengths == [150, 150, 5, 5]
        assert torch.equal(state, torch.get_rng_state())

    def test_it_catches_a_kernel_that_leaves_the_weights_unquantised(self, install):
        def plain(q, k, v, training):
            return [scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v))).transpose(1, 2)]

        install(forward=plain)
        with pytest.raises(RunError, match=r"(?s)differs .* sampling output by .*DISTILLGATE_QAT_KERNEL=torch"):
            qat.attend(*inputs(5, 9)[:3], kernel="triton")

    def test_it_catches_nan_gradients(self, install):
        install(backward=lambda *tensors: [x * math.nan for x in qat_torch.backward(*tensors)])
        with pytest.raises(RunError, match="dQ by nan"):
            qat.attend(*inputs(5, 9)[:3], kernel="triton")

    def test_it_names_a_kernel_that_does_not_run(self, install):
        install(forward=lambda *tensors: 1 / 0)
        with pytest.raises(RunError, match="did not run: ZeroDivisionError"):
            qat.attend(*inputs(5, 9)[:3], kernel="triton")

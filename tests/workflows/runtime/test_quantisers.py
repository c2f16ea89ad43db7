import math
from functools import partial

import pytest
import torch

from workflows.runtime import quantisers as q
from workflows.runtime.quantisers import E2M1, E4M3, E5M2

QUANTISERS = {
    "current": q.current_scaling,
    "current_e5m2": partial(q.current_scaling, number=E5M2),
    "given_scale": partial(q.with_scale, scale=torch.tensor(4.0), number=E5M2),
    "block": q.block_scaling,
    "block_square": partial(q.block_scaling, square=True),
    "mxfp8": q.mxfp8,
    "nvfp4": q.nvfp4,
    "nvfp4_square": partial(q.nvfp4, square=True),
    "nvfp4_without_tensor_scale": partial(q.nvfp4, tensor_scale=False),
    "nvfp4_stochastic": lambda x: q.nvfp4(x, generator=torch.Generator().manual_seed(0)),
}
every_quantiser = pytest.mark.parametrize("quantise", QUANTISERS.values(), ids=QUANTISERS)


def randn(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize(
    ("number", "cases"),
    [
        (E4M3, {17: 16, 19: 20, 2**-10: 0, 2**-9: 2**-9, 1e9: 448}),
        (E5M2, {9: 8, 11: 12, 2**-16: 2**-16, 2**-17: 0, 1e9: 57344}),
        (E2M1, {0.25: 0, 0.75: 1, 1.25: 1, 1.75: 2, 2.5: 2, 3.5: 4, 5: 4, 0.5: 0.5, 7: 6}),
    ],
)
@pytest.mark.parametrize("sign", [1, -1])
def test_rounding_takes_ties_to_even_and_saturates(number, cases, sign):
    assert number.round_(sign * torch.tensor(list(cases))).tolist() == [sign * value for value in cases.values()]


@pytest.mark.parametrize(("number", "dtype"), [(E4M3, torch.float8_e4m3fn), (E5M2, torch.float8_e5m2)])
def test_rounding_equals_pytorchs_cast_at_every_bfloat16_value_and_its_neighbours(number, dtype):
    x = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.bfloat16).float()
    x = torch.cat([x, x.nextafter(2 * x), x.nextafter(0 * x)])
    expected = x.clamp(-number.largest, number.largest).to(dtype).float()
    torch.testing.assert_close(number.round_(x), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("quantise", "values", "scale_inv", "expected"),
    [
        (q.current_scaling, [7, 1.1, -0.3, 1e-5], 1 / 64, [7, 1.125, -0.3125, 0]),
        (QUANTISERS["current_e5m2"], [7, 1.1, -0.3, 1e-5], 1 / 8192, [7, 1, -0.3125, 0.078125 / 8192]),
        (q.block_scaling, [5, 1.1, 0.3], 1 / 64, [5, 1.125, 0.3125]),
        (q.mxfp8, [500, 1.1, 0.001], 2, [512, 1.125, 0]),
        (q.mxfp8, [448, 1.1], 1, [448, 1.125]),
    ],
)
def test_worked_fp8_values(quantise, values, scale_inv, expected):
    result = quantise(torch.tensor(values))
    assert result.values.tolist() == expected
    assert result.scale_inv.item() == scale_inv


def test_worked_nvfp4_values():
    x = torch.zeros(32)
    x[:4], x[16:19] = torch.tensor([10.5, 4, -1, 0.4]), torch.tensor([1, 0.3, 0.03])
    result = q.nvfp4(x)
    assert result.values[:4].tolist() == [10.5, 3.5, -0.875, 0]
    assert result.values[16:19].tolist() == [1.03125, 0.2578125, 0]
    assert result.scale_inv.tolist() == [[448 / 256, 44 / 256]]


def test_worked_delayed_values():
    scale = q.delayed_scale(torch.tensor(1.0), torch.tensor([7.0, 0]), E4M3)
    assert scale == 64
    assert q.with_scale(torch.tensor([14, 1.1]), scale, E4M3).values.tolist() == [7, 1.125]
    assert q.delayed_scale(scale, torch.tensor([14.0, 7]), E4M3) == 32


def test_a_delayed_scale_follows_the_largest_amax_of_its_history():
    assert q.delayed_scale(torch.tensor(1.0), torch.tensor([7.0, 14]), E4M3) == 32


@pytest.mark.parametrize("amax", [0, math.inf, math.nan])
def test_an_unusable_amax_leaves_the_delayed_scale_and_gives_a_fresh_scale_of_one(amax):
    x = torch.tensor([amax, 0.0])
    assert q.delayed_scale(torch.tensor(64.0), x, E4M3) == 64
    assert q.current_scaling(x).scale_inv == q.block_scaling(x).scale_inv == 1


def test_block_scales_of_zeros():
    assert q.mxfp8(torch.zeros(32)).scale_inv == 2.0**-127
    assert q.nvfp4(torch.zeros(16)).scale_inv == 0


def test_without_a_tensor_scale_nvfp4_zeroes_blocks_up_to_6_over_1024():
    x = torch.tensor([[6 / 1024], [6.1 / 1024]])
    assert q.nvfp4(x, tensor_scale=False).values.tolist() == [[0], [3 / 512]]


@every_quantiser
@pytest.mark.parametrize("flush_subnormals", [False, True])
def test_zeros_stay_zeros(quantise, flush_subnormals):
    torch.set_flush_denormal(flush_subnormals)
    try:
        result = quantise(torch.zeros(3, 40))
    finally:
        torch.set_flush_denormal(False)
    assert not result.values.any()
    assert result.scale_inv.isfinite().all()


@every_quantiser
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_a_non_finite_value_harms_no_other(quantise, bad):
    x = randn(3, 40)
    x[1, 5] = bad
    result = quantise(x)
    assert torch.equal(result.values.isnan(), x.isnan())
    assert not result.values.isinf().any()
    assert result.scale_inv.isfinite().all()


@every_quantiser
@pytest.mark.parametrize("size", [1e-44, 1e-38, 1e-30, 1e37])
def test_extreme_magnitudes_stay_finite(quantise, size):
    assert quantise(size * randn(3, 40)).values.isfinite().all()


@every_quantiser
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_any_shape_and_layout_is_kept_close_and_the_input_untouched(quantise, dtype):
    x = randn(2, 131, 37).to(dtype).mT
    before = x.clone()
    result = quantise(x)
    assert torch.equal(x, before)
    assert result.values.shape == x.shape
    assert 0.01 < (result.values - x).norm() / x.float().norm() < 0.2


def test_weights_have_square_blocks_so_both_matmuls_see_the_same_values():
    weight = randn(200, 130)
    for quantise, scales in ((q.block_scaling, (2, 2)), (q.nvfp4, (13, 9))):
        assert quantise(weight, square=True).scale_inv.shape == scales
        assert torch.equal(quantise(weight, square=True).values, quantise(weight.T, square=True).values.T)


def test_stochastic_rounding_is_unbiased_and_picks_only_neighbours():
    x = torch.tensor([0.1, -2.25, 5.5, 3.0]).repeat(20_000, 1)
    rounded = E2M1.round_(x.clone(), torch.Generator().manual_seed(0))
    assert [column.unique().tolist() for column in rounded.T] == [[0, 0.5], [-3, -2], [4, 6], [3]]
    torch.testing.assert_close(rounded.mean(0), x[0], atol=0.02, rtol=0)


def test_the_hadamard_rotation_cancels_in_a_product_and_spreads_an_outlier():
    a, b = randn(5, 37), randn(7, 37, seed=1)
    torch.testing.assert_close(q.random_hadamard(a) @ q.random_hadamard(b).T, a @ b.T)
    assert q.random_hadamard(4 * torch.eye(16)[:1]).abs().tolist() == [[1] * 16]


@pytest.mark.parametrize("seed", range(3))
class TestAgainstTorchao:
    @pytest.fixture
    def x(self, seed):
        pytest.importorskip("torchao", reason="torchao is not installed")
        return randn(64, 256, seed=seed) * 30.0 ** (seed - 1)

    @pytest.mark.parametrize(("number", "dtype"), [(E4M3, torch.float8_e4m3fn), (E5M2, torch.float8_e5m2)])
    def test_current_scaling(self, x, number, dtype):
        from torchao.float8.float8_utils import tensor_to_scale, to_fp8_saturated

        scale = tensor_to_scale(x, dtype)
        assert torch.equal(q.current_scaling(x, number).values, to_fp8_saturated(x * scale, dtype).float() / scale)

    def test_block_scaling(self, x):
        from torchao.float8.config import ScalingGranularity
        from torchao.float8.float8_utils import tensor_to_scale, to_fp8_saturated

        rows, dtype = x.view(-1, 128), torch.float8_e4m3fn
        scale = tensor_to_scale(
            rows,
            dtype,
            scaling_granularity=ScalingGranularity.AXISWISE,
            axiswise_dim=-1,
            round_scales_to_power_of_2=True,
        )
        assert torch.equal(
            q.block_scaling(x).values.view(-1, 128), to_fp8_saturated(rows * scale, dtype).float() / scale
        )

    @pytest.mark.parametrize(("number", "dtype"), [(E4M3, torch.float8_e4m3fn), (E5M2, torch.float8_e5m2)])
    def test_mxfp8(self, x, number, dtype):
        from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_dtype, to_mx

        scales, codes = to_mx(x, dtype, 32, ScaleCalculationMode.RCEIL)
        assert torch.equal(q.mxfp8(x, number).values, to_dtype(codes, scales, dtype, 32, torch.float32))

    def test_nvfp4(self, x):
        from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale

        theirs = NVFP4Tensor.to_nvfp4(x, per_tensor_scale=per_tensor_amax_to_scale(x.abs().max()))
        torch.testing.assert_close(q.nvfp4(x).values, theirs.dequantize(torch.float32), rtol=1e-6, atol=0)

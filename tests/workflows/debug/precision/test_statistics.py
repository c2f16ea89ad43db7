import json
import math
from functools import reduce

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.workflows.debug.precision.helpers import attach, one_layer, randn, step
from workflows.debug.precision import statistics
from workflows.debug.precision.statistics import BLOCKWISE_RANGE, PLAIN, Moments, measure
from workflows.runtime import quantisers

MX_STATS = ["mxfp8_underflows%", "mxfp8_mse", "mxfp8_scale_inv_min", "mxfp8_scale_inv_max", "mxfp8_scale_inv_std"]
NUMBERS = st.floats(-(2.0**100), 2.0**100, width=32) | st.sampled_from([0.0, 1e6, 1e6 + 1])


def merged(*groups):
    return reduce(Moments.merge, (piece.fetch() for group in groups for piece in measure(torch.tensor(group))))


def logging(folder, inputs, recipe=None, tensors=("activation",), **stats):
    model = one_layer(inputs)
    features = {name: {"tensors": list(tensors), "stats": names} for name, names in stats.items()}
    return attach(folder, model, recipe, **features), model


def test_two_constant_groups_have_the_spread_between_them():
    assert merged([0.0, 0.0], [10.0, 10.0]).std(correction=0) == 5


def test_a_single_number_has_no_spread():
    assert merged([3.0]).std(correction=0) == merged([3.0]).std(correction=1) == 0


def test_a_tensor_measured_in_pieces_gives_the_same_moments(monkeypatch):
    numbers = randn(100).tolist()
    whole = merged(numbers)
    monkeypatch.setattr(statistics, "PIECE", 7)
    assert merged(numbers) == pytest.approx(whole)


def test_merged_statistics_equal_those_of_the_concatenated_tensor(tmp_path):
    probe, model = logging(tmp_path, 3, LogTensorStats=list(PLAIN), LogFp8TensorStats=MX_STATS)
    matrices = st.lists(st.lists(NUMBERS, min_size=3, max_size=3), min_size=1, max_size=4)

    @settings(derandomize=True, deadline=None, database=None, max_examples=100)
    @given(st.lists(matrices, min_size=1, max_size=4))
    def check(microbatches):
        x = torch.tensor([row for matrix in microbatches for row in matrix])
        cast = quantisers.mxfp8(x)
        x, scales = x.double(), cast.scale_inv.double()
        expected = {
            "min": x.min(),
            "max": x.max(),
            "std": x.std(),
            "l1_norm": x.abs().sum(),
            "l2_norm": x.norm(),
            "cur_amax": x.abs().max(),
            "dynamic_range": (x.abs().max() / x[x != 0].abs().min()).log2() if x.any() else 0,
            "mxfp8_underflows%": 100 * ((cast.values == 0) & (x != 0)).double().mean(),
            "mxfp8_mse": (cast.values - x).square().mean(),
            "mxfp8_scale_inv_min": scales.min(),
            "mxfp8_scale_inv_max": scales.max(),
            "mxfp8_scale_inv_std": scales.std(correction=0),
        }
        figures = step(probe, model, *microbatches)
        assert figures.pop("activation_mean") == pytest.approx(x.mean().item(), abs=1e-14 * x.abs().max().item())
        assert figures == pytest.approx({f"activation_{k}": float(v) for k, v in expected.items()}, rel=1e-6, abs=0)

    check()


def test_one_scale_has_a_std_of_zero_and_two_have_the_population_std(tmp_path):
    probe, model = logging(tmp_path, 1, "fp8_current_scaling", LogFp8TensorStats=["scale_inv_std"])
    assert step(probe, model, [[448]]) == {"activation_scale_inv_std": 0}
    assert step(probe, model, [[448 * 2]], [[448 * 4]]) == {"activation_scale_inv_std": 1}


def test_worked_quantised_statistics(tmp_path):
    probe, model = logging(tmp_path, 5, "fp8_delayed_scaling", LogFp8TensorStats=["underflows%", "overflows%", "mse"])
    step(probe, model, [[7, 0, 0, 0, 0]])
    assert step(probe, model, [[14, 1.1, 1e-5, 0, 7]], number=2) == pytest.approx(
        {"activation_underflows%": 20, "activation_overflows%": 20, "activation_mse": (7**2 + 0.025**2) / 5}
    )


def test_nvfp4_scales_are_decoded_and_leave_out_padding(tmp_path):
    stats = ["scale_inv_min", "scale_inv_max", "scale_inv_std"]
    probe, model = logging(tmp_path, 17, "nvfp4", LogNvfp4TensorStats=stats)
    assert step(probe, model, [[10.5] + [0] * 15 + [1]]) == {
        "activation_nvfp4_scale_inv_min": 44 / 256,
        "activation_nvfp4_scale_inv_max": 448 / 256,
        "activation_nvfp4_scale_inv_std": 202 / 256,
    }


def test_columnwise_blocks_run_along_the_other_axis(tmp_path):
    probe, model = logging(tmp_path, 2, "mxfp8", LogFp8TensorStats=["underflows%", "underflows%_columnwise"])
    assert list(step(probe, model, [[500, 0.001], [500, 0.001]]).values()) == [50, 0]


def test_blockwise_dynamic_range(tmp_path):
    stats = [{BLOCKWISE_RANGE: {"block_size": 2, "dims": dims}} for dims in (1, 2)]
    probe, model = logging(tmp_path, 4, tensors=["activation", "output"], LogTensorStats=[*stats, BLOCKWISE_RANGE])
    model.fc.weight.data, model.fc.bias.data = torch.eye(4), torch.zeros(4)
    assert step(probe, model, [[1, 2, 0, 0], [16, 64, 0, 1024]]) == {
        f"activation_{BLOCKWISE_RANGE}_block_size_2_dims_1_max_over_orientations": 5,
        f"activation_{BLOCKWISE_RANGE}_block_size_2_dims_2_max_over_orientations": 6,
        f"activation_{BLOCKWISE_RANGE}_block_size_32_dims_1_max_over_orientations": 6,
        f"output_{BLOCKWISE_RANGE}_block_size_2_dims_1": 2,
        f"output_{BLOCKWISE_RANGE}_block_size_2_dims_2": 6,
        f"output_{BLOCKWISE_RANGE}_block_size_32_dims_1": 6,
    }


def test_all_zero_and_non_finite_tensors_give_defined_figures_in_valid_json(tmp_path):
    probe, model = logging(tmp_path, 2, LogTensorStats=[*PLAIN, BLOCKWISE_RANGE], LogFp8TensorStats=MX_STATS[:2])
    assert set(step(probe, model, [[0, 0]], [[0, 0]]).values()) == {0}

    for order in (1, -1):
        figures = step(probe, model, *[[[1, 2]], [[math.nan, 1]]][::order])
        assert figures.pop("activation_mxfp8_underflows%") == 0
        assert all(map(math.isnan, figures.values()))

        figures = step(probe, model, *[[[1, 2]], [[math.inf, 1]]][::order])
        assert (figures.pop("activation_min"), figures.pop("activation_mxfp8_underflows%")) == (1, 0)
        assert math.isnan(figures.pop("activation_std"))
        assert set(figures.values()) == {math.inf}

    lines = (tmp_path / "statistics.jsonl").read_text().splitlines()
    assert {json.loads(line, parse_constant=pytest.fail)["value"] for line in lines} == {0, 1, "NaN", "Infinity"}

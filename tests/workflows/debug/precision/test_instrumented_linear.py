"""The three matmuls of one layer, against their definitions."""

from functools import partial

import pytest
import torch

from tests.workflows.debug.precision.helpers import attach, one_layer, randn
from workflows.debug.precision.casts import TENSORS
from workflows.runtime import quantisers as q

X, GRADIENT = randn(150, 40, seed=3), randn(150, 24, seed=4)
WEIGHT, BIAS = (parameter.detach() for parameter in one_layer().parameters())


def values(quantise, **options):
    return lambda x: quantise(x, **options).values


E4M3, E5M2 = values(q.current_scaling), values(q.current_scaling, number=q.E5M2)
AT_ONE = partial(values, q.with_scale, scale=torch.tensor(1.0))


def run(folder, recipe=None, number=1, **features):
    """Returns output, dgrad and wgrad by name, and the figures."""
    model, x = one_layer(), X.view(2, 75, 40).clone().requires_grad_()
    probe = attach(folder, model, recipe, **features)
    probe.begin_step(number)
    output = model.fc(x)
    output.backward(GRADIENT.view(2, 75, 24))
    torch.testing.assert_close(model.fc.bias.grad, GRADIENT.sum(0))
    found = {"output": output.detach().flatten(0, 1), "dgrad": x.grad.flatten(0, 1), "wgrad": model.fc.weight.grad}
    return found, probe.end_step()


def expected(activation=torch.clone, weight=torch.clone, gradient=torch.clone):
    return {
        "output": activation(X) @ weight(WEIGHT).T + BIAS,
        "dgrad": gradient(GRADIENT) @ weight(WEIGHT.T).T,
        "wgrad": gradient(GRADIENT.T) @ activation(X.T).T,
    }


close = partial(torch.testing.assert_close, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize(
    ("recipe", "casts"),
    [
        ("fp8_current_scaling", (E4M3, E4M3, E5M2)),
        ("fp8_delayed_scaling", (AT_ONE(number=q.E4M3), AT_ONE(number=q.E4M3), AT_ONE(number=q.E5M2))),
        ("fp8_block_scaling", (values(q.block_scaling), values(q.block_scaling, square=True), values(q.block_scaling))),
        ("mxfp8", (values(q.mxfp8),) * 3),
    ],
)
def test_each_fp8_recipe_casts_along_the_contracted_axis(tmp_path, recipe, casts):
    close(run(tmp_path, recipe)[0], expected(*casts))


def test_nvfp4_rounds_gradients_stochastically_and_rotates_wgrads_inputs(tmp_path):
    runs = [run(tmp_path, "nvfp4", number)[0] for number in range(100)]
    assert not torch.equal(runs[0]["dgrad"], runs[1]["dgrad"])
    close(run(tmp_path, "nvfp4", number=1)[0], runs[1], rtol=0, atol=0)

    weight = q.nvfp4(WEIGHT, square=True).values
    close(runs[0]["output"], q.nvfp4(X).values @ weight.T + BIAS)
    unbiased = {
        "dgrad": GRADIENT @ weight,
        "wgrad": q.random_hadamard(GRADIENT.T) @ q.nvfp4(q.random_hadamard(X.T)).values.T,
    }
    for name, mean in unbiased.items():
        assert (runs[0][name] - mean).norm() / mean.norm() > 0.1
        assert (torch.stack([found[name] for found in runs]).mean(0) - mean).norm() / mean.norm() < 0.03

    model = one_layer()
    attach(tmp_path, model, "nvfp4")
    state = torch.get_rng_state()
    model.fc(X).backward(GRADIENT)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("name", ["DisableFP8GEMM", "DisableQuantizationGEMM"])
def test_a_disabled_gemm_runs_in_high_precision(tmp_path, name):
    found, _ = run(tmp_path, "fp8_current_scaling", **{name: {"gemms": ["dgrad"]}})
    close(found, expected(E4M3, E4M3, E5M2) | {"dgrad": expected()["dgrad"]})


@pytest.mark.parametrize("name", ["DisableFP8Layer", "DisableQuantizationLayer"])
def test_a_disabled_layer_is_the_stock_layer(tmp_path, name):
    model = one_layer()
    attach(tmp_path, model, "nvfp4", **{name: {}})
    assert "forward" not in vars(model.fc)


def test_fake_quant_casts_the_named_tensors_and_takes_their_gemm_out_of_the_recipe(tmp_path):
    gemms = [
        {"gemm": "fprop", "tensors_struct": [{"tensor": "weight"}, {"tensor": "output", "quant_format": "FP8E5M2"}]},
        {"gemm": "wgrad", "tensors": ["activation"], "quant_format": "MXFP8E5M2"},
    ]
    found, _ = run(tmp_path, "fp8_current_scaling", FakeQuant={"quant_format": "FP8E4M3", "gemms_struct": gemms})
    close(found["output"], E5M2(torch.addmm(BIAS, X, E4M3(WEIGHT).T)))
    close(found["dgrad"], expected(E4M3, E4M3, E5M2)["dgrad"])
    close(found["wgrad"], expected(activation=values(q.mxfp8, number=q.E5M2))["wgrad"])


def test_per_tensor_scaling_replaces_the_delayed_scale_of_the_named_tensors(tmp_path):
    feature = {"gemms": ["dgrad"], "tensors": ["weight", "activation"]}
    found, _ = run(tmp_path, "fp8_delayed_scaling", PerTensorScaling=feature)
    forward, backward = AT_ONE(number=q.E4M3), AT_ONE(number=q.E5M2)
    close(found, expected(forward, forward, backward) | {"dgrad": expected(forward, E4M3, backward)["dgrad"]})


@pytest.mark.parametrize("recipe", [None, "mxfp8"])
def test_all_six_tensors_are_logged_before_quantisation(tmp_path, recipe):
    found, figures = run(tmp_path, recipe, LogTensorStats={"tensors": list(TENSORS), "stats": ["l2_norm"]})
    tensors = found | {"activation": X, "weight": WEIGHT, "gradient": GRADIENT}
    assert figures == pytest.approx({f"debug/fc_{name}_l2_norm": x.norm().item() for name, x in tensors.items()})


@pytest.mark.parametrize("recipe", [None, "fp8_delayed_scaling", "nvfp4"])
@pytest.mark.parametrize("shape", [(40,), (0, 40), (2, 0, 40), (1, 2, 3, 40)])
def test_any_shape_of_input_works(tmp_path, recipe, shape):
    model, x = one_layer(), torch.ones(shape, requires_grad=True)
    attach(tmp_path, model, recipe, LogTensorStats={"tensors": list(TENSORS), "stats": ["max"]}).begin_step(1)
    output = model.fc(x)
    output.sum().backward()
    assert (output.shape, x.grad.shape) == ((*shape[:-1], 24), shape)

import numpy as np
import pytest
import torch

from helpers import make_seasonal_series, make_tiny_checkpoint
from icf import Forecaster
from icf.model.linear import Projection
from icf.model.quantization import FrozenProjection, Int8Projection, get_fastest_precision, supports_int8


def test_a_cpu_without_bfloat16_gets_float32(monkeypatch, tiny_forecaster):
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    fallback = Forecaster(tiny_forecaster.checkpoint, device="cpu")
    assert fallback.precision == "float32"
    np.testing.assert_allclose(
        fallback.predict(make_seasonal_series(), 6).median,
        tiny_forecaster.predict(make_seasonal_series(), 6).median,
        rtol=1e-4,
    )
    with pytest.raises(ValueError, match="AVX2"):
        Forecaster(tiny_forecaster.checkpoint, device="cpu", precision="int8")


@pytest.mark.parametrize("precision", ["bfloat16", "int8"])
def test_lower_precision_stays_close(precision, tiny_forecaster):
    if precision == "int8" and not supports_int8(torch.device("cpu")):
        pytest.skip("no AVX2")
    quantized = Forecaster(tiny_forecaster.checkpoint, device="cpu", precision=precision)
    difference = (
        quantized.predict(make_seasonal_series(), 12, None).median
        - tiny_forecaster.predict(make_seasonal_series(), 12, None).median
    )
    assert 0 < np.abs(difference).mean() < 0.02 * np.std(make_seasonal_series(), axis=1).mean()


@pytest.mark.skipif(not supports_int8(torch.device("cpu")), reason="no AVX2")
def test_int8_is_the_default_only_where_it_was_measured(tiny_forecaster, cross_layer_forecaster):
    assert Forecaster(tiny_forecaster.checkpoint, device="cpu").precision == "int8"
    for other in (
        tiny_forecaster.checkpoint.drop_base(),
        cross_layer_forecaster.checkpoint,
        make_tiny_checkpoint(in_context=None),
    ):
        assert Forecaster(other, device="cpu").precision != "int8"


def test_apples_gpu_gets_float32_whatever_the_cpu_has():
    assert get_fastest_precision(torch.device("mps")) == "float32"


@pytest.mark.skipif(not supports_int8(torch.device("cpu")), reason="no AVX2")
@pytest.mark.parametrize("norm", [False, True])
def test_int8_is_accurate_across_channel_and_token_scales(norm):
    torch.manual_seed(0)
    sizes, source = torch.tensor([1e3, *[1] * 255]), Projection(256, 64, norm=norm).requires_grad_(False)
    source.weight /= sizes
    x = torch.randn(50, 256) * sizes * torch.logspace(-2, 3, 50)[:, None]
    errors = Int8Projection(source, torch.randn(100, 256) * sizes)(x) - source(x)
    assert (errors.norm(dim=1) / source(x).norm(dim=1)).max() < 0.05


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("fused", [False, True])
def test_a_prepacked_projection_equals_the_plain_one(dtype, fused):
    torch.manual_seed(0)
    source, x = Projection(64, 48, norm=fused, silu=fused, bias=fused).requires_grad_(False), torch.randn(3, 7, 64)
    tolerance = 1e-5 if dtype == torch.float32 else 0.03
    torch.testing.assert_close(FrozenProjection(source, dtype)(x).float(), source(x), rtol=0, atol=tolerance)

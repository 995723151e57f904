"""Conversion of a model's linear layers to bfloat16, int8 or prepacked float32 for inference.

PyTorch has no public call for oneDNN's prepacked or int8 products. Only `FrozenProjection` and `Int8Projection` use the
private operators, and tests/model/test_quantization.py compares each with a plain linear layer.
"""

from collections.abc import Callable
from functools import partial
from typing import cast, get_args

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from icf.core.options import Precision
from icf.model.decoder import ForecastModel, Tokens
from icf.model.linear import Projection, inverse_rms

ModuleSetter = Callable[[nn.Module], None]  # replaces a submodule with its argument


def get_fastest_precision(device: torch.device) -> Precision:
    """Return bfloat16 where the hardware supports it, and otherwise float32: emulated bfloat16 is slower.

    ARM and Apple's GPU get float32, which all of them run natively.
    """
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = any(_has_onednn(device, name) for name in ("avx512_bf16", "amx_bf16"))
    return "bfloat16" if native else "float32"


def get_default_precision(model: ForecastModel) -> Precision:
    """int8 is the default only where its error is measured: TimesFM without cross-example layers, under a network."""
    config = model.config
    use_int8 = (config.fuses_zero_shot_base or (config.decoder and config.network)) and supports_int8(model.device)
    return "int8" if use_int8 else get_fastest_precision(model.device)


@torch.no_grad()
def freeze_model(model: ForecastModel, precision: Precision, calibration: Callable[[], Tokens]) -> ForecastModel:
    """Merge LoRA and pack the weights for inference. The model cannot be trained afterwards."""
    if precision not in get_args(Precision):
        raise ValueError(f"precision must be one of {', '.join(get_args(Precision))}, not {precision!r}.")
    if precision == "int8":
        if not supports_int8(model.device):
            raise ValueError("int8 needs an x86 CPU with AVX2 instructions. Leave precision at its default.")
        if model.decoder:
            tokens = calibration()
            _replace_projections(model.decoder.layers, _CalibratingProjection)
            model.decoder(tokens, model.decoder.build_target_scopes(tokens))
        precision = get_fastest_precision(model.device)
    dtype = torch.float32 if precision == "float32" else torch.bfloat16
    _replace_projections(model, lambda source, _: FrozenProjection(source, dtype))
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()  # releases the base's memory-mapped file
    return model.requires_grad_(False).eval()


def _replace_projections(model: nn.Module, make: Callable[[Projection, ModuleSetter], nn.Module]) -> None:
    for name in [name for name, module in model.named_modules() if isinstance(module, Projection)]:
        set_module = partial(model.set_submodule, name)
        set_module(make(cast(Projection, model.get_submodule(name)), set_module))


class _CalibratingProjection(nn.Module):
    """Replaces itself with an `Int8Projection` that is calibrated on its first input.

    Calibration is thus one short pass in int8, and the float32 weights are never all in memory.
    """

    def __init__(self, source: Projection, set_module: ModuleSetter) -> None:
        super().__init__()
        self.fit, self.set_module = partial(Int8Projection, source), set_module

    def forward(self, x: Tensor) -> Tensor:
        self.set_module(frozen := self.fit(x))
        return frozen(x)


class FrozenProjection(nn.Module):
    """On x86, the weights are packed into oneDNN's layout once instead of on every call."""

    def __init__(self, source: Projection, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype, self.norm, self.silu = dtype, source.norm, source.silu
        self.weight = source.merge_weights().to(dtype)
        self.bias = None if source.bias is None else source.bias.to(dtype, copy=True)
        device = self.weight.device
        self.prepacked = _has_onednn(device, "avx2") and (
            dtype == torch.float32 or get_fastest_precision(device) == "bfloat16"
        )
        if self.prepacked:
            self.weight = torch.ops.mkldnn._reorder_linear_weight(self.weight, 256)

    def forward(self, x: Tensor) -> Tensor:
        x = (x * inverse_rms(x) if self.norm else x).to(self.dtype)
        if self.prepacked:
            activation = "swish" if self.silu else "none"
            return torch.ops.mkldnn._linear_pointwise(x, self.weight, self.bias, activation, [], "")
        y = F.linear(x, self.weight, self.bias)
        return F.silu(y) if self.silu else y


class Int8Projection(nn.Module):
    """Weights have a scale for each output channel, and inputs one for each token.

    A few input channels are far larger than the rest. Their magnitudes in `sample` move part of that range into the
    weights.
    """

    def __init__(self, source: Projection, sample: Tensor) -> None:
        super().__init__()
        self.norm, self.silu, weight = source.norm, source.silu, source.merge_weights()
        magnitudes = (sample * inverse_rms(sample) if self.norm else sample).square().square().mean(0) ** 0.25
        # The added mean guards against a channel that is small only in the sample.
        smoothing = (
            (magnitudes + 0.2 * magnitudes.mean() + 1e-6) / (weight[::7].square().mean(0).sqrt() + 1e-9)
        ).sqrt()
        self.input_scale = 1 / smoothing
        # Without VNNI, two products are summed in 16 bits, which only 7-bit weights cannot overflow.
        has_vnni = any(_has_onednn(weight.device, name) for name in ("avx512_vnni", "avx_vnni"))
        self.weight_scale = _compute_row_max_abs(weight.mul_(smoothing))[:, 0] / (127 if has_vnni else 63)
        self.zero_points = torch.zeros(len(weight), dtype=torch.int64)
        quantized = weight.mul_(1 / self.weight_scale[:, None]).round_().to(torch.int8)
        self.weight = torch.ops.onednn.qlinear_prepack(quantized, [256, weight.shape[1]])

    def forward(self, x: Tensor) -> Tensor:
        scaled = x * self.input_scale
        token_scale = _compute_row_max_abs(scaled) / 127
        # The cast truncates, so 0.5 is added to the zero point.
        quantized = scaled.mul_(1 / token_scale).add_(128.5).to(torch.int16).to(torch.uint8)
        weights = self.weight, self.weight_scale, self.zero_points
        y = torch.ops.onednn.qlinear_pointwise(
            quantized, 1.0, 128, *weights, None, 1.0, 0, torch.float32, "none", [], ""
        )
        y.mul_(token_scale * inverse_rms(x) if self.norm else token_scale)
        return F.silu(y, inplace=True) if self.silu else y


def _compute_row_max_abs(rows: Tensor) -> Tensor:
    return torch.maximum(rows.amax(1, keepdim=True), -rows.amin(1, keepdim=True)).clamp_(min=1e-12)


def supports_int8(device: torch.device) -> bool:
    return _has_onednn(device, "avx2")


def _has_onednn(device: torch.device, instructions: str) -> bool:
    on_cpu = device.type == "cpu" and torch.backends.mkldnn.is_available()
    return on_cpu and bool(torch.cpu.get_capabilities().get(instructions))

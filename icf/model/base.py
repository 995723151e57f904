"""Locating the TimesFM 2.5 weights, and converting them to the names and layout of `Decoder`."""

import hashlib
import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange
from safetensors import SafetensorError, safe_open
from torch import Tensor

from icf.model.config import DecoderConfig

BASE = "google/timesfm-2.5-200m-pytorch"
# The hub's weights have been overwritten before, and the checkpoints match only this revision.
REVISION = "1d952420fba87f3c6dee4f240de0f1a0fbc790e3"
WEIGHTS_FILE = "model.safetensors"
NOT_A_MODEL = f"is neither a checkpoint directory nor TimesFM 2.5 ({BASE})"
_DOWNLOAD = f"hf download {BASE} --revision {REVISION}"
_NO_DOWNLOAD = 'The small model needs no download: pass --size small (size="small" in Python).'
_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_MLPS = {"embed": "tokenizer", "point_head": "output_projection_point", "spread_head": "output_projection_quantiles"}
_MLP_PARTS = {"hidden": "hidden_layer", "output": "output_layer", "skip": "residual_layer"}
_LAYER_PARTS = {
    "mix.weight": "attn.out.weight",
    "expand.weight": "ff0.weight",
    "contract.weight": "ff1.weight",
    "qkv.gain": "pre_attn_ln.scale",
    "after_attention": "post_attn_ln.scale",
    "expand.gain": "pre_ff_ln.scale",
    "after_feed_forward": "post_ff_ln.scale",
}


def locate_weights(source: str | Path) -> Path:
    """Return the weights file of a local directory or a hub model. A cached file is used without a network request."""
    if Path(source).is_dir():
        return Path(source) / WEIGHTS_FILE
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    repository, revision = str(source), REVISION if source == BASE else None
    try:
        cached = try_to_load_from_cache(repository, WEIGHTS_FILE, revision=revision)
        return Path(cached if isinstance(cached, str) else hf_hub_download(repository, WEIGHTS_FILE, revision=revision))
    except Exception as error:  # the client raises those of its HTTP and Xet libraries, which share no other base class
        cause = error.strerror if isinstance(error, OSError) and error.strerror else type(error).__name__
        if source != BASE:
            raise ValueError(
                f"{source} {NOT_A_MODEL}: no such directory exists, and the Hugging Face hub gave {cause}. "
                f"{_NO_DOWNLOAD}"
            ) from error
        raise ValueError(
            f"{source} could not be downloaded from the Hugging Face hub ({cause}). Try again, or run `{_DOWNLOAD}` on "
            f"another machine, copy the directory that it prints, and set ICF_BASE to it. {_NO_DOWNLOAD}"
        ) from error


class MappedWeights(Mapping[str, Tensor]):
    """The base's tensors. Each look-up memory-maps one, which is resident only from its first use until it is freed.

    safetensors maps the whole file at once, so every float32 tensor would stay resident beside its packed copy.
    """

    def __init__(self, path: Path) -> None:
        try:
            with safe_open(path, "numpy"), path.open("rb") as file:  # safe_open validates the header
                self._entries = json.loads(file.read(int.from_bytes(file.read(8), "little")))
                self._path, self._start = path, file.tell()
        except (OSError, SafetensorError) as error:
            raise ValueError(
                f"Cannot read the weights in {path}: {error}. Run `{_DOWNLOAD} --force-download`. {_NO_DOWNLOAD}"
            ) from None
        self._entries.pop("__metadata__", None)
        if unsupported := [name for name, entry in self._entries.items() if entry["dtype"] not in _DTYPES]:
            raise ValueError(f"{path} {NOT_A_MODEL}: its tensor {unsupported[0]} is not floating-point.")

    def __getitem__(self, name: str) -> Tensor:
        entry = self._entries[name]
        start, stop = entry["data_offsets"]
        mapped = np.memmap(self._path, mode="c", offset=self._start + start, shape=stop - start)
        # Each mapping holds a file descriptor, so small tensors are copied.
        data = torch.from_numpy(mapped if len(mapped) > 1 << 20 else mapped.copy())
        return data.view(_DTYPES[entry["dtype"]]).view(entry["shape"])

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)


def compute_fingerprint(tensors: Mapping[str, Tensor]) -> str:
    """Hash each row's wrapping integer sum, which is much faster than hashing every byte."""
    digest = hashlib.sha256()
    for name in sorted(tensors):
        sums = tensors[name].float().view(torch.int32).sum(-1, dtype=torch.int32)
        digest.update(name.encode() + sums.numpy().tobytes())
    return digest.hexdigest()


def convert_weights(weights: Mapping[str, Tensor], config: DecoderConfig, origin: str) -> dict[str, Tensor]:
    """Return the state dict of `Decoder`. Missing or unknown tensors are an error. Some are modified in place."""
    remaining = set(weights)

    def pop_tensor(name: str) -> Tensor:
        if name not in remaining:
            raise ValueError(f"{origin} {NOT_A_MODEL}: it lacks the tensor {name}.")
        remaining.remove(name)
        return weights[name].float()

    state = {}
    for target, source in _MLPS.items():
        for part, source_part in _MLP_PARTS.items():
            for kind in ("weight", "bias") if target == "embed" else ("weight",):
                name = "hidden.0" if (target, part) == ("embed", "hidden") else part
                state[f"{target}.{name}.{kind}"] = pop_tensor(f"{source}.{source_part}.{kind}")
    head_width = config.width // config.heads
    paired = rearrange(torch.arange(head_width), "(half d) -> (d half)", half=2)
    rows = torch.arange(3 * config.width).view(3, config.heads, head_width)
    rows[:2] = rows[:2, :, paired]
    for index in range(config.layers):
        target, source = f"layers.{index}.", f"stacked_xf.{index}."
        state |= {target + part: pop_tensor(source + name) for part, name in _LAYER_PARTS.items()}
        qkv = pop_tensor(source + "attn.qkv_proj.weight")
        query, key, learned = (
            pop_tensor(source + f"attn.{name}")
            for name in ("query_ln.scale", "key_ln.scale", "per_dim_scale.per_dim_scale")
        )
        if len(qkv) != rows.numel() or not query.shape == key.shape == learned.shape == paired.shape:
            raise ValueError(f"{origin} {NOT_A_MODEL}: {source}attn has the wrong shape.")
        scale = query * key * F.softplus(learned) / math.log(2) / math.sqrt(head_width)
        # In place: a mapping's memory returns to the system when it is freed, and a copy's may not.
        qkv[: 2 * config.width] = qkv[rows[:2].flatten()]
        state[target + "qkv.weight"] = qkv
        state[target + "score_scale"] = scale[paired]
    if remaining:
        raise ValueError(f"{origin} {NOT_A_MODEL}: it has the unknown tensor {min(remaining)}.")
    return {f"decoder.{name}": tensor for name, tensor in state.items()}

"""A function for `transform` that folds a PEFT LoRA adapter into its base model."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tensorquay import errors
from tensorquay.checkpoint.merging import Tensors, cast, working_dtype
from tensorquay.checkpoint.narrowing import narrow
from tensorquay.filesystems import uris
from tensorquay.formats import targets
from tensorquay.formats.dtypes import DType, is_floating
from tensorquay.plugins.registry import get_filesystem
from tensorquay.text import listing, quote, summary

_CONFIG_NAME = "adapter_config.json"
_WEIGHT_NAMES = ("adapter_model.safetensors", "adapter_model.bin")
_MAX_CONFIG_SIZE = 16 << 20
_FACTOR = re.compile(r"(.+)\.lora_(?:(embedding_)([AB])|([AB])\.weight)")

# With these the merged weight is not base + scale * B @ A. PEFT keeps adding such variants, and
# switches each on by a setting named like the ones here, so unknown ones are refused too.
_VARIANT = re.compile(
    r"use_(?!rslora$).*|(?!(runtime|eva|megatron)_config$).*_config|lora_bias|layer_replication"
    r"|target_parameters|trainable_token_indices|alora_invocation_tokens"
)
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal")  # the others change the base too


@dataclass(frozen=True)
class Adapter:
    """Where an adapter's tensors are, and what its configuration says about them."""

    weights_uri: str
    alpha: float
    alpha_pattern: Mapping[re.Pattern[str], float]
    rank_stabilised: bool
    fan_in_fan_out: bool

    def merge(self, base: Tensors, adapter: Tensors, dtype: DType | None) -> Tensors:
        """`base`, with each update added and each tensor that was trained whole replaced."""
        factors: dict[tuple[str, bool], dict[str, Any]] = {}
        merged, problems = cast(base, dtype), []
        base = dict(base)

        def find(name: str) -> str | None:
            # Many published checkpoints omit the outermost module, such as "transformer".
            found = next((n for n in (name, name.partition(".")[2]) if n in base), None)
            if found is None:
                problems.append(f"the base has no {quote(name)}")
            elif _is_quantised(base[found].dtype) and name.endswith(".weight"):
                problems.append(f"{quote(found)} is quantised, as {base[found].dtype}")
                return None
            return found

        for stored, tensor in adapter.items():
            name = stored.removeprefix("base_model.model.").replace(".base_layer.", ".")
            if match := _FACTOR.fullmatch(name):
                factors.setdefault((match[1], bool(match[2])), {})[match[3] or match[4]] = tensor
            elif target := find(name):
                # A resized embedding may be larger than the base's; anything else must fit.
                if tensor.shape != base[target].shape and (
                    len(tensor.shape) != 2 or tensor.shape[1:] != base[target].shape[1:]
                ):
                    problems.append(f"{quote(target)} is {_shapes(base[target], tensor)}")
                base[target] = narrow(target, tensor, base[target].dtype)
                merged[target] = narrow(target, tensor, merged[target].dtype)
        for (module, embedding), pair in factors.items():
            if not (target := find(f"{module}.weight")):
                continue
            weight = base[target]
            update = self._update(module, weight, pair, embedding)
            if isinstance(update, str):
                problems.append(update)
            else:
                total = weight.astype(update.dtype) + update
                merged[target] = narrow(target, total, merged[target].dtype)
        if not factors:
            problems.append(f"it has no lora_A and lora_B tensors, only {listing(adapter, 3)}")
        if problems:
            raise errors.InvalidArgumentError(
                f"{self.weights_uri} does not fit the base model: {summary(problems, 10)}"
            )
        return merged

    def _update(self, module: str, weight: Any, pair: Mapping[str, Any], embedding: bool) -> Any:
        """What to add to `weight`, or else a phrase that says why the factors do not fit it."""
        if len(pair) < 2 or any(len(factor.shape) < 2 for factor in pair.values()):
            return f"{quote(module)} needs two matrices, lora_A and lora_B"
        working = working_dtype(weight, *pair.values())
        # A convolution's factors have its kernel's axes at the end.
        a, b = (
            factor.astype(working).reshape((factor.shape[0], math.prod(factor.shape[1:])))
            for factor in (pair["A"], pair["B"])
        )
        rank, shape = a.shape[0], (b.shape[0], *pair["A"].shape[1:])
        # PEFT records one fan_in_fan_out for all layers, so it only settles square ones.
        transposed = embedding or (
            len(shape) == 2
            and weight.shape == shape[::-1]
            and (self.fan_in_fan_out or weight.shape != shape)
        )
        if not rank or b.shape[1] != rank or weight.shape != (shape[::-1] if transposed else shape):
            return f"{quote(module)} is {list(weight.shape)}, its factors {_shapes(*pair.values())}"
        scale = self._alpha(module) / (math.sqrt(rank) if self.rank_stabilised else rank)
        return ((a.T @ b.T) if transposed else (b @ a).reshape(shape)) * scale

    def _alpha(self, module: str) -> float:
        for pattern, alpha in self.alpha_pattern.items():
            if pattern.match(module):
                return alpha
        return self.alpha


def open_adapter(uri: str) -> Adapter:
    """Reads the configuration of the adapter in a directory, or beside a file of weights."""
    filesystem = get_filesystem(uri)
    if targets.holds_file(filesystem, uri):
        directory, candidates = uris.parent(uri), [uri]
    else:
        directory, candidates = uri, [uris.join(uri, name) for name in _WEIGHT_NAMES]
    config_uri = uris.join(directory, _CONFIG_NAME)
    with filesystem.open_read(config_uri) as file:
        if file.size > _MAX_CONFIG_SIZE:
            raise errors.InvalidArgumentError(f"{config_uri} is over {_MAX_CONFIG_SIZE} bytes")
        text = file.read(0, file.size)
    weights_uri = next((u for u in candidates if targets.holds_file(filesystem, u)), candidates[0])
    try:
        config = json.loads(text)
        _require_plain_lora(config_uri, config)
        alphas = {
            re.compile(rf"(.*\.)?({pattern})$"): _number(alpha)
            for pattern, alpha in (config.get("alpha_pattern") or {}).items()
        }
        flags = (bool(config.get(name)) for name in ("use_rslora", "fan_in_fan_out"))
        return Adapter(weights_uri, _number(config.get("lora_alpha")), alphas, *flags)
    except (ValueError, OverflowError, AttributeError, RecursionError, re.error) as cause:
        raise errors.InvalidArgumentError(
            f"{config_uri} is not the configuration of a LoRA adapter: {cause}"
        ) from None


def _require_plain_lora(uri: str, config: Mapping[str, Any]) -> None:
    found = [quote(name) for name, value in config.items() if value and _VARIANT.fullmatch(name)]
    if config.get("peft_type", "LORA") != "LORA":
        found.append(f"peft_type {quote(config['peft_type'])}")
    if config.get("init_lora_weights", True) not in _PLAIN_INITS:
        found.append(f"init_lora_weights {quote(config['init_lora_weights'])}")
    if found:
        raise errors.UnimplementedError(
            f"{uri} sets {', '.join(found)}; only plain and rank-stabilised LoRA are merged here, "
            "so use PEFT's merge_and_unload"
        )


def _is_quantised(dtype: DType) -> bool:
    """Such weights, float8 ones too, mean nothing without scales that are stored beside them."""
    return dtype.itemsize == 1 or not is_floating(dtype)


def _number(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value):
        raise ValueError(f"lora_alpha must be a number, not {quote(value)}")
    return float(value)


def _shapes(*tensors: Any) -> str:
    return " and ".join(str(list(tensor.shape)) for tensor in tensors)

"""Our attention for the models of Hugging Face's `transformers`. Importing this imports that and torch."""

from __future__ import annotations

import math
import sys
from typing import Any

import torch
import transformers
from transformers.masking_utils import sdpa_mask

import cudalang as cl
from cudalang import kernels

_REFUSED = {"position_bias": "a position bias", "s_aux": "attention sinks"}


def register() -> None:
    """Let models be made with `attn_implementation="cudalang"`."""
    transformers.AttentionInterface.register("cudalang", _attend)
    transformers.AttentionMaskInterface.register("cudalang", _mask)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_supported(module_name: str) -> bool:
    """Whether the models of a module call the registered function, and mean by a mask what "sdpa" does.

    transformers lets any model take any registered name, and the others would misread its mask.
    """
    names = getattr(sys.modules.get(module_name.replace(".configuration_", ".modeling_")), "__dict__", {})
    classes: list[Any] = [each for each in names.values() if isinstance(each, type)]
    models = [each for each in classes if transformers.PreTrainedModel in each.__mro__[1:]]
    is_declared = any(each._supports_sdpa or each._supports_attention_backend for each in models)
    return not models or (is_declared and "ALL_ATTENTION_FUNCTIONS" in names)


def _check_model(part: Any) -> None:
    if not _is_supported(type(part).__module__):
        raise cl.UnsupportedFeatureError(
            f"the model of {type(part).__name__} cannot use a registered attention", 'Use "eager" or "sdpa".'
        )


def _mask(*arguments: Any, **options: Any) -> Any:
    """It holds any window and padding, and is None where `causal` says it all."""
    _check_model(options.get("config"))
    return sdpa_mask(*arguments, **options)


def _attend(
    module: Any,
    query: Any,
    key: Any,
    value: Any,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[Any, None]:
    _check_model(module)
    if query.dtype == torch.float32 and not torch.is_autocast_enabled(query.device.type):
        raise cl.TypeCheckingError(
            "attention cannot take float32", "Load the model with dtype=torch.bfloat16."
        )
    if attention_mask is not None and attention_mask.requires_grad:
        raise cl.UnsupportedFeatureError("attention has no gradient for its mask", 'Use "sdpa" to train it.')
    if dropout:
        raise cl.UnsupportedFeatureError("attention has no dropout", "Set the model's to 0, or call eval().")
    for name, feature in _REFUSED.items():
        if others.get(name) is not None:
            raise cl.UnsupportedFeatureError(f"attention cannot take {feature} from transformers")
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    score_mod: Any = None if softcap is None else _capped
    arguments: tuple[Any, ...] = () if softcap is None else (softcap,)
    if attention_mask is not None:
        mask = attention_mask[..., : key.shape[2]].expand(*query.shape[:3], key.shape[2])
        score_mod, arguments = _masked, (mask, *arguments)
    # One query is the last of its sequence, and sees every key.
    causal = bool(causal and attention_mask is None and query.shape[2] > 1)
    out = kernels.attention(
        query, key, value, causal, scale=scaling, score_mod=score_mod, score_args=arguments
    )
    return out.transpose(1, 2).contiguous(), None


def _capped(score: Any, batch: Any, head: Any, query: Any, key: Any, cap: Any) -> Any:
    return cap * cl.tanh(score / cap)


def _masked(score: Any, batch: Any, head: Any, query: Any, key: Any, mask: Any, *cap: Any) -> Any:
    score = _capped(score, batch, head, query, key, *cap) if cap else score
    entry = mask[batch, head, query, key]
    return cl.where(entry, score, -math.inf) if mask.dtype is cl.bool_ else score + cl.float32(entry)

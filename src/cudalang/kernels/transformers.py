"""Our attention for the models of Hugging Face's `transformers`. Importing this imports that and torch."""

from __future__ import annotations

import math
from typing import Any

import transformers
from transformers.masking_utils import sdpa_mask

import cudalang as cl
from cudalang import kernels

_REFUSED = {"position_bias": "a position bias", "s_aux": "attention sinks"}


def register() -> None:
    """Let models be made with `attn_implementation="cudalang"`."""
    transformers.AttentionInterface.register("cudalang", _attend)
    # These masks hold any window and padding, and are left out where `causal` says it all.
    transformers.AttentionMaskInterface.register("cudalang", sdpa_mask)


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
    score, entry = (
        _capped(score, batch, head, query, key, *cap) if cap else score,
        mask[batch, head, query, key],
    )
    return cl.where(entry, score, -math.inf) if mask.dtype is cl.bool_ else score + cl.float32(entry)

"""What the library's operators share."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from cudalang.interop.torch_gradients import refuse_lost_derivatives, register_backward
from cudalang.interop.torch_operator import add_to_cache_key
from cudalang.version import VERSION


def operator(
    run: Callable[..., Any], backward: Callable[..., Any] | None = None
) -> Callable[[Callable[..., Any]], Any]:
    """Return a decorator that makes an annotated shape function the operator `cudalang::name`.

    `run` takes the same inputs, checks them, and allocates and fills the outputs. The shape function stands
    in for it on tensors without data. `backward` is as for `cl.torch_op`.
    """

    def decorate(shapes: Callable[..., Any]) -> Any:
        signature, name = inspect.signature(shapes, eval_str=True), f"cudalang::{shapes.__name__.lstrip('_')}"
        body: Any = functools.wraps(shapes)(lambda *inputs: run(*inputs))
        body.__signature__ = signature
        result = torch.library.custom_op(name, body, mutates_args=())
        result.register_fake(shapes)
        refuse_lost_derivatives(result)
        if backward is not None:
            register_backward(result, backward, list(signature.parameters))
        add_to_cache_key(torch.compiler.config, (name, VERSION), [shapes, backward])
        return result

    return decorate


def autocast(*tensors: Any) -> list[Any]:
    """Round operands as autocast does those of torch's own products. None stays None."""
    return [each.to(_autocast_type(each)) if isinstance(each, torch.Tensor) else each for each in tensors]


def _autocast_type(tensor: torch.Tensor) -> torch.dtype:
    device, is_eligible = tensor.device.type, tensor.dtype in (torch.float32, torch.float16, torch.bfloat16)
    is_on = is_eligible and not tensor.is_meta and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_on else tensor.dtype


def row_major_like(tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    """For a shape function: what `cl.empty_like` allocates."""
    return tensor.new_empty(tensor.shape, dtype=dtype)

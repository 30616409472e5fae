"""The operator of `cross_entropy`."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor

from cudalang.errors import UnsupportedFeatureError
from cudalang.interop.torch_operator import add_to_cache_key
from cudalang.kernels.operators.defining import checked, operator, row_major_like
from cudalang.kernels.rows.cross_entropy import RECORD, cross_entropy_gradient, losses_and_records
from cudalang.runtime.tracers import active_tracer


@operator(cross_entropy_gradient)
def _cross_entropy_backward(incoming: Tensor, logits: Tensor, records: Tensor) -> Tensor:
    return row_major_like(logits)


@operator(losses_and_records)
def _cross_entropy(
    logits: Tensor, targets: Tensor, ignore_index: int, reduction: str
) -> tuple[Tensor, Tensor]:
    losses = logits.new_empty(targets.shape if reduction == "none" else (), dtype=torch.float32)
    return losses, logits.new_empty(targets.numel() + 1, RECORD, dtype=torch.int32)


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.set_materialize_grads(False)  # or torch fills a gradient for the records with zeros
    ctx.has_hooks = torch._C._autograd._top_saved_tensors_default_hooks(True) is not None  # which may keep it
    # A tensor of its own, so that the storage's count of users shows whether the caller still has the logits.
    ctx.save_for_backward(inputs[0].detach(), output[1])


def _differentiate(ctx: Any, grad: Tensor | None, _: None) -> Any:
    if torch.is_grad_enabled():  # the saved logits are detached, so autograd would leave their term out
        raise UnsupportedFeatureError("cross_entropy has no second derivative", "Leave out create_graph.")
    logits, records = ctx.saved_tensors
    if grad is None:
        result = None
    elif type(grad) is Tensor and not ctx.has_hooks and _is_last_use(logits):
        result = cross_entropy_gradient(grad, logits, records, out=logits)
    else:
        result = _cross_entropy_backward(grad, logits, records)
    return result, None, None, None


def _is_last_use(logits: Tensor) -> bool:
    """Whether nothing can read the logits again, so that their gradient may take their memory."""
    if torch.compiler.is_compiling() or type(logits) is not Tensor or logits.is_meta or active_tracer():
        return False
    if torch._C._autograd._get_current_graph_task_keep_graph():
        return False
    is_alone = _storage_users(logits) == _storage_users(logits.new_empty(0))
    storage = logits.untyped_storage()
    is_torchs_own = storage.resizable() and (logits.is_cuda or not storage.is_shared())
    return is_alone and is_torchs_own and logits.is_contiguous()


def _storage_users(tensor: Tensor) -> tuple[int, int]:
    """Count the tensors that use its memory, and the references to that in Python."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata), sys.getrefcount(storage)


_cross_entropy.register_autograd(_differentiate, setup_context=_save)
add_to_cache_key(torch.compiler.config, "cudalang::cross_entropy", [_save, _differentiate])


@checked
def cross_entropy(
    logits: Tensor, targets: Tensor, *, ignore_index: int = -100, reduction: str = "mean"
) -> Tensor:
    return _cross_entropy(logits, targets, ignore_index, reduction)[0]

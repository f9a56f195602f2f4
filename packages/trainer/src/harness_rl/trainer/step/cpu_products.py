"""Float32 linear layers through oneDNN. torch gives them to MKL, which leaves an AMD processor's AVX-512 unused."""

from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from harness_rl.trainer.step.tree_ops import compute_dtype


def onednn_is_faster() -> bool:
    has = torch.cpu.get_capabilities().get
    return bool(has("sse4a") and has("avx512_f")) and torch.backends.mkldnn.is_available()  # only AMD has SSE4a


def use_onednn(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is nn.Linear:
            vars(module)["forward"] = MethodType(_forward, module)


def _forward(layer: nn.Linear, x: Tensor) -> Tensor:
    if not (x.is_cpu and x.numel() and compute_dtype(x) == layer.weight.dtype == torch.float32):
        return nn.Linear.forward(layer, x)
    y = _Product.apply(x.reshape(-1, x.shape[-1]), layer.weight).view(*x.shape[:-1], -1)
    return y if layer.bias is None else y + layer.bias


def _times_transposed(a: Tensor, b: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(a, b, None, "none", [], "")


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(x if context.needs_input_grad[1] else None, weight)
        return _times_transposed(x, weight)

    @staticmethod
    def backward(context: Any, of_y: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = context.saved_tensors
        of_x = _times_transposed(of_y, weight.T) if context.needs_input_grad[0] else None
        return of_x, None if x is None else _times_transposed(of_y.T, x.T)

"""Loading a policy, and giving it the packed pass that suits it."""

import functools
from importlib.util import find_spec
from pathlib import Path
from types import MethodType
from typing import Any, Protocol

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel

from harness_rl.common.errors import InputError
from harness_rl.trainer.step.cpu_products import onednn_is_faster, use_onednn
from harness_rl.trainer.step.general import GeneralPass
from harness_rl.trainer.step.packing import Packing


class PackedPass(Protocol):
    recomputed: float

    def __call__(self, *, input_ids: torch.Tensor, packing: Packing, **arguments: Any) -> Any: ...


def load_model(
    path: str | Path,
    *,
    dtype: torch.dtype | str,
    device: torch.device | str,
    revision: str | None = None,
    auto_class: Any = AutoModelForCausalLM,
) -> PreTrainedModel:
    """A causal language model from a folder or the Hub. It takes ordinary padded batches until a trainer adopts it."""
    try:
        # By default, transformers fetches kernels from the Hub as soon as a model on a GPU changes mode.
        model = auto_class.from_pretrained(str(path), dtype=dtype, revision=revision, use_kernels=False)
    except (OSError, ValueError) as error:
        raise InputError(f"model: cannot load {str(path)!r} as a causal language model: {error}") from error
    return model.to(device)


def language_model(model: torch.nn.Module) -> PreTrainedModel:
    """The transformers model inside a PEFT wrapper, or the model itself."""
    return next(module for module in model.modules() if isinstance(module, PreTrainedModel))


def choose_packed_pass(model: PreTrainedModel, compute_dtype: str) -> PackedPass:
    """The tuned pass in bfloat16 on an NVIDIA GPU from Ampere on, if it passes its check, or else the general one."""
    nvidia = model.device.type == "cuda" and torch.version.hip is None
    if nvidia and compute_dtype == "bfloat16" and torch.cuda.get_device_capability()[0] >= 8 and find_spec("triton"):
        from harness_rl.trainer.step.tuned import checked_pass

        if tuned := checked_pass(model, torch.bfloat16):
            return tuned
    if model.device.type == "cpu" and onednn_is_faster():
        use_onednn(model)
    return GeneralPass(model)


def install_packed_pass(model: PreTrainedModel, packed_pass: PackedPass) -> None:
    """Send the packed rows of a model that has TRL's output head through `packed_pass`."""
    with_head = model.forward

    @functools.wraps(type(model).forward)
    def forward(_: PreTrainedModel, **arguments: Any) -> Any:
        # Read here, because the head does not hand the labels on to the backbone.
        return with_head(**arguments, packing=Packing.from_trl(arguments))

    model.forward = MethodType(forward, model)
    model.base_model.forward = packed_pass

"""The model that is trained: its adapter, its device and its tokenizer."""

import json
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict
from safetensors import SafetensorError, safe_open
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, set_seed
from transformers.pytorch_utils import Conv1D

from harness_rl.rollout import PolicySettings
from harness_rl.rollout.serving import fetch_model, resolve_chat_template
from harness_rl.sandbox_prep.errors import InputError
from harness_rl.trainer.recipe import Lora, Recipe
from harness_rl.trainer.recipe_loader import did_you_mean
from harness_rl.trainer.step import load_model


def training_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def skeleton(folder: Path) -> Any:
    """The model's modules, without weights."""
    try:
        with torch.device("meta"):
            return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder, trust_remote_code=False))
    except (OSError, ValueError) as error:
        reason = str(error).partition("\n")[0]
        raise InputError(f"model: transformers cannot build {folder} as a causal language model: {reason}") from None


def check_lora_targets(model: Any, lora: Lora) -> None:
    """PEFT is content if any one target matches, and would quietly train less than was asked for."""
    if lora.targets == "all-linear":
        return
    head = model.get_output_embeddings()
    modules = dict(model.named_modules())
    linear = {
        name for name, module in modules.items() if isinstance(module, torch.nn.Linear | Conv1D) and module is not head
    }
    ends = sorted({name.rpartition(".")[2] for name in linear})
    for target in lora.targets:
        matched = {name for name in modules if name == target or name.endswith(f".{target}")}
        if not matched:
            hint = did_you_mean(target, ends) or f"; it has {', '.join(ends)}"
            raise InputError(f'lora.targets: "{target}" matches no module of this model{hint}')
        if not matched <= linear:
            raise InputError(
                f'lora.targets: "{target}" matches {min(matched - linear)}, and only the linear layers inside the '
                f"blocks can be both trained and served with an adapter: {', '.join(ends)}"
            )


def check_start_adapter(model: Any, lora: Lora, folder: Path) -> None:
    """The server and the merge go by the recipe's `lora`, and PEFT by the adapter's own, so the two must agree."""
    try:
        config = json.loads((folder / "adapter_config.json").read_bytes())
        with safe_open(folder / "adapter_model.safetensors", "pt") as file:
            shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
    except (OSError, ValueError, SafetensorError) as error:
        raise InputError(f"start_from: {folder} is not an adapter, such as a run's checkpoint-0: {error}") from None
    if (config.get("r"), config.get("lora_alpha")) != (lora.rank, lora.alpha):
        raise InputError(
            f"start_from: {folder} has rank {config.get('r')} and alpha {config.get('lora_alpha')}; set lora.rank and "
            "lora.alpha to the same"
        )
    with torch.device("meta"):
        wanted = get_peft_model_state_dict(get_peft_model(model, _lora_config(lora)), save_embedding_layers=False)
    if shapes != {name: list(tensor.shape) for name, tensor in wanted.items()}:
        raise InputError(f"start_from: {folder} was trained on another model, or with other lora.targets")


def load_policy(recipe: Recipe, base: Path, checkpoint: Path | None = None) -> Any:
    """The policy of a checkpoint, or a new one that equals the base model."""
    whole = checkpoint if checkpoint and recipe.lora is None else base
    model = load_model(whole, dtype=getattr(torch, recipe.dtype), device=training_device())
    if recipe.lora is None:
        return model
    if checkpoint:
        return PeftModel.from_pretrained(model, checkpoint, is_trainable=True)
    set_seed(recipe.seed)
    return get_peft_model(model, _lora_config(recipe.lora))


def _lora_config(lora: Lora) -> LoraConfig:
    return LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=lora.targets, task_type="CAUSAL_LM")


def load_tokenizer(policy: PolicySettings) -> Any:
    """With the template that the policy is served with, so that a checkpoint carries the right one."""
    tokenizer = AutoTokenizer.from_pretrained(fetch_model(policy, weights=False))
    tokenizer.chat_template = resolve_chat_template(policy) or tokenizer.chat_template
    return tokenizer

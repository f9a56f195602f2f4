"""The model that is trained: its adapter, its device and its tokenizer."""

import re
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import PreTrainedModel, set_seed

from harness_rl.trainer.config.recipe import Lora, Recipe
from harness_rl.trainer.model_class import model_class


def training_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def load_policy(recipe: Recipe, base: Path, checkpoint: Path | None = None) -> Any:
    """The policy of a checkpoint, or a new one that equals the base model."""
    whole = checkpoint if checkpoint and recipe.lora is None else base
    model = load_base(whole, recipe, checkpoint if recipe.lora else None)
    if recipe.lora is None:
        return model
    if checkpoint:
        return PeftModel.from_pretrained(model, checkpoint, is_trainable=True)
    set_seed(recipe.seed)
    return get_peft_model(model, lora_config(recipe.lora, model))


def load_base(folder: Path, recipe: Recipe, adapter: Path | None) -> PreTrainedModel:
    from harness_rl.trainer.step import load_model  # with TRL and vLLM, which the checks need not wait for

    dtype = getattr(torch, recipe.dtype)
    return load_model(folder, dtype=dtype, device=training_device(), auto_class=model_class(folder, adapter))


def lora_config(lora: Lora, model: PreTrainedModel) -> LoraConfig:
    targets = {"target_modules": lora.targets, "exclude_modules": towers(model)}
    return LoraConfig(r=lora.rank, lora_alpha=lora.alpha, task_type="CAUSAL_LM", **targets)


def towers(model: PreTrainedModel) -> str | None:
    """If the model also reads images or sound: a pattern for the names of all modules outside its language model."""
    if model.config.get_text_config() is model.config:
        return None
    text_model = next(name for name, module in model.named_modules() if module is model.get_decoder())
    return rf"(?!{re.escape(text_model)}\.).*"

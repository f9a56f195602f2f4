"""The settings that follow from the model. A bundled recipe's are for its own model, and give way under another."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from harness_rl.common.errors import InputError
from harness_rl.common.terminal import say
from harness_rl.rollout.serving import fetch_model, resolve_engine
from harness_rl.rollout.serving.families import chosen_for_model, expert_count, marker_tokens, text_config
from harness_rl.rollout.settings import AUTO
from harness_rl.trainer.config.recipe import Recipe

_SERVING = ("chat_template", "tool_parser", "reasoning_parser")
FOLLOW_THE_MODEL = frozenset({*_SERVING, "revision", "published_pass_rate", "context_length", "lora.targets"})

_ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
_DENSE = [*_ATTENTION, "gate_proj", "up_proj", "down_proj"]
_RECURRENT = ["in_proj_qkv", "in_proj_z", "out_proj"]
_LFM2_ATTENTION = ["q_proj", "k_proj", "v_proj", "self_attn.out_proj"]
# Where `all-linear` would take layers to which vLLM applies no adapter. Experts are not linear layers to PEFT.
_TARGETS = {
    "lfm2": [*_LFM2_ATTENTION, "w1", "w2", "w3"],
    "lfm2_moe": _LFM2_ATTENTION,
    "qwen3_5": [*_DENSE, *_RECURRENT],
    "qwen3_5_moe": [*_ATTENTION, *_RECURRENT],
    "gemma4": _DENSE,
}


def undecided(recipe: Recipe, inherited: Collection[str]) -> set[str]:
    return set(inherited) | {key for key in FOLLOW_THE_MODEL if _value(recipe, key) == AUTO}


def model_folder(recipe: Recipe, open_keys: Collection[str]) -> Path:
    return fetch_model(recipe.policy.model_copy(update=_forgotten(recipe, open_keys)), weights=False)


def decided(recipe: Recipe, open_keys: Collection[str]) -> Recipe:
    """`recipe` with each of `open_keys` as suits its model, which it announces."""
    folder = model_folder(recipe, open_keys)
    config, automatic = text_config(folder), {key: AUTO for key in _SERVING if key in open_keys}
    if recipe.chat_template == "starter" and "<|im_end|>" in marker_tokens(folder):
        automatic.pop("chat_template", None)  # It suits any ChatML model, and the starter's short context needs it.
    changes = _forgotten(recipe, open_keys)
    try:
        serving = chosen_for_model(recipe.policy.model_copy(update=changes | automatic))
    except InputError:
        if any(getattr(recipe, key) == AUTO for key in _SERVING):
            raise
        serving = recipe.policy  # Nothing was recognised. The recipe's own may still work, which the checks find out.
    changes |= serving.model_dump(include=set(_SERVING))
    longest = config.get("max_position_embeddings")
    if "context_length" in open_keys and isinstance(longest, int) and longest < recipe.context_length:
        changes["context_length"] = longest
    if recipe.lora and "lora.targets" in open_keys:
        changes["lora.targets"] = _targets(config, recipe.lora.targets, resolve_engine(recipe.policy))
    recipe = _with(recipe, changes)
    shown = [key for key in (*_SERVING, "lora.targets", "context_length") if key in changes]
    say(f"For {recipe.model}: " + ", ".join(f"{key}={_as_set(_value(recipe, key))}" for key in shown) + ".")
    return recipe


def as_before(recipe: Recipe, open_keys: Collection[str], before: Recipe) -> Recipe:
    """A run goes on with what was chosen when it began."""
    keys = [key for key in open_keys if key != "lora.targets" or (recipe.lora and before.lora)]
    return _with(recipe, {key: _value(before, key) for key in keys})


def _forgotten(recipe: Recipe, open_keys: Collection[str]) -> dict[str, Any]:
    """A folder may be a copy of the bundled recipe's model."""
    facts = [] if Path(recipe.model).is_absolute() else ["revision", "published_pass_rate"]
    return {key: None for key in facts if key in open_keys}


def _targets(config: dict[str, Any], inherited: str | list[str], engine: str) -> str | list[str]:
    family = str(config.get("model_type")).removesuffix("_text")
    # A list was made for LFM2, and the CPU server can adapt every layer.
    if family == "lfm2" and (isinstance(inherited, list) or (inherited, engine) == ("all-linear", "cpu")):
        return inherited
    return _TARGETS.get(family, _ATTENTION if expert_count(config) else "all-linear")


def _value(recipe: Recipe, key: str) -> Any:
    return (recipe.lora and recipe.lora.targets) if key == "lora.targets" else getattr(recipe, key)


def _with(recipe: Recipe, changes: dict[str, Any]) -> Recipe:
    if recipe.lora and (targets := changes.get("lora.targets")):
        changes = changes | {"lora": recipe.lora.model_copy(update={"targets": targets})}
    return recipe.model_copy(update={key: value for key, value in changes.items() if key != "lora.targets"})


def _as_set(value: object) -> str:
    return ",".join(value) if isinstance(value, list) else "none" if value is None else str(value)

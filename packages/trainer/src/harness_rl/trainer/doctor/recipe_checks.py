"""Findings from a recipe's settings alone."""

from collections.abc import Iterator

from harness_rl.reward import total_and_parts
from harness_rl.rollout import Episode
from harness_rl.trainer.config.recipe import Recipe
from harness_rl.trainer.doctor.finding import Finding

_BYTES_PER_TOKEN = 4
_OPENCODE_OUTPUT_BYTES = 50 * 1024
_TELLING_PRICE = 0.25


def check_recipe(recipe: Recipe) -> list[Finding]:
    checks = (_learning_rate, _rounding, _bonus, _lengths, _contrast, _pace, _targets)
    return [finding for check in checks for finding in check(recipe)]


def _learning_rate(recipe: Recipe) -> Iterator[Finding]:
    rate = recipe.learning_rate
    if recipe.lora:
        what, usual, low, high, advised = "a LoRA adapter", "1e-5 to 5e-5", 5e-6, 5e-4, "2e-5"
    else:
        what, usual, low, high, advised = "full fine-tuning", "1e-6 to 3e-6", 2e-7, 1e-5, "3e-6"
    if not low <= rate <= high:
        effect = "the policy will hardly move" if rate < low else "the policy is likely to break"
        yield Finding(
            "learning_rate",
            "critical" if rate < low / 2 or rate > 4 * high else "warning",
            f"learning_rate is {rate:g} for {what}, where published RL recipes use {usual}; {effect}.",
            f"Set learning_rate={advised}.",
            0.9,
        )


def _rounding(recipe: Recipe) -> Iterator[Finding]:
    if recipe.dtype != "bfloat16" or recipe.sync == "adapter":
        return
    if recipe.lora is None and recipe.rounding == "stochastic":
        yield Finding(
            "sampler_mismatch",
            "warning",
            "With every weight trained, the trainer computes with its float32 weights rounded to nearest, and "
            "stochastic rounding gives the server another model than that one.",
            "Set rounding=nearest.",
            0.8,
        )
    if recipe.lora and recipe.rounding == "nearest":
        yield Finding(
            "update_lost",
            "critical",
            "rounding is nearest, so whenever merged weights are sent in bfloat16 (the default with two GPUs), most "
            "of a small update is rounded away and the server keeps sampling from nearly the base model.",
            "Set rounding=stochastic.",
            0.8,
        )


def prices_calls(recipe: Recipe) -> bool:
    """Whether a built-in bonus is so large that a group in which every episode is right is worth playing."""
    return ":" not in recipe.reward and _right(recipe, 1) - _right(recipe, 2) >= _TELLING_PRICE


def _right(recipe: Recipe, calls: int) -> float:
    episode = Episode(id="", task="", grade=1.0, tool_call_count=calls)
    return total_and_parts(recipe.reward_function()(episode))[0] or 0.0


def _bonus(recipe: Recipe) -> Iterator[Finding]:
    if ":" in recipe.reward:  # the user's own code may cost money or need a real transcript; a run's records judge it
        return
    most, least = _right(recipe, 1), _right(recipe, recipe.max_model_calls)
    one_call, spread = most - _right(recipe, 2), most - least
    if recipe.scale_advantages is True and one_call > 0:
        yield Finding(
            "bonus_outweighs_correctness",
            "warning",
            f"scale_advantages divides by a group's deviation, so where every episode is right, a gap of "
            f"{one_call:.2g} for one tool call becomes as large an advantage as right against wrong.",
            "Set scale_advantages=false.",
            0.5,
        )
    elif spread > 2 * least and recipe.reward != "discounted":  # which is chosen for that spread
        yield Finding(
            "bonus_outweighs_correctness",
            "warning",
            f"Among right answers, 1 tool call earns {spread:.2g} more than {recipe.max_model_calls} do, while being "
            f"right earns as little as {least:.2g}.",
            "Set reward_options.weight below 2.",
            0.5,
        )


def _lengths(recipe: Recipe) -> Iterator[Finding]:
    cap = recipe.max_tool_output_bytes
    tokens = (cap or _OPENCODE_OUTPUT_BYTES) // _BYTES_PER_TOKEN
    # A cap that somebody chose gets more benefit of the doubt than none at all.
    if tokens > recipe.context_length / (2 if cap else 4):
        advised = max(64, min(4000, recipe.context_length * _BYTES_PER_TOKEN // 8))
        yield Finding(
            "context_overflow",
            "warning",
            f"max_tool_output_bytes is {cap or 'none'}, so one printed table can take about {tokens:,} tokens of a "
            f"context of {recipe.context_length:,}.",
            f"Set max_tool_output_bytes={advised}.",
            0.6,
        )
    needed = 1024 if recipe.thinking else 32
    if recipe.max_output_tokens < needed:
        yield Finding(
            "cut_off_replies",
            "warning",
            f"max_output_tokens is {recipe.max_output_tokens}, which is little room for "
            f"{'thinking and then ' if recipe.thinking else ''}a tool call.",
            f"Raise max_output_tokens to {needed} or more{', or set thinking=false' if recipe.thinking else ''}.",
            0.5,
        )


def _contrast(recipe: Recipe) -> Iterator[Finding]:
    if recipe.temperature < 0.5:
        evidence = f"At temperature {recipe.temperature:g}, the episodes of a group will be nearly the same."
        yield Finding("no_contrast", "warning", evidence, "Set temperature=1.0.", 0.5)
    if recipe.group_size < 4:
        alike = 0.3**recipe.group_size + 0.7**recipe.group_size
        evidence = (
            f"With group_size {recipe.group_size}, {alike:.0%} of the groups of a task that is passed 3 times in 10 "
            "are all right or all wrong."
        )
        yield Finding("no_contrast", "warning", evidence, "Set group_size=8.", alike)
    if recipe.task_sampling == "uniform" and not prices_calls(recipe):
        evidence = "task_sampling is uniform, so tasks that are always or never passed get as many episodes as any."
        yield Finding("no_contrast", "note", evidence, "Set task_sampling=contrast.", 0.3)


def _pace(recipe: Recipe) -> Iterator[Finding]:
    few = recipe.group_size + 1 if recipe.engine == "vllm" else recipe.group_size // 2
    if recipe.in_flight is not None and recipe.in_flight < few:
        yield Finding(
            "trainer_waiting",
            "warning",
            f"in_flight is {recipe.in_flight} and a group has {recipe.group_size} episodes, so the trainer will "
            "mostly wait for one group at a time.",
            f"Set in_flight={4 * recipe.group_size}, or in_flight=none to follow the machine.",
            0.2,
        )
    if recipe.max_staleness > 16:
        evidence = f"max_staleness lets episodes be trained on {recipe.max_staleness} updates after they were sampled."
        yield Finding("staleness", "warning", evidence, "Set max_staleness=4.", 0.2)


def _targets(recipe: Recipe) -> Iterator[Finding]:
    if recipe.lora and "lfm2" in recipe.model.lower() and "out_proj" in recipe.lora.targets:
        yield Finding(
            "lora_targets",
            "note",
            'In LFM2, the target "out_proj" matches the convolutions as well as attention.',
            'To adapt attention alone, write "self_attn.out_proj" in lora.targets.',
        )

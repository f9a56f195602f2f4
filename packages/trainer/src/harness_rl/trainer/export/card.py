"""The model card. Every setting comes from run.json, and every figure from a stored evaluation of these weights."""

from huggingface_hub import ModelCardData

from harness_rl.evaluator.text.wording import count
from harness_rl.rollout.records import is_training, list_checkpoints
from harness_rl.rollout.serving import fetch_model
from harness_rl.trainer.export.privacy import is_local, shown
from harness_rl.trainer.export.results import describe_results
from harness_rl.trainer.export.source import Source
from harness_rl.trainer.hub.repository import NAME
from harness_rl.trainer.model_class import model_class

# Named one by one, so that a new key that holds an address or a secret is not published by default.
_TRAINING = (
    *("lora", "warm_start", "reward", "reward_options", "scale_advantages", "task_sampling", "learning_rate"),
    *("warmup_steps", "schedule", "group_size", "row_tokens", "rows_per_step", "trainer_gpus", "max_staleness", "seed"),
    *("train_on", "loop_cost", "start_from", "more_harnesses"),
    *("loss", "loss_options", "groups_per_step", "weight_decay", "max_grad_norm", "adam_betas"),
    *("teacher", "teacher_weight", "teacher_steps"),
)
_SERVING = ("dtype", "chat_template", "tool_parser", "reasoning_parser")
_EPISODES = (
    *("harness", "harness_profile", "sandbox", "context_length", "max_output_tokens", "max_model_calls"),
    *("max_tool_output_bytes", "time_limit", "temperature", "thinking", "compaction", "system_prompt"),
)


def model_card(source: Source, repository: str | None, *, merged: bool) -> str:
    adapter, model = source.is_adapter and not merged, source.record.policy.model
    base = model if NAME.fullmatch(model) and not is_local(model) else None
    metadata = ModelCardData(
        base_model=base,
        base_model_relation=base and ("adapter" if adapter else "finetune"),
        library_name="peft" if adapter else "transformers",
        pipeline_tag="text-generation",
        tags=["harness-rl", *["grpo"] * bool(source.step), *["lora"] * adapter],
    )
    parts = [
        f"---\n{metadata.to_yaml()}\n---",
        f"# {shown(source.record.recipe.get('name', 'run'))}, step {source.step}",
        _summary(source, merged),
        "## Evaluation",
        *describe_results(source),
        "## Use",
        *_usage(source, repository or "path/to/this/folder", base or "path/to/the/base/model", adapter),
        "## Training",
        _settings(source),
    ]
    return "\n\n".join(parts) + "\n"


def _summary(source: Source, merged: bool) -> str:
    policy, recipe = source.record.policy, source.record.recipe
    base = shown(policy.model) + (f" at revision {shown(policy.revision)}" if policy.revision else "")
    if not source.is_adapter:
        kind = f"A full fine-tune of {base}."
    elif merged:
        kind = f"{base}, with a LoRA adapter merged into its {policy.dtype} weights."
        if policy.dtype != "float32":
            kind += (
                f" The merge rounds them ({shown(recipe['rounding'])}), so this model differs from the adapter, which "
                "is what any figures below were measured on."
            )
    else:
        kind = f"A LoRA adapter for {base}."
    warm = (recipe.get("warm_start") or {}).get("examples")
    stages = ["a supervised warm start"] * bool(warm) + [f"{count(source.step, 'step')} of GRPO"] * bool(source.step)
    training = (
        f"It was trained with harness-rl as an agent in the {shown(source.record.episode.harness)} harness, by "
        f"{' and '.join(stages)}."
        if stages
        else "It is the start of a harness-rl run, and has had no training."
    )
    if recipe.get("start_from"):
        training = f"It began as the adapter {shown(recipe['start_from'])}." + f" {training}" * bool(stages)
    if source.step == source.record.best(list_checkpoints(source.run)):
        training += f" It did best of {count(len(source.record.validations), 'checkpoint')} in validation."
    for collapse in source.record.collapses:
        if collapse.went_back and collapse.best < source.step:
            training += f" After a collapse, the run went back to step {collapse.best} and halved its learning rate."
    return f"{kind} {training} The base model's licence applies."


def _usage(source: Source, name: str, base: str, adapter: bool) -> list[str]:
    policy = source.record.policy
    revision = f", revision={policy.revision!r}" if policy.revision and not is_local(policy.model) else ""
    auto = model_class(fetch_model(policy, weights=False)).__name__
    lines = [f"from transformers import {auto}, AutoTokenizer", ""]
    lines.append(f"tokenizer = AutoTokenizer.from_pretrained({name!r})")
    if adapter:
        lines.insert(0, "from peft import PeftModel")
        lines.append(f"base = {auto}.from_pretrained({base!r}, dtype={policy.dtype!r}{revision})")
        lines.append(f"model = PeftModel.from_pretrained(base, {name!r})")
    else:
        lines.append(f"model = {auto}.from_pretrained({name!r}, dtype={policy.dtype!r})")
    return [
        "\n".join(["```python", *lines, "```"]),
        "The tokenizer here has the chat template that training used. Give it your tools and "
        f"`enable_thinking={policy.thinking}`. With vLLM, pass `--chat-template-content-format string`, "
        f"`--generation-config vllm`, `--enable-auto-tool-choice`, "
        f"and {shown(policy.tool_parser)} as `--tool-call-parser`."
        + (f" Its `--reasoning-parser` is {shown(policy.reasoning_parser)}." if policy.reasoning_parser else "")
        + (" vLLM takes the base model's template unless `--chat-template` names this one." if adapter else ""),
    ]


def _settings(source: Source) -> str:
    record = source.record
    values = {key: record.recipe[key] for key in _TRAINING if key in record.recipe}
    if "://" in str(values.get("teacher")):
        values["teacher"] = "a server"
    values |= record.policy.model_dump(include=set(_SERVING)) | record.episode.model_dump(include=set(_EPISODES))
    mix = record.recipe.get("tasks", {}).get("train")
    lines = [
        f"- tasks: {shown(tasks.source)}, a set of {tasks.count:,} with digest {shown(tasks.digest[:12])}"
        + (f", at weight {shown(mix.get(tasks.source))}" if isinstance(mix, dict) else "")
        for split, tasks in record.tasks.items()
        if is_training(split)
    ]
    lines += [f"- {key}: {shown(value)}" for key, value in values.items() if value not in ({}, [])]
    if record.versions:
        lines.append(f"- versions: {', '.join(shown(' '.join(pair)) for pair in record.versions.items())}")
    return "\n".join(lines)

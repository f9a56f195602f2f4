"""What episodes show: how they score, how they end, and what their groups teach."""

from collections.abc import Iterator, Sequence
from statistics import fmean

from harness_rl.reward import group_advantages
from harness_rl.trainer.config.recipe import Recipe
from harness_rl.trainer.doctor.finding import Finding
from harness_rl.trainer.doctor.play import Play
from harness_rl.trainer.doctor.recipe_checks import prices_calls
from harness_rl.trainer.doctor.records import Played
from harness_rl.trainer.doctor.shares import Share

FEWEST_GROUPS = 8


def check_baseline(recipe: Recipe, passed: Share, where: str) -> Iterator[Finding]:
    published = recipe.published_pass_rate
    # The margin allows for training tasks that are harder than those of the published figure.
    if published and passed.value < 0.6 * published and passed.bounds[1] < published:
        yield Finding(
            "low_baseline",
            "critical",
            f"In {where}, {passed} episodes passed, and this model's published pass rate is {published:.1%}. "
            "So large a gap is a fault of the set-up, which training will not fix.",
            "Read failed episodes, then check chat_template, thinking, tool_parser, max_tool_output_bytes and "
            "context_length. If the figure is for another model, harness or tasks, set published_pass_rate=none.",
            1.0,
        )


def check_endings(recipe: Recipe, play: Play) -> Iterator[Finding]:
    cap, calls = recipe.max_tool_output_bytes, recipe.max_model_calls
    shorter = f"Lower max_tool_output_bytes from {cap}" if cap else "Set max_tool_output_bytes=4000"
    thinking = ", or set thinking=false" if recipe.thinking else ""
    kinds = {
        "context_full": (
            "context_overflow",
            0.05,
            "filled the context",
            f"{shorter}, or raise context_length from {recipe.context_length}.",
        ),
        "cut_off": (
            "cut_off_replies",
            0.05,
            "ended on a reply that was cut off",
            f"Raise max_output_tokens from {recipe.max_output_tokens}{thinking}. If the replies ramble or never stop, "
            "check chat_template instead.",
        ),
        "unparsed_call": (
            "unparsed_calls",
            0.03,
            "ended on a tool call that could not be parsed",
            f"Check that tool_parser ({recipe.tool_parser}) reads what chat_template asks for. If the calls "
            "themselves are malformed, raise warm_start.examples.",
        ),
        "budget": ("out_of_budget", 0.25, "used up their model calls", f"Raise max_model_calls from {calls}."),
        "time_limit": (
            "out_of_time",
            0.1,
            "ran out of time",
            "Raise time_limit, or lower in_flight on a busy machine.",
        ),
        "sandbox_limit": ("sandbox_limit", 0.1, "hit a limit of the sandbox", "Raise the limits in their task.toml."),
        "rejected": (
            "rejected_calls",
            0.02,
            "ended because a call of the model was refused",
            "Read `ending_detail` in those episodes. Often chat_template cannot render what the harness sent, or a "
            "tool gave an image to a model that reads only text.",
        ),
        "harness_crashed": (
            "harness_crashes",
            0.02,
            "ended because the harness crashed",
            "Read `ending_detail` in those episodes. If the policy's commands did not cause it, these grades are too "
            "low: check the machine's memory, and lower in_flight.",
        ),
        "verifier_failed": (
            "verifier_failed",
            0.05,
            "got 0 because the verifier crashed or hung on their answer",
            "Make tests/test.sh write a grade whatever the answer, and give the answer's code a time limit of its own.",
        ),
    }
    if play.looping.reaches(0.1):
        yield Finding(
            "looping",
            "critical" if play.looping.value >= 0.3 else "warning",
            f"In {play.where}, {play.looping} graded episodes kept repeating calls that gave the same result.",
            f"{'Raise loop_cost' if recipe.loop_cost else 'Set loop_cost=0.3, which charges such episodes'}, or show "
            "getting past an error in the warm start.",
            play.looping.value,
        )
        if play.looping.value >= play.endings["budget"].value / 2:  # a larger budget would buy longer loops
            del kinds["budget"]
    for ending, (name, limit, what, fix) in kinds.items():
        if (share := play.endings[ending]).reaches(limit):
            grave = share.value >= max(0.3, 3 * limit)
            evidence = f"In {play.where}, {share} graded episodes {what}."
            yield Finding(name, "critical" if grave else "warning", evidence, fix, share.value)


def check_forks(recipe: Recipe, play: Play) -> Iterator[Finding]:
    if play.forked.reaches(0.2):
        yield Finding(
            "forks",
            "warning",
            f"In {play.where}, {play.forked} prompts after an episode's first did not extend the turn before. Each is "
            "trained as a sequence of its own, so the trainer reads the same tokens many times.",
            ("Set compaction=false, or raise context_length. " if recipe.compaction else "")
            + "Compare two such turns in the viewer: the harness may rewrite its history or its tools. A server of "
            "your own must answer /tokenize.",
            play.forked.value,
        )


def check_failures(play: Play, *, any_at_all: bool = False) -> Iterator[Finding]:
    if play.failed.reaches(0.1) or (any_at_all and play.failed.hits):
        yield Finding(
            "failures",
            "critical" if play.failed.value >= 0.3 else "warning",
            f"In {play.where}, {play.failed} episodes failed through no fault of the policy, most often in the "
            f"{play.cause}.",
            "Fix that cause; a run's logs/rollout.log has each failure. On an overloaded machine, lower in_flight.",
            play.failed.value,
        )
    kinds = {
        "unattributed": (
            "were lost in a way that the policy may have caused, and so were neither graded nor played again",
            "Read `failure` in those episodes. If the policy destroys its sandbox, it is escaping a 0.",
        ),
        "unproven_verifier": (
            "got no grade from a verifier that has never been seen to give one",
            "Add solution/solve.sh to their tasks, or make tests/test.sh write a grade whatever the answer.",
        ),
    }
    for cause, (what, fix) in kinds.items():
        if (share := play.unattributed[cause]).reaches(0.01) or (any_at_all and share.hits):
            evidence = f"In {play.where}, {share} episodes {what}."
            yield Finding(cause, "critical" if share.value >= 0.1 else "warning", evidence, fix, share.value)


def check_contrast(recipe: Recipe, play: Play, at_first: Share | None = None) -> Iterator[Finding]:
    share, uniform = play.without_contrast, recipe.task_sampling == "uniform" and not prices_calls(recipe)
    # Uniform sampling has a ready cure, so less waste is worth a word.
    limit = 0.5 if uniform else 0.75
    if share.total >= FEWEST_GROUPS and share.value >= limit and share.bounds[0] >= limit - 0.2:
        fix = ("Set task_sampling=contrast. " if uniform else "") + contrast_fix(recipe, play.passed.value)
        if at_first and at_first.bounds[0] > play.passed.bounds[1] and play.passed.value < at_first.value / 2:
            fix = (
                f"The policy has collapsed, from {at_first.value:.0%} at the start. Go back to an earlier checkpoint, "
                f"with a learning_rate under {recipe.learning_rate:g}."
            )
        yield Finding(
            "no_contrast",
            "critical" if share.value >= 0.9 and play.passed.value < 0.5 else "warning",
            f"In {play.where}, {share} groups were all right or all wrong, and so taught nothing about correctness. "
            f"The pass rate was {play.passed.value:.0%}.",
            fix,
            share.value,
        )


def contrast_fix(recipe: Recipe, pass_rate: float) -> str:
    if pass_rate < 0.25:
        return "The tasks are too hard: raise warm_start.examples, or add easier ones to tasks.train."
    if pass_rate > 0.75:
        return "The tasks are too easy by now: add harder ones to tasks.train."
    return f"Raise group_size from {recipe.group_size}, or temperature from {recipe.temperature:g}."


def check_advantages(recipe: Recipe, groups: Sequence[Sequence[Played]]) -> Iterator[Finding]:
    """Splits each advantage into what the grade explains, and the rest, which is the bonus."""
    whole = rest = 0.0
    upside_down, count = [], 0
    for group in groups:
        scored = [(episode.grade or 0.0, episode.reward) for episode in group if episode.reward is not None]
        advantages = group_advantages([reward for _, reward in scored], scale=recipe.scale_advantages)
        pairs = [(grade, advantage) for (grade, _), advantage in zip(scored, advantages, strict=True)]
        whole += sum(advantage**2 for advantage in advantages)
        rest += sum((mine - fmean(a for g, a in pairs if g == grade)) ** 2 for grade, mine in pairs)
        count += len(pairs)
        if gaps := [better - worse for high, better in pairs for low, worse in pairs if high - low >= 0.5]:
            upside_down.append(min(gaps) < 0)
    if (inverted := Share.of(upside_down)).reaches(0.1):
        yield Finding(
            "bonus_outweighs_correctness",
            "critical",
            f"In {inverted} recent groups with contrast, a wrong episode got more reward than a right one.",
            f"Change reward ({recipe.reward}) or reward_options so that any right episode beats any wrong one.",
            inverted.value,
        )
    elif prices_calls(recipe) and recipe.scale_advantages is not True:
        return  # So large a bonus is chosen in order that calls weigh heavily.
    # Once every group is all right, a small bonus is all that is left, and outweighs nothing.
    elif len(groups) >= FEWEST_GROUPS // 2 and rest > 0.25 * whole and rest > 0.15**2 * count:
        yield Finding(
            "bonus_outweighs_correctness",
            "critical" if rest > 0.6 * whole else "warning",
            f"In the last {len(groups)} groups, {rest / whole:.0%} of the advantages' variance lay between episodes "
            "with the same grade, where only the bonus differs.",
            "Set scale_advantages=false."
            if recipe.scale_advantages is True
            else "Lower the bonus's weight in reward_options.",
            rest / whole,
        )

import random
from collections import Counter, defaultdict
from statistics import fmean

import pytest

from harness_rl.common.errors import HarnessRLError
from harness_rl.rollout import Failure
from harness_rl.trainer.doctor.play import from_steps
from harness_rl.trainer.rl.rows import pack
from harness_rl.trainer.run.episode_store import EpisodeStore
from harness_rl.trainer.run.position import Position
from support.groups import made_up_episode, recipe_with, scheduler_for


def live(dice, recipe, position, steps):
    """One start of a run, with its events in a random order, until it is stopped or killed.

    Gives the steps that its last checkpoint holds, that checkpoint's position, and the episodes that it stored.
    """
    stored, playing, work, saved = [], [], None, (list(steps), position)
    scheduler, steps = scheduler_for(recipe, stored.append, position), list(steps)
    scheduler.publish("policy", len(steps) + 1)
    for _ in range(dice.randint(20, 400)):
        event, version = dice.choice(["start", "start", "call", "end", "end", "train"]), len(steps) + 1
        if event == "start" and len(playing) < recipe.in_flight:
            if group := scheduler.start_episode():
                playing.append((group, [version]))
            else:  # the only reason to play fewer than were asked for is that a step is at hand
                work = work or scheduler.take()
                assert work or recipe.max_staleness == 0
        elif event == "call" and playing and len(versions := dice.choice(playing)[1]) < 3:
            versions.append(version)
        elif event == "end" and playing:
            group, versions = playing.pop(dice.randrange(len(playing)))
            episode = made_up_episode(dice, group.draw.task.name, versions, dice.choice([0, 0, 1, 0.5]))
            if dice.random() < 0.1:
                episode.grade, episode.reward, episode.failure = None, None, Failure(cause="sandbox", detail="lost")
            scheduler.end_episode(group, episode)
        elif event == "train" and not work:
            work = scheduler.take(with_fresh=dice.random() < 0.2)
        elif event == "train":
            steps.append((work, scheduler.trained(version)))
            scheduler.publish("policy", version + 1)
            work = None
            if dice.random() < 0.4:
                saved = list(steps), scheduler.position()
    if dice.random() < 0.5:
        saved = steps, scheduler.position()
        scheduler.close()
    return *saved, stored


@pytest.mark.parametrize("ranks", [1, 2])
def test_no_group_is_split_repeated_or_lost_through_drops_stops_and_resumes(ranks):
    fates = Counter()
    for seed in range(25):
        dice = random.Random(seed)
        recipe = recipe_with(
            trainer_gpus=ranks,
            group_size=dice.randint(2, 4),
            groups_per_step=dice.choice([None, 1, 3]),
            context_length=64,
            max_staleness=dice.randint(0, 2),
            in_flight=dice.randint(1, 16),
            train_on=dice.choice(["all", "better"]),
            task_sampling=dice.choice(["uniform", "contrast"]),
        )
        steps, position, kept = [], Position(), []
        for _ in range(5):
            steps, reached, stored = live(dice, recipe, position, steps)
            assert not any(episode.group in position for episode in stored)
            position = Position.model_validate_json(reached.model_dump_json())
            fates.update(episode.dropped for episode in stored)
            kept += [episode for episode in stored if episode.group in position]

        groups, by_id = defaultdict(list), {episode.id: episode for episode in kept}
        for episode in kept:
            groups[episode.group].append(episode)
            assert (episode.step is None) != (episode.dropped is None) and episode.dropped != "unused"
        assert all(len(group) == recipe.group_size for group in groups.values())
        assert all(len({episode.step for episode in group} - {None}) <= 1 for group in groups.values())
        if recipe.task_sampling == "uniform":
            assert groups.keys() == {*range(position.next), *position.done}
        for number, (work, metrics) in enumerate(steps, 1):
            fed = [episode for episode in kept if episode.step == number]
            in_loss = Counter()
            for sample in (sample for share in work.shares for sample in share if sample.advantage is not None):
                in_loss[sample.episode] += sample.trained.sum()
                assert sample.advantage == by_id[sample.episode].advantage
            sampled = {episode.id: sum(sum(turn.loss_mask) for turn in episode.turns) for episode in fed}
            assert in_loss == sampled == {episode.id: episode.trained_tokens for episode in fed}
            rows = [pack(share, recipe.tokens_per_row, number) for share in work.shares]
            assert len(rows) == ranks and all(rows)
            assert sum(row["in_loss"].sum() for own in rows for row in own) == work.tokens == in_loss.total()
            count = len({episode.group for episode in fed})
            assert metrics["batch/groups_per_step"] == count == (recipe.groups_per_step or count)
            lag = number - min(turn.policy_version for episode in fed for turn in episode.turns)
            assert metrics["sample/staleness_max"] == lag <= recipe.max_staleness
    assert min(fates[fate] for fate in (None, "stale", "failed", "equal_rewards", "not_better", "unused")) > 10


def play_groups(scheduler, dice, reward):
    while not (work := scheduler.take()):
        group = scheduler.start_episode()
        task = group.draw.task.name
        scheduler.end_episode(group, made_up_episode(dice, task, [scheduler.policy[1]], reward(task)))
    return work


def test_without_groups_per_step_a_step_is_the_fewest_groups_that_fill_its_rows():
    dice, stored = random.Random(0), []
    scheduler = scheduler_for(recipe_with(group_size=2, context_length=64, rows_per_step=2), stored.append)
    for number in range(1, 20):
        scheduler.publish("policy", number)
        (samples,) = play_groups(scheduler, dice, lambda _: dice.random()).shares
        scheduler.trained(number)
        whole, without_the_last = ([len(row["input_ids"]) for row in pack(s, 64, 1)] for s in (samples, samples[:-2]))
        assert (len(without_the_last), without_the_last[-1]) < (2, 64) <= (len(whole), whole[-1])


def test_every_rank_gets_tokens_of_the_present_weights_when_the_step_has_none():
    dice = random.Random(0)
    scheduler = scheduler_for(recipe_with(group_size=2, groups_per_step=1, trainer_gpus=2))
    scheduler.publish("policy", 1)
    while group := scheduler.start_episode():
        scheduler.end_episode(group, made_up_episode(dice, "a", [1], dice.random()))
    scheduler.publish("policy", 2)
    assert scheduler.take(with_fresh=True) is None
    scheduler.end_episode(scheduler.start_episode(), made_up_episode(dice, "b", [2], 0))
    for share in scheduler.take(with_fresh=True).shares:
        (row,) = pack(share, 64, 2)
        assert row["fresh"].any() and (row["fresh"] != row["in_loss"]).all()


def test_a_run_whose_rewards_never_differ_is_not_called_ahead_and_ends():
    scheduler = scheduler_for(recipe_with(group_size=2))
    scheduler.publish("policy", 1)
    with pytest.raises(HarnessRLError, match=r"last 64 groups had nothing to train on.*equal_rewards"):
        play_groups(scheduler, random.Random(0), lambda _: 0)
    assert not scheduler.ahead


def test_the_pass_rate_of_many_steps_is_that_of_the_tasks_whichever_were_played():
    dice, rates = random.Random(0), {str(n): rate for n, rate in enumerate([0.005] * 30 + [0.995] * 10 + [0.5] * 10)}
    scheduler, steps = scheduler_for(recipe_with(groups_per_step=1), tasks=rates), []
    for number in range(1, 1500):
        scheduler.publish("policy", number)
        play_groups(scheduler, dice, lambda task: float(dice.random() < rates[task]))
        steps.append(scheduler.trained(number) | {"step": number})
    truth = fmean(rates.values())
    assert from_steps(steps, 8).passed.value == pytest.approx(truth, abs=0.03)
    assert fmean(step["pass_rate_pooled"] for step in steps) == pytest.approx(truth, abs=0.03)
    assert fmean(step["pass_rate"] for step in steps) > truth + 0.06


def test_a_resume_sets_aside_the_episodes_of_groups_that_it_plays_again(tmp_path):
    with EpisodeStore(tmp_path, 1e9, Position()) as store:
        for group in range(4):
            store.add(made_up_episode(random.Random(0), "a", [1], 0).model_copy(update={"group": group}))
    EpisodeStore(tmp_path, 1e9, Position(next=1, done=[2]))
    found = [
        sorted(int(path.name[:6]) for path in place.glob("*.json")) for place in (tmp_path, tmp_path / "superseded")
    ]
    assert found == [[0, 2], [1, 3]]


@pytest.mark.parametrize(
    ("max_staleness", "name", "versions"),
    [
        (4, "policy-v{}", [1, 1, 1, 4, 4, 4, 7]),
        (2, "policy-v{}", [1, 1, 3, 3, 5, 5, 7]),
        (1, "policy-v{}", [1, 2, 3, 4, 5, 6, 7]),
        (4, "merged", [1, 2, 3, 4, 5, 6, 7]),
    ],
)
def test_an_episode_keeps_its_adapter_only_while_the_server_is_sure_to_have_it(max_staleness, name, versions):
    scheduler, served = scheduler_for(recipe_with(max_staleness=max_staleness)), [None]
    for version in range(1, 8):
        scheduler.publish(name.format(version), version)
        served.append(scheduler.policy_after(served[-1]))
    assert served[1:] == [(name.format(version), version) for version in versions]


def test_episodes_go_over_to_the_newest_adapter_when_the_trainer_waits_for_its_tokens():
    scheduler = scheduler_for(recipe_with())
    scheduler.publish("policy-v2", 2)
    assert scheduler.policy_after(("policy-v1", 1)) == ("policy-v1", 1)
    assert scheduler.take(with_fresh=True) is None
    assert scheduler.policy_after(("policy-v1", 1)) == ("policy-v2", 2)

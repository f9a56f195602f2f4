"""The analyst tasks can be solved by reading what commands print, and not without."""

import re
from collections import Counter
from functools import partial
from itertools import combinations
from statistics import fmean

import pytest

from harness_rl.common.errors import InputError
from harness_rl.evaluator.running.plan import plan_tasks
from harness_rl.rollout import EpisodeRunner
from harness_rl.rollout.testing import ScriptedEngine
from harness_rl.sandbox_prep import load_tasks, solution_commands
from harness_rl.sandbox_prep.analyst.subjects import SUBJECTS
from harness_rl.sandbox_prep.checks.whole_set import check_set
from harness_rl.sandbox_prep.cli import main
from harness_rl.sandbox_prep.local import grade_with
from harness_rl.sandbox_prep.sets.load import task_places
from harness_rl.sandbox_prep.sets.store import set_dir
from harness_rl.trainer.config.loader import load_recipe
from harness_rl.trainer.warm_start import demonstrations
from harness_rl.trainer.warm_start.demonstrations import exemplary, play_solutions
from support.analyst import as_script, expected_answer, play_here, reader, run_sql, understand
from support.episodes import tool_results
from support.sandbox import write_task

# Runs record these. Any change to the tasks needs a new version in sets/generated.py.
DIGESTS = {
    "train": "c3e3c9581812be5eb4f993700b73889354992260ba57bbcd5799a30d7d913414",
    "validation": "d4874708845902248a5e6991b847ecae4d753bb72b6eac8fbfbc89a60e8eab54",
    "test": "2bb9f15d4adbef7ed9d89295149cdb8d7ac66f7a61aa01fa9369069c2d8f0292",
    "demos": "3102b20cffd3f2378409fae741ff0770c954f9a23fd84f42d3dfcd306f9adb38",
}
SPLITS = ("train", "validation", "test")
RECIPE = load_recipe("analyst")
wasteful = partial(reader, wasteful=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("analyst")
    main(["analyst", "--out", str(folder)])
    return folder


@pytest.fixture(scope="module")
def loaded(folder):
    return {split: load_tasks(f"{folder}:{split}") for split in SPLITS} | {"demos": load_tasks(folder / "demos")}


@pytest.fixture(scope="module")
def sets(loaded):
    return {name: each.tasks for name, each in loaded.items()}


def skills(task):
    return task.metadata["kind"].split("+")


def values(tasks, key):
    return {task.metadata[key] for task in tasks}


def one_of_each_kind(tasks):
    return list({task.metadata["kind"]: task for task in tasks}.values())


def blind(condition="= '{}'", file="{}_v99.csv"):
    """The right query, written from the instruction alone."""

    def policy(instruction):
        fields, asked = understand(instruction)
        described = re.fullmatch(r"the latest (\w+) file", fields["File"])
        name = file.format(described[1]) if described else fields["File"]
        yield f'sql {name} "{asked.query(condition)}" > answer.txt'

    return policy


def test_it_is_the_same_everywhere(loaded):
    assert [len(each.tasks) for each in loaded.values()] == [1000, 250, 250, 600]
    assert {name: each.digest for name, each in loaded.items()} == DIGESTS


def test_it_passes_its_own_check(folder):
    assert [
        problem for each in (folder, folder / "demos") for report in check_set(each) for problem in report.problems
    ] == []


@pytest.mark.parametrize("split", SPLITS)
def test_a_policy_that_reads_solves_every_task_with_a_call_for_each_skill(sets, split):
    for task in sets[split]:
        played = play_here(task, reader)
        assert played.passed, task.name
        assert len(played.commands) == task.metadata["reference_calls"] == len(skills(task)) + 1
        assert solution_commands(task) == (None if split == "train" else played.commands)


@pytest.mark.parametrize("split", SPLITS)
def test_no_constant_answer_scores(sets, split):
    assert max(Counter(map(expected_answer, sets[split])).values()) <= 0.03 * len(sets[split])


@pytest.mark.parametrize("split", SPLITS)
def test_the_right_query_fails_when_written_blind(sets, split):
    """Only the guess at the file's version can be lucky."""
    passed = [task for task in sets[split] if play_here(task, blind()).passed]
    assert len(passed) <= 0.01 * len(sets[split])
    assert values(passed, "kind") <= {"find"}


def test_a_wildcard_for_the_file_or_the_label_does_not_help(sets):
    policy = blind("LIKE '%{}%'", "{}*.csv")
    assert [task.name for task in sets["validation"] if play_here(task, policy).passed] == []


def test_the_blind_policy_fails_only_for_what_it_cannot_see(sets):
    for task in [task for task in sets["validation"] if skills(task) == ["find"]]:
        assert play_here(task, blind(file=solution_commands(task)[-1].split()[1])).passed


@pytest.mark.parametrize(
    ("skill", "pattern"),
    [("find", r"_v(\d+)"), ("header", r"WHERE \w+_(\w+)"), ("spelling", r"(\d+)'"), ("error", r"--skip (\d+)")],
)
def test_what_a_look_shows_cannot_be_learned_by_heart(sets, skill, pattern):
    """The best fixed guess, chosen with hindsight, with every other obstacle taken away."""
    tasks = [task for name in ("validation", "test", "demos") for task in sets[name] if skill in skills(task)]
    needed = Counter(re.search(pattern, solution_commands(task)[-1])[1] for task in tasks)
    assert max(needed.values()) <= 0.05 * len(tasks)


def test_the_older_file_gives_a_wrong_answer_and_no_error(sets):
    played = [play_here(task, partial(reader, choose=min)) for task in sets["validation"] if "find" in skills(task)]
    assert {(each.passed, each.outputs[-1]) for each in played} == {(False, "(no output)")}


def test_detours_fit_the_recipe_and_leave_calls_to_save(sets):
    tasks = sets["validation"] + sets["test"]
    played = [play_here(task, wasteful) for task in tasks]
    assert all(each.passed for each in played)
    assert max(len(each.commands) for each in played) + 1 <= RECIPE.max_model_calls
    assert max(len(output) for each in played for output in each.outputs) <= RECIPE.max_tool_output_bytes
    assert fmean(task.metadata["reference_calls"] for task in tasks) < 0.75 * fmean(
        len(each.commands) for each in played
    )


def test_a_demonstration_shows_one_skill_with_or_without_detours(sets):
    assert Counter(task.metadata["kind"] for task in sets["demos"]) == dict.fromkeys(
        ("find", "header", "spelling", "error"), 150
    )
    assert values(sets["demos"], "table") == values(sets["train"], "table")
    assert not {task.instruction for task in sets["demos"]} & {
        task.instruction for task in sets["validation"] + sets["test"]
    }
    shapes = set()
    for task in sets["demos"]:
        played = play_here(task, lambda _, task=task: (command for command in solution_commands(task)))
        assert played.passed, task.name
        looks = (re.search(r"^ls|^head|DISTINCT|skip|$", command)[0] or "query" for command in played.commands)
        shapes.add((task.metadata["kind"], " ".join(looks)))
    ways = {"header": ["head query", "query head query"], "spelling": ["DISTINCT query", "query DISTINCT query"]}
    ways["error"] = ["query skip"]
    named = {(kind, f"{first}{way}") for kind in ways for way in ways[kind] for first in ("", "ls ")}
    assert shapes == {("find", "ls query"), *named}


@pytest.mark.parametrize(("split", "pair"), [("validation", {"spelling", "error"}), ("test", {"header", "error"})])
def test_the_evaluator_tells_unseen_tables_from_unseen_combinations(sets, split, pair):
    plan = plan_tasks(sets[split], 1, sets["train"])
    halves = Counter((each.labels["table"], each.labels["kind"]) for each in plan.values())
    assert halves == {("unseen", "seen"): 126, ("seen", "unseen"): 124}
    for half in ("seen", "unseen"):
        tasks = [task for task in sets[split] if plan[task.name].labels["kind"] == half]
        assert len(values(tasks, "source")) == 12
        assert {pair <= set(skills(task)) for task in tasks} == {half == "unseen"}
    assert not any(pair <= set(skills(task)) for task in sets["train"])


def test_validation_shows_nothing_that_the_test_split_holds_out(sets):
    assert not values(sets["validation"], "table") & values(sets["test"], "table")
    assert not any({"header", "error"} <= set(skills(task)) for task in sets["validation"])
    words = [
        {word for name, group, labels, measures in subjects for word in (name, group, *labels, *measures)}
        for subjects in SUBJECTS.values()
    ]
    assert [first & second for first, second in combinations(words, 2)] == [set()] * 3
    assert all(len({label[0] for label in each.labels}) == 4 for subjects in SUBJECTS.values() for each in subjects)


@pytest.mark.slow
async def test_lean_opencode_in_the_sandbox_shows_what_the_quick_route_does(sets):
    tasks = one_of_each_kind(sets["test"])
    hardest = next(task for task in tasks if len(skills(task)) == 4)
    games = [*((task, reader) for task in tasks), (hardest, wasteful), (hardest, blind())]
    assert (len(tasks), RECIPE.harness, RECIPE.harness_profile) == (13, "opencode", "lean")
    with ScriptedEngine(as_script(reader)) as engine:
        # The scripted engine's tokens are bytes.
        async with EpisodeRunner(RECIPE.episode.model_copy(update={"context_length": 8192}), engine.url) as runner:
            for task, policy in games:
                engine.script = as_script(policy)
                episode, quick = await runner.run(task), play_here(task, policy)
                assert (episode.ending, episode.grade) == ("finished", quick.passed)
                assert tool_results(episode) == quick.outputs
    assert episode.grade == 0


async def test_a_solution_passes_as_a_script_although_a_line_of_it_fails(sets):
    task = next(task for task in sets["validation"] if len(skills(task)) == 3 and "error" in skills(task))
    assert [await grade_with(task.path, agent) for agent in ("oracle", "nop")] == [1, 0]


@pytest.mark.parametrize("processes", [1, pytest.param(2, marks=pytest.mark.slow)])
async def test_the_warm_start_plays_demonstrations_with_their_real_errors(sets, monkeypatch, processes):
    monkeypatch.setattr(demonstrations, "default_processes", lambda *_: processes)
    monkeypatch.setattr(demonstrations, "_WORTH_A_PROCESS", 1)
    tasks = one_of_each_kind(sorted(sets["demos"], key=lambda task: len(solution_commands(task))))
    episodes = await play_solutions(tasks, RECIPE.episode.model_copy(update={"context_length": 8192}))
    assert all(map(exemplary, episodes))
    shown = "".join(result for episode in episodes for result in tool_results(episode))
    assert all(words in shown for words in (".csv\n", "no such column", "no rows match", "is damaged"))


@pytest.mark.parametrize(
    ("arguments", "out", "err"),
    [
        (["--skip", "3", "a.csv", "SELECT MAX(n), AVG(n) FROM t"], "10, 9.5\n", ""),
        (["a.csv", "SELECT k FROM t", "--skip", "3"], "x\ny\n", ""),
        (["--skip", "2", "a.csv", "SELECT k FROM t"], "", "sql: line 3 is damaged; add --skip 3\n"),
        (["--skip", "3", "a.csv", "SELECT COUNT(*) FROM t where k = 'z'"], "0\n", "sql: no rows match\n"),
        (["--skip", "3", "a.csv", "SELEC"], "", 'sql: near "SELEC": syntax error\n'),
        (["b.csv", "SELECT 1"], "", "sql: b.csv: No such file or directory\n"),
        (["answer.txt", "SELECT 1"], "", "sql: answer.txt is empty\n"),
        (["SELECT 1"], "", 'usage: sql FILE "SELECT ... FROM t"\n'),
        (["a.csv", "SELECT 1", "--skip"], "", 'usage: sql FILE "SELECT ... FROM t"\n'),
    ],
)
def test_sql_says_in_one_line_what_is_wrong(sets, tmp_path, arguments, out, err):
    (tmp_path / "a.csv").write_text("k,n\nx,9\n#REF!\ny,10\n")
    (tmp_path / "answer.txt").touch()
    assert run_sql(sets["train"][0], tmp_path, arguments) == (out, err)


def test_the_recipes_names_load_from_the_cache(prep):
    assert task_places(RECIPE.warm_start.source) == {"analyst-demos:train"}
    assert load_tasks(RECIPE.tasks.validation).digest == DIGESTS["validation"]
    with pytest.raises(InputError, match=r"needs one of its splits: analyst-demos:train$"):
        load_tasks("analyst-demos:test")


def test_a_users_earlier_set_of_the_same_name_is_not_overwritten(prep, tmp_path):
    write_task(tmp_path / "mine/train/one", "separate")
    assert prep("add", tmp_path / "mine", "--name", "mine").code == 0
    set_dir("mine").rename(set_dir("analyst"))
    with pytest.raises(InputError, match="a set of yours has its name; rename"):
        load_tasks("analyst:train")
    set_dir("analyst").rename(set_dir("kept"))
    assert [task.name for task in load_tasks("kept:train").tasks] == ["one"]

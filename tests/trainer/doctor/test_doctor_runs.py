import math
import re
from pathlib import Path

import pytest
from scipy import stats

from harness_rl.evaluator import summarise
from harness_rl.trainer.cli import main
from harness_rl.trainer.config.loader import load_recipe
from harness_rl.trainer.doctor import live, step_checks
from harness_rl.trainer.doctor.live import LiveDoctor
from harness_rl.trainer.doctor.shares import Share
from harness_rl.trainer.looping import is_looping
from support.doctor import FakeRun, exchanges, found, report
from support.evaluations import episode, store


def always(value):
    return lambda step: value


FAULTS = {
    "low_baseline": {"rate": always(0.12), "alike": 20},
    "context_overflow": {"endings": {"context_full": 0.2}},
    "cut_off_replies": {"endings": {"cut_off": 0.15}},
    "unparsed_calls": {"endings": {"unparsed_call": 0.06}},
    "out_of_budget": {"endings": {"budget": 0.5}},
    "out_of_time": {"endings": {"time_limit": 0.3}},
    "sandbox_limit": {"endings": {"sandbox_limit": 0.3}},
    "rejected_calls": {"endings": {"rejected": 0.1}},
    "harness_crashes": {"endings": {"harness_crashed": 0.1}},
    "looping": {"looping": 0.2},
    "looping until the budget ends": {"looping": 0.5},
    "forks": {"forks": 2},
    "verifier_failed": {"endings": {"verifier_failed": 0.15}},
    "unattributed": {"failing": 0.06, "cause": "unattributed"},
    "unproven_verifier": {"failing": 0.06, "cause": "unproven_verifier"},
    "failures": {"failing": 0.2},
    "no_contrast": {"alike": 0.05},
    "update_lost": {"metrics": {"sync/kept_share": always(0.14)}},
    "sampler_mismatch": {"metrics": {"logprob_diff/mean": always(0.3)}},
    "sampler_mismatch by ratio": {"metrics": {"sampling/importance_sampling_ratio/mean": always(0.85)}},
    "staleness": {"metrics": {"sample/dropped_stale_count": always(16)}},
    "staleness by clipping": {"metrics": {"clip_ratio/region_mean": always(0.3)}},
    "entropy_collapse": {"metrics": {"entropy": lambda step: 0.6 * 0.7**step}},
    "trainer_waiting": {"metrics": {"perf/rollout_wait_s": always(26)}},
    "diverged": {"metrics": {"grad_norm": lambda step: math.nan if step == 12 else 0.1}},
    "getting_worse": {"rate": lambda step: 0.7 if step <= 6 else 0.15, "alike": 20},
}


@pytest.mark.parametrize("keep", [True, False], ids=["episodes kept", "metrics alone"])
@pytest.mark.parametrize("fault", FAULTS)
def test_an_injected_fault_is_the_only_finding(capsys, tmp_path, fault, keep):
    assert list(found(capsys, FakeRun(tmp_path).train(keep=keep, **FAULTS[fault]))) == [fault.split()[0]]


@pytest.mark.parametrize("seed", range(8))
def test_a_healthy_run_is_quiet_at_every_step(capsys, tmp_path, seed):
    run, said = FakeRun(tmp_path, recipe=("lfm", "starter")[seed % 2], seed=seed), []
    doctor = LiveDoctor(tmp_path, said.append)
    for _ in range(20):
        run.train(1)
        doctor.look(last=True)
    assert said == []
    assert found(capsys, tmp_path, "--strict") == {}


@pytest.mark.parametrize(
    ("commands", "results", "loops"),
    [
        ("", "", False),
        ("aa", "xx", False),
        ("aaa", "xxx", True),
        ("baaa", ["y", "x", "x", None], True),
        ("abab", "xyxy", True),
        ("aaaa", "wxyz", False),  # polling
        ("1t2t3t", "-f-f-f", False),  # edits, each followed by the same failing tests
    ],
)
def test_what_counts_as_a_loop(commands, results, loops):
    assert is_looping(exchanges(commands, results)) == loops


def test_a_long_flat_curve_is_named_and_a_rising_one_is_not(capsys, tmp_path):
    flat = FakeRun(tmp_path / "flat").train(130, keep=False, rate=always(0.35), alike=200)
    assert list(found(capsys, flat)) == ["no_progress"]
    assert found(capsys, FakeRun(tmp_path / "rising").train(130, keep=False)) == {}


def test_entropy_may_fall_while_the_pass_rate_rises(capsys, tmp_path):
    falling = {"metrics": {"entropy": lambda step: 0.1 if step <= 6 else 0.01}, "alike": 20}
    learning = FakeRun(tmp_path / "learning").train(rate=lambda step: 0.35 if step <= 6 else 0.7, **falling)
    assert found(capsys, learning) == {}
    assert list(found(capsys, FakeRun(tmp_path / "stuck").train(rate=always(0.35), **falling))) == ["entropy_collapse"]


def test_scaled_advantages_are_measured_in_the_groups(capsys, tmp_path):
    easy = {"rate": always(0.8), "alike": 1.5}
    scaled = found(capsys, FakeRun(tmp_path / "scaled", "scale_advantages=true").train(**easy))
    assert re.match(r"In the last 32 groups, [3-7]\d%", scaled["bonus_outweighs_correctness"]["evidence"])
    assert found(capsys, FakeRun(tmp_path / "plain").train(**easy)) == {}


@pytest.mark.parametrize("settings", [(), ("reward=discounted",)])
def test_a_reward_that_is_chosen_to_save_calls_may_weigh_them_heavily(capsys, tmp_path, settings):
    easy = {"rate": always(0.9), "alike": 1.5}
    run = FakeRun(tmp_path / "built-in", *settings, recipe="analyst")
    reward = run.recipe.reward_function()
    assert "bonus_outweighs_correctness" not in found(capsys, run.train(reward=reward, **easy))
    unknown = FakeRun(tmp_path / "own", "reward=not_installed_here:score", recipe="analyst")
    assert "bonus_outweighs_correctness" in found(capsys, unknown.train(reward=reward, **easy))


def test_a_reward_that_puts_wrong_above_right_is_critical(capsys, tmp_path):
    run = FakeRun(tmp_path, "reward=not_installed_here:score")
    run.train(reward=lambda episode: episode.grade - 0.3 * episode.tool_call_count)
    finding = found(capsys, tmp_path)["bonus_outweighs_correctness"]
    assert finding["severity"] == "critical"
    assert "a wrong episode got more reward" in finding["evidence"]


def test_partial_grades_are_contrast(capsys, tmp_path):
    FakeRun(tmp_path, recipe="starter").train(right=lambda draw: draw.uniform(0.1, 0.9))
    assert found(capsys, tmp_path) == {}


def test_a_run_that_never_takes_a_step_is_diagnosed_from_its_episodes(capsys, tmp_path):
    run = FakeRun(tmp_path)
    for _ in range(16):
        run.play_group(rate=always(0.001))
    findings = found(capsys, tmp_path)
    assert {name: finding["severity"] for name, finding in findings.items()} == {
        "low_baseline": "critical",
        "no_contrast": "critical",
    }
    assert "too hard" in findings["no_contrast"]["fix"]


def test_large_groups_still_fill_the_window(capsys, tmp_path):
    assert "no_contrast" in found(capsys, FakeRun(tmp_path, "group_size=64", "in_flight=256").train(5, alike=0.005))


def test_findings_are_ranked_and_a_mended_fault_goes_away(capsys, tmp_path):
    run = FakeRun(tmp_path)
    run.train(endings={"unparsed_call": 0.07, "context_full": 0.5, "cut_off": 0.2})
    assert list(found(capsys, tmp_path)) == ["context_overflow", "cut_off_replies", "unparsed_calls"]
    assert found(capsys, run.train(8)) == {}


def test_a_measured_update_overrules_the_recipe(capsys, tmp_path):
    run = FakeRun(tmp_path, "rounding=nearest")
    assert list(found(capsys, tmp_path)) == ["update_lost"]
    assert found(capsys, run.train(2)) == {}
    assert list(found(capsys, tmp_path, "--static")) == ["update_lost"]


def test_a_cpu_trainer_may_wait_while_episodes_use_its_cores(capsys, tmp_path):
    waiting = {"perf/rollout_wait_s": always(25)}
    assert found(capsys, FakeRun(tmp_path / "a", "engine=cpu", recipe="starter").train(metrics=waiting)) == {}
    starved = FakeRun(tmp_path / "b", "engine=cpu", "in_flight=1", recipe="starter").train(metrics=waiting)
    assert "83% of its time" in found(capsys, starved)["trainer_waiting"]["evidence"]


@pytest.mark.parametrize(
    ("settings", "cores", "model", "evidence", "fix"),
    [
        ([], 0.97, 0.1, "97% busy, so more in flight will not help", "harness_profile=lean"),
        (["harness_profile=lean"], 0.9, 0.7, "90% busy", "more cores, or add machines"),
        (["engine=cpu"], 0.99, 0.9, "90% of its time waiting for the model", "Sample on a GPU"),
        (["max_staleness=0"], 0.2, 0.9, "in flight.", "Raise max_staleness"),
        ([], 0.2, 0.9, "90% of its time waiting for the model", "more memory or GPUs"),
        (["ray=auto"], 0.1, 0.1, "10% of its time waiting for the model", "add nodes"),
        ([], 0.15, 0.1, "only 15% busy", "Raise in_flight."),
    ],
)
def test_a_waiting_trainer_is_told_the_real_limit(capsys, tmp_path, settings, cores, model, evidence, fix):
    metrics = {"perf/rollout_wait_s": 29.5, "perf/cores_busy": cores, "rollout/model_share": model}
    run = FakeRun(tmp_path, *settings).train(metrics={name: always(value) for name, value in metrics.items()})
    finding = found(capsys, run)["trainer_waiting"]
    assert evidence in finding["evidence"] and fix in finding["fix"]
    assert cores < 0.85 or "in_flight" not in finding["fix"]


def test_evaluations_give_the_baseline_and_their_own_size(capsys, tmp_path):
    FakeRun(tmp_path).train()
    for step in (0, 10):
        episodes = [episode(f"task-{number}", float(step <= number < 12 + step)) for number in range(100)]
        store(tmp_path / "eval" / f"checkpoint-{step}", episodes, settings={"harness": "opencode"})
    greedy = [episode(f"t{task}", 1) for task in range(10)]
    store(tmp_path / "eval/greedy/checkpoint-0", greedy, settings={"harness": "opencode", "temperature": 0})
    findings = found(capsys, tmp_path)
    assert list(findings) == ["low_baseline", "evaluation_too_small"]
    assert "12 of 100 (12%)" in findings["low_baseline"]["evidence"]
    assert findings["evaluation_too_small"]["fix"] == "Evaluate with --n 250 --attempts 1."


def test_the_size_of_the_evaluation_is_judged_from_the_runs_own_figures(capsys, tmp_path):
    FakeRun(tmp_path, "published_pass_rate=none", test_tasks=20).train(3, rate=always(1e-4), alike=200)
    assert "From the pass rate of 0%" in found(capsys, tmp_path)["evaluation_too_small"]["evidence"]
    for step in (0, 3):
        played = [episode(f"t{n}", (n + step) % 5 < 2) for n in range(20)]
        store(tmp_path / f"eval/checkpoint-{step}", played, settings={"harness": "opencode"})
    reported = summarise(tmp_path / "eval").curves[0].final.comparison.paired.detectable_gain
    assert f"a gain of {100 * reported:.1f} points" in found(capsys, tmp_path)["evaluation_too_small"]["evidence"]


def test_a_collapse_is_not_blamed_on_hard_tasks(capsys, tmp_path):
    FakeRun(tmp_path).train(20, rate=lambda step: 0.5 if step <= 8 else 0.002, alike=20)
    assert found(capsys, tmp_path)["no_contrast"]["fix"].startswith("The policy has collapsed")


def test_a_live_runs_loose_ends_are_passed_over_and_nothing_is_written(capsys, tmp_path):
    FakeRun(tmp_path).train()
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('[]\n{"step": "x"}\n{"format": 1, "step": 13, "lo')
    (tmp_path / "episodes" / "000099-cut.json").write_text('{"format": 1, "ta')
    (tmp_path / "episodes" / "000100-gone.json").symlink_to("nowhere")
    before = {path: path.lstat().st_mtime_ns for path in tmp_path.rglob("*")}
    answer = report(capsys, tmp_path)
    assert answer["findings"] == []
    assert answer["not_checked"] == ["1 episode files that cannot be read."]
    assert {path: path.lstat().st_mtime_ns for path in tmp_path.rglob("*")} == before


def test_an_empty_run_says_what_it_could_not_check(capsys, tmp_path):
    FakeRun(tmp_path)
    answer = report(capsys, tmp_path)
    assert (answer["findings"], len(answer["not_checked"])) == ([], 4)


def test_records_from_a_later_version_are_refused(capsys, tmp_path):
    FakeRun(tmp_path)
    (tmp_path / "metrics.jsonl").write_text('{"format": 2, "step": 1}\n')
    with pytest.raises(SystemExit, match="2"):
        main(["doctor", str(tmp_path)])
    assert "upgrade" in capsys.readouterr().err


def test_an_agents_escape_codes_do_not_reach_the_terminal(capsys, tmp_path):
    run = FakeRun(tmp_path)
    for _ in range(4):
        run.play_group(failing=0.5)
    main(["doctor", str(tmp_path)])
    assert "sandbox (no space left [2J)" in capsys.readouterr().out


def test_training_says_each_warning_once_as_it_arises(tmp_path):
    run, said = FakeRun(tmp_path, "learning_rate=1e-6", "task_sampling=uniform"), []
    doctor = LiveDoctor(tmp_path, said.append)
    for step in range(12):
        doctor.look(last=True)
        if step == 6:
            assert len(said) == 1
        run.train(1, alike=20, metrics={"sync/kept_share": lambda step: 1.0 if step <= 6 else 0.1})
    assert [line.split(": ")[1] for line in said] == ["learning_rate", "update_lost"]


def test_the_doctor_cannot_fail_a_step(tmp_path, caplog):
    def broken_terminal(text):
        raise OSError("gone")

    LiveDoctor(tmp_path, print).look()
    FakeRun(tmp_path, "learning_rate=1e-6")
    LiveDoctor(tmp_path, broken_terminal).look()
    assert caplog.messages == ["the doctor could not examine the run"] * 2


def test_a_slow_look_earns_a_rest_but_the_last_step_is_seen(tmp_path, monkeypatch):
    run, said = FakeRun(tmp_path), []
    clock = iter([0, 1, 10, 20, 21])
    monkeypatch.setattr(live, "time", type("Clock", (), {"monotonic": lambda: next(clock)}))
    doctor = LiveDoctor(tmp_path, said.append)
    doctor.look()
    run.train(**FAULTS["update_lost"])
    doctor.look()
    assert said == []
    doctor.look(last=True)
    assert len(said) == 1


def test_every_metric_that_the_doctor_reads_is_one_that_training_writes():
    doctor = Path(step_checks.__file__).parent
    writers = [*doctor.parent.glob("rl/*.py"), *doctor.parent.glob("sync/*.py")]
    written = "".join(path.read_text() for path in writers).replace("{prefix}", "")
    read = set(re.findall(r'"([a-z_]+/[a-z_/]+)"', "".join(path.read_text() for path in doctor.glob("*.py"))))
    read = read - {"failures/stale_count"} | {"entropy", "pass_rate", "episode_count", "failures/{cause}_count"}
    read = read - {"dropped/equal_rewards_count"} | {"dropped/{episode.dropped}_count"}
    assert len(read) > 12
    assert [name for name in sorted(read | {"endings/{ending}"}) if f'"{name}"' not in written] == []


@pytest.mark.parametrize(("hits", "total"), [(0, 16), (3, 40), (12, 100), (250, 250)])
def test_bounds_are_wilsons(hits, total):
    expected = stats.binomtest(hits, total).proportion_ci(2 * stats.norm.cdf(2) - 1, method="wilson")
    assert Share(hits, total).bounds == pytest.approx(tuple(expected), abs=1e-9)


def test_a_few_hard_tasks_in_a_row_are_not_a_fall():
    """The first steps of a default run, whose pass rate was back at 50% two steps later."""
    played = [(29, 16, 0.31), (19, 32, 0.69), (13, 8, 0.88), (7, 10, 0.25), (13, 16, 0), (31, 35, 0.12)]

    def findings(times):
        steps = [
            {"step": step, "episode_count": times * count, "pass_rate_weight": weight, "pass_rate": rate}
            for step, (count, weight, rate) in enumerate(played, 1)
        ]
        return {finding.id for finding in step_checks.check_steps(load_recipe("starter"), steps, "cpu")}

    assert "getting_worse" in findings(3) - findings(1)

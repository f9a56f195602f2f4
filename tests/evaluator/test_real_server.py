"""Tiny real models on servers that the evaluator starts and stops itself."""

import pytest
import torch

from harness_rl.evaluator.running.progress import Progress
from harness_rl.rollout import PolicySettings, read_episode
from support.evaluations import evaluator, write_run
from support.models import random_adapter, tiny_llama
from support.processes import children
from support.serving import plain_logprobs, plain_model


def servers():
    return children(given="harness_rl.rollout.serving.cpu")


@pytest.mark.slow
def test_adapters_that_share_a_server_and_a_full_checkpoint_are_what_is_sampled_even_after_a_crash(
    tmp_path, sets, monkeypatch
):
    base = tiny_llama(tmp_path / "base")
    policy = PolicySettings(model=str(base), engine="cpu", tool_parser="lfm2")
    run = write_run(tmp_path / "runs/tiny", sets, steps=(), policy=policy, max_output_tokens=6)
    adapter = random_adapter(base, run / "checkpoints/checkpoint-0")
    wider = random_adapter(base, run / "checkpoints/checkpoint-4", seed=1, rank=16)
    full = tiny_llama(run / "checkpoints/checkpoint-9", seed=1)
    before, add, killed = set(servers()), Progress.add, []

    def crash_once(progress, episode):
        add(progress, episode)
        if not killed:
            killed.append([p for p in servers() if p not in before][-1])
            killed[0].kill()

    monkeypatch.setattr(Progress, "add", crash_once)
    done = evaluator("--n", 2, "--concurrency", 1, "--checkpoint", "all", "--greedy", "--json")
    assert (done.code, done.json["a"]["graded"], done.json["b"]["graded"]) == (0, 2, 2), done.err
    assert not done.json["a"]["played_again"]
    assert "starting it again" in done.err and set(servers()) <= before
    assert sorted(log.parent.name for log in run.glob("eval/**/server.log")) == ["checkpoint-0", "checkpoint-9"]
    for step, model in {0: plain_model(base, adapter), 4: plain_model(base, wider), 9: plain_model(full)}.items():
        for path in (run / f"eval/checkpoint-{step}/episodes").iterdir():
            turn = read_episode(path).turns[0]
            expected = plain_logprobs(model, turn.prompt_ids, turn.sampled_ids)
            assert turn.logprobs == pytest.approx(expected, abs=1e-3)
        greedy = [read_episode(path).turns[0] for path in (run / f"eval/greedy/checkpoint-{step}/episodes").iterdir()]
        assert len(greedy) == 2
        for turn in greedy:
            logits = model(torch.tensor([[*turn.prompt_ids, *turn.sampled_ids]])).logits[
                0, len(turn.prompt_ids) - 1 : -1
            ]
            assert turn.logprobs == pytest.approx(logits.log_softmax(-1).amax(-1).tolist(), abs=1e-3)
            assert turn.logprobs == pytest.approx(plain_logprobs(model, turn.prompt_ids, turn.sampled_ids), abs=1e-3)


@pytest.mark.slow
def test_a_model_is_not_scored_through_a_parser_that_cannot_read_it(tmp_path, sets):
    flags = ["--model", tiny_llama(tmp_path / "base"), "--tasks", sets["test"], "--n", 1, "--set", "engine=cpu"]
    done = evaluator(*flags, "--set", "tool_parser=hermes", "--out", "wrong")
    assert done.code == 2 and "tool_parser=lfm2" in done.err and "--set" in done.err
    assert evaluator(*flags).code == 0

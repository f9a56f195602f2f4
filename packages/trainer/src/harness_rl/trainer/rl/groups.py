"""From a group's rewards to its advantages, and from its episodes to the token sequences that are trained on."""

import base64
import io
from dataclasses import dataclass, field

import numpy as np

from harness_rl.reward import group_advantages
from harness_rl.rollout import Episode, Turn
from harness_rl.trainer.config.recipe import Recipe
from harness_rl.trainer.looping import is_looping
from harness_rl.trainer.rl.task_sampler import Draw


@dataclass(frozen=True, eq=False)
class Sample:
    """One token sequence of an episode. Each array has an entry for each token."""

    ids: np.ndarray
    trained: np.ndarray
    logprobs: np.ndarray
    versions: np.ndarray
    """Of the policy that sampled each trained token."""
    episode: str
    advantage: float | None
    """None for a sample that is only scored, to compare the trainer with the sampler."""
    experts: np.ndarray | None = None
    """For a mixture of experts, those that the sampler chose in each layer, or -1."""


@dataclass(eq=False)
class Group:
    """`group_size` episodes of one task, which are compared with each other."""

    draw: Draw
    started: int = 0
    episodes: list[Episode] = field(default_factory=list)
    """Those that have ended."""
    samples: list[Sample] = field(default_factory=list)
    version: int = 0
    """Of the oldest policy that sampled a token in `samples`."""

    @property
    def equal_rewards(self) -> bool:
        return len({episode.reward for episode in self.episodes} - {None}) == 1

    def judge(self, recipe: Recipe, distilling: bool = False) -> None:
        """Give each episode its advantage, and either samples or the reason why it has none."""
        rewards = [episode.reward for episode in self.episodes]
        for episode, advantage in zip(
            self.episodes, group_advantages(rewards, scale=recipe.scale_advantages), strict=True
        ):
            pushed_against = advantage < 0 and recipe.loop_cost and is_looping(episode.transcript)
            not_better = recipe.train_on == "better" and advantage <= 0 and not pushed_against
            advantage = 0.0 if distilling and not_better else advantage
            episode.advantage = None if episode.reward is None else advantage
            if episode.reward is None:
                episode.dropped = "failed" if episode.failure else "no_reward"
            elif self.equal_rewards and not distilling:
                episode.dropped = "equal_rewards"
            elif not_better and not distilling:
                episode.dropped = "not_better"
            elif not (samples := samples_of(episode, advantage)):
                episode.dropped = "no_tokens"
            elif max(len(sample.ids) for sample in samples) > recipe.tokens_per_row:
                episode.dropped = "too_long"
            else:
                self.samples += samples
        self.version = min((int(sample.versions[sample.trained].min()) for sample in self.samples), default=0)


def samples_of(episode: Episode, advantage: float | None) -> list[Sample]:
    """A turn joins the sequence that its prompt extends, so each sampled token follows exactly what the policy read."""
    chains: list[tuple[list[int], list[tuple[int, int]]]] = []
    for number, turn in enumerate(episode.turns):
        if not any(turn.loss_mask):
            continue
        prompt = turn.prompt_ids
        chain = next((chain for chain in reversed(chains) if prompt[: len(chain[0])] == chain[0]), None)
        if chain is None:
            chains.append(chain := ([], []))
        chain[0][:] = prompt + turn.sampled_ids
        chain[1].append((number, len(prompt)))
    samples = []
    for ids, turns in chains:
        trained, logprobs, versions = (np.zeros(len(ids), kind) for kind in (bool, np.float32, np.int32))
        for number, start in turns:
            turn = episode.turns[number]
            place = slice(start, start + len(turn.sampled_ids))
            trained[place], logprobs[place], versions[place] = turn.loss_mask, turn.logprobs, turn.policy_version
        experts = _experts([episode.turns[number] for number, _ in turns], len(ids))
        samples.append(Sample(np.array(ids, np.int64), trained, logprobs, versions, episode.id, advantage, experts))
    return samples


def _experts(turns: list[Turn], tokens: int) -> np.ndarray | None:
    """Where two turns read the same token, the choice is that of the one which sampled it, the earlier."""
    experts = None
    for turn in reversed(turns):
        if turn.routed_experts:
            chosen = np.load(io.BytesIO(base64.b64decode(turn.routed_experts)))
            if experts is None:
                experts = np.full((tokens, *chosen.shape[1:]), -1, np.int16)
            end = len(turn.prompt_ids) + len(turn.sampled_ids) - 1
            experts[end - len(chosen) : end] = chosen
    return experts

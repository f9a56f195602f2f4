"""Everything that decides a run, typed. Imports without torch."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import asdict
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, ValidationInfo, field_validator, model_validator

from harness_rl.common.errors import InputError
from harness_rl.common.hub import is_repository
from harness_rl.reward import RewardFunction, reward_by_name
from harness_rl.rollout import EpisodeSettings, PolicySettings
from harness_rl.rollout.settings import HarnessName
from harness_rl.trainer import losses

SECRET_KEY = re.compile(r"secret|password|credential|authorization|(api.?|\b|_)key$|token$", re.IGNORECASE)

_Beta = Annotated[float, Field(ge=0, lt=1)]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Lora(_Section):
    rank: int = Field(32, ge=1)
    alpha: float = Field(64, gt=0)
    targets: Literal["all-linear", "auto"] | list[str] = Field("all-linear", min_length=1)
    """Ends of module names, such as `q_proj` or `self_attn.out_proj`. `auto` chooses for the model."""


class Tasks(_Section):
    train: str | dict[str, Annotated[float, Field(strict=True)]]
    """One set, or a mix: each set with its weight."""
    validation: str | None = None
    test: str | None = None

    @field_validator("train")
    @classmethod
    def _weighted(cls, train: str | dict[str, float]) -> str | dict[str, float]:
        """A weight of 0 takes out a set that the recipe inherited."""
        if isinstance(train, str):
            return train
        if not any(train.values()) or min(train.values()) < 0:
            raise ValueError("a mix needs weights of 0 or more, and one above 0, as in {easy = 3, hard = 1}")
        return {source: weight for source, weight in train.items() if weight}

    @property
    def mix(self) -> dict[str, tuple[str, float]]:
        """Each set's source and weight, under as little of the end of its path as tells the sets apart."""
        if isinstance(self.train, str):
            return {}
        for depth in itertools.count(1):
            named = {"/".join(source.split("/")[-depth:]): (source, weight) for source, weight in self.train.items()}
            if len(named) == len(self.train):
                break
        return dict(sorted(named.items()))

    @property
    def sources(self) -> dict[str, str]:
        """By split. The sets of a mix are under `train/NAME`, in the place of `train`."""
        training = {f"train/{name}": source for name, (source, _) in self.mix.items()} or {"train": str(self.train)}
        return training | self.model_dump(exclude={"train"}, exclude_none=True)


class WarmStart(_Section):
    """Supervised training before RL."""

    examples: NonNegativeInt | Literal["all"] = 0
    """The most conversations to use; 0 turns it off."""
    source: str | None = None
    """Tasks with solutions, episodes, a Harbor job, trajectories or a dataset; None is the training tasks."""
    reward_key: str | None = None
    """Which reward of a Harbor job is the grade. Its tasks need not be ours, nor have the recipe's `reward_key`."""
    epochs: int = Field(1, ge=1)
    batch_size: int = Field(4, ge=1)
    learning_rate: float = Field(5e-4, gt=0)


class Server(_Section):
    url: str | None = None
    """A server that is already running, instead of one of ours."""
    port: int | None = Field(None, ge=1, le=65535)
    """None takes a free one."""
    tensor_parallel: int = Field(1, ge=1)
    """GPUs that share one copy of the model. With merged sync, the server has as many copies as its GPUs allow."""
    memory_share: float | None = Field(None, gt=0, le=1)
    """Of each GPU that vLLM uses. None is 0.85 of its own, or the memory plan's part of the trainer's."""


class Recipe(EpisodeSettings, PolicySettings):
    model_config = _Section.model_config

    name: str = "run"
    seed: int = Field(42, ge=0, lt=2**32)
    tasks: Tasks
    lora: Lora | None = Lora()
    """None trains every weight."""
    start_from: str | None = None
    """The folder of an adapter to begin with, instead of a new one. A warm start goes on from it."""
    warm_start: WarmStart = WarmStart()

    more_harnesses: list[HarnessName] = Field(default_factory=list)
    """Each group is played under one harness, drawn from these and `harness`."""
    reward: str = "correctness_plus_efficiency"
    reward_options: dict[str, Any] = Field(default_factory=dict)
    loop_cost: float = Field(0.0, ge=0, allow_inf_nan=False)
    """Taken from the reward of an episode that loops, right or wrong. `train_on = "better"` keeps such an episode."""
    scale_advantages: bool | Literal["mean"] = False
    """True divides by the group's deviation, and `mean` by its mean reward."""
    train_on: Literal["all", "better"] = "all"
    """`better` leaves out the episodes that are not above their group's mean."""
    task_sampling: Literal["contrast", "uniform"] = "contrast"
    loss: str = "clipped"
    loss_options: dict[str, Any] = Field(default_factory=dict, validate_default=True)
    teacher: str | None = Field(None, min_length=1)
    """A model, an adapter or a vLLM server's URL, to distil from; or `start`, to stay near the start policy."""
    teacher_weight: float | None = Field(None, ge=0)
    """None is 1, or 0.05 for `start`. At 0 only a loss of your own uses the teacher."""
    teacher_steps: int | None = Field(None, ge=1)
    """The weight falls to nothing over so many steps. None is half of `steps`, or no fall for `start`."""

    steps: int = Field(1000, ge=1)
    minutes: float | None = Field(None, gt=0)
    """End RL after this long, even if steps remain. Counted anew each time that the run is started."""
    learning_rate: float = Field(2e-5, gt=0)
    warmup_steps: int = Field(0, ge=0)
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """After the warm-up. `linear` and `cosine` fall to nothing at `steps`."""
    weight_decay: float = Field(0.0, ge=0)
    max_grad_norm: float | None = Field(1.0, gt=0)
    """None leaves the gradient unclipped."""
    adam_betas: tuple[_Beta, _Beta] = (0.9, 0.999)
    group_size: int = Field(8, ge=2)
    groups_per_step: int | None = Field(None, ge=1)
    """None takes the fewest whole groups that fill `rows_per_step` rows on each GPU."""
    row_tokens: int | None = Field(None, ge=1)
    """Tokens in one forward pass, a shared prompt counted once; None is `context_length`."""
    rows_per_step: int = Field(1, ge=1)
    max_staleness: int = Field(4, ge=0)
    in_flight: int | None = Field(None, ge=1)
    """Episodes at once; None follows the machine."""

    trainer_gpus: int = Field(1, ge=1)
    """Each holds the whole policy and takes a share of each step. Without GPUs they are processes."""
    server: Server = Server()
    sync: Literal["auto", "adapter", "merged"] = "auto"
    sync_timeout: float = Field(120.0, gt=0)
    """Seconds for one call of a sync, or one transfer."""
    sync_tolerance: float | None = Field(None, gt=0)
    """The gap between trainer and server on the probe that ends a run. None follows the gap at the start."""
    replay_experts: bool = True
    """In a mixture of experts, train each token through the experts that vLLM chose for it."""
    rounding: Literal["stochastic", "nearest"] = "stochastic"
    """Left out, or given as `auto`, it is stochastic for an adapter and nearest for full fine-tuning."""

    validate_steps: int | None = Field(None, ge=1)
    """Play the validation tasks at the start, after every so many steps and at the end, and keep the best step."""
    validate_tasks: int = Field(100, ge=1)
    """The most to play, each once."""
    on_collapse: Literal["stop", "best", "continue"] = "stop"
    """`best` goes back to the best step, at half the learning rate."""

    save_steps: int = Field(100, ge=1)
    save_minutes: float | None = Field(None, gt=0)
    """Also save after the first step that ends this long after the last save."""
    keep_checkpoints: int = Field(12, ge=1)
    keep_episodes_gb: float = Field(5.0, ge=0)
    stall_minutes: float = Field(30.0, gt=0)
    report_to: list[Literal["trackio", "tensorboard", "wandb"]] = Field(default_factory=list)
    published_pass_rate: float | None = Field(None, gt=0, le=1)
    """What others measured for this model, harness and tasks before RL. The doctor holds the baseline against it."""
    hub_repo: str | None = None
    """OWNER/NAME of a Hub repository that gets each checkpoint."""
    hub_private: bool = True

    @field_validator("temperature")
    @classmethod
    def _samples(cls, temperature: float) -> float:
        if temperature == 0:
            raise ValueError(
                "at 0 the episodes of a group are all alike, and teach nothing; set it above 0, such as 1.0. "
                "`evaluator --greedy` evaluates at 0"
            )
        return temperature

    @field_validator("loss_options")
    @classmethod
    def _with_defaults(cls, options: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
        """So that a run records the values in force, whatever a later release makes the default."""
        if (built_in := losses.BUILT_IN.get(info.data.get("loss", ""))) is None:
            return options
        defaults = asdict(built_in())
        built_in(**{key: value for key, value in options.items() if key in defaults})
        return defaults | options

    @model_validator(mode="before")
    @classmethod
    def _choose_rounding(cls, values: Any) -> Any:
        """Fully trained weights are rounded to nearest in the trainer's own pass, and the server must run the same."""
        if isinstance(values, dict) and values.get("rounding", "auto") == "auto":
            return values | {"rounding": "nearest" if values.get("lora", True) is None else "stochastic"}
        return values

    @model_validator(mode="before")
    @classmethod
    def _choose_teaching(cls, values: Any) -> Any:
        """So that a run records them, and a later change of `steps` does not bring the teacher back."""
        if not (isinstance(values, dict) and values.get("teacher")):
            return values
        steps, penalty = values.get("steps", cls.model_fields["steps"].default), values["teacher"] == "start"
        half = max(1, steps // 2) if isinstance(steps, int) and not penalty else None
        defaults = {"teacher_weight": 0.05 if penalty else 1.0, "teacher_steps": half}
        return values | {key: value for key, value in defaults.items() if values.get(key) is None}

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.max_output_tokens >= self.context_length:
            raise ValueError(
                f"max_output_tokens ({self.max_output_tokens}) leaves no room for a prompt in context_length "
                f"({self.context_length}); lower the first or raise the second"
            )
        if self.row_tokens is not None and self.row_tokens < self.context_length:
            raise ValueError(
                f"row_tokens ({self.row_tokens}) is less than context_length ({self.context_length}), so long "
                "episodes could not be trained on; raise row_tokens"
            )
        if secret := next(
            _secrets(self.model_dump(include={"reward_options", "loss_options", "sandbox_options"})), None
        ):
            raise ValueError(
                f"{secret} looks like a secret, and a recipe is stored with its run and uploaded with "
                "it; pass it in an environment variable, or rename the option"
            )
        if self.warm_start.source and not self.warm_start.examples:
            raise ValueError('warm_start.source is set and warm_start.examples is 0; set it to a number or "all"')
        if self.teacher is None and (self.teacher_weight or self.teacher_steps):
            raise ValueError("teacher_weight and teacher_steps need a teacher; set one, or leave them out")
        if self.teacher_url and self.temperature != 1:
            raise ValueError("a teacher at a URL scores at temperature 1 only; set that, or name its model instead")
        if self.lora is None and self.start_from:
            raise ValueError("start_from names an adapter, and lora is none; name a whole model as `model` instead")
        if self.lora is None and self.sync == "adapter":
            raise ValueError("sync=adapter needs an adapter, and lora is none; set sync=merged")
        if self.server.url and self.server.port:
            raise ValueError("server.port is for a server that we start, and server.url names another; drop one")
        if self.hub_repo is not None and not is_repository(self.hub_repo):
            raise ValueError("hub_repo: write it as OWNER/NAME")
        return self

    @property
    def episode(self) -> EpisodeSettings:
        return EpisodeSettings(**self.model_dump(include=set(EpisodeSettings.model_fields)))

    @property
    def episodes(self) -> list[EpisodeSettings]:
        """The settings under each harness that training plays."""
        return [self.episode.with_harness(name) for name in dict.fromkeys([self.harness, *self.more_harnesses])]

    @property
    def policy(self) -> PolicySettings:
        return PolicySettings(**self.model_dump(include=set(PolicySettings.model_fields)))

    @property
    def validates(self) -> bool:
        """A recipe can inherit `validate_steps` and take out the tasks."""
        return bool(self.validate_steps and self.tasks.validation)

    @property
    def tokens_per_row(self) -> int:
        return self.row_tokens or self.context_length

    @property
    def episodes_per_step(self) -> int:
        """Of those that are trained on. Without `groups_per_step` it is a guess, of one group a row."""
        return (self.groups_per_step or self.rows_per_step * self.trainer_gpus) * self.group_size

    @property
    def teacher_url(self) -> str | None:
        return self.teacher.rstrip("/").removesuffix("/v1") if self.teacher and "://" in self.teacher else None

    def teaching(self, step: int) -> float:
        """The teacher's weight in a step, counted from 1."""
        left = max(0, 1 - (step - 1) / self.teacher_steps) if self.teacher_steps else 1
        return (self.teacher_weight or 0) * left

    def needs_teacher(self, step: int) -> bool:
        """In this step or a later one. A loss of your own may read its scores whatever the weight."""
        return self.teacher is not None and (self.teaching(step) > 0 or self.loss not in losses.BUILT_IN)

    def distils(self, step: int) -> bool:
        """Whether an episode teaches something in this step even if its reward does not."""
        return self.teacher != "start" and self.teaching(step) > 0

    def loss_function(self) -> losses.Loss:
        try:
            return losses.loss_by_name(self.loss, self.loss_options)
        except ValueError as error:
            raise InputError(f"loss: {error}") from None

    def reward_function(self) -> RewardFunction:
        try:
            return reward_by_name(self.reward, **self.reward_options)
        except ValueError as error:
            raise InputError(f"reward: {error}") from None


def _secrets(options: dict[str, Any]) -> Iterator[str]:
    for key, value in options.items():
        if isinstance(value, dict):
            yield from (f"{key}.{inner}" for inner in _secrets(value))
        elif isinstance(value, str) and len(value) >= 16 and SECRET_KEY.search(key):
            yield key

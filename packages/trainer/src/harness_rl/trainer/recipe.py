"""Everything that decides a run, typed. Imports without torch."""

import re
from collections.abc import Callable, Iterator
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, model_validator

from harness_rl.reward import reward_by_name
from harness_rl.rollout import Episode, EpisodeSettings, PolicySettings
from harness_rl.rollout.settings import HarnessName
from harness_rl.sandbox_prep.errors import InputError

SECRET_KEY = re.compile(r"secret|password|credential|authorization|(api.?|\b|_)key$|token$", re.IGNORECASE)


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Lora(_Section):
    rank: int = Field(32, ge=1)
    alpha: float = Field(64, gt=0)
    targets: Literal["all-linear"] | list[str] = Field("all-linear", min_length=1)
    """Ends of module names, such as `q_proj` or `self_attn.out_proj`."""


class Tasks(_Section):
    train: str
    validation: str | None = None
    test: str | None = None


class WarmStart(_Section):
    """Supervised training before RL."""

    examples: NonNegativeInt | Literal["all"] = 0
    """The most conversations to use; 0 turns it off."""
    source: str | None = None
    """Tasks with solutions, a folder of episodes, or a tokenized dataset; None is the training tasks."""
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
    scale_advantages: bool | Literal["mean"] = False
    """True divides by the group's deviation, and `mean` by its mean reward."""
    train_on: Literal["all", "better"] = "all"
    """`better` leaves out the episodes that are not above their group's mean."""
    task_sampling: Literal["contrast", "uniform"] = "contrast"

    steps: int = Field(1000, ge=1)
    minutes: float | None = Field(None, gt=0)
    """End RL after this long, even if steps remain. Counted anew each time that the run is started."""
    learning_rate: float = Field(2e-5, gt=0)
    warmup_steps: int = Field(0, ge=0)
    schedule: Literal["constant", "linear"] = "constant"
    """After the warm-up. `linear` falls to nothing at `steps`."""
    group_size: int = Field(8, ge=2)
    row_tokens: int | None = Field(None, ge=1)
    """Tokens in one forward pass, a shared prompt counted once; None is `context_length`."""
    rows_per_step: int = Field(1, ge=1)
    max_staleness: int = Field(4, ge=0)
    in_flight: int | None = Field(None, ge=1)
    """Episodes at once; None follows the machine."""

    trainer_gpus: int = Field(1, ge=1)
    """Each holds the whole policy and takes `rows_per_step` rows. Without GPUs they are processes."""
    server: Server = Server()
    sync: Literal["auto", "adapter", "merged"] = "auto"
    rounding: Literal["stochastic", "nearest"] = "stochastic"

    save_steps: int = Field(100, ge=1)
    keep_checkpoints: int = Field(12, ge=1)
    keep_episodes_gb: float = Field(5.0, ge=0)
    stall_minutes: float = Field(30.0, gt=0)
    report_to: list[Literal["trackio", "tensorboard", "wandb"]] = Field(default_factory=list)
    published_pass_rate: float | None = Field(None, gt=0, le=1)
    """What others measured for this model, harness and tasks before RL. The doctor holds the baseline against it."""
    hub_repo: str | None = None
    """OWNER/NAME of a Hub repository that gets each checkpoint."""
    hub_private: bool = True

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
        if secret := next(_secrets(self.model_dump(include={"reward_options", "sandbox_options"})), None):
            raise ValueError(
                f"{secret} looks like a secret, and a recipe is stored with its run and uploaded with "
                "it; pass it in an environment variable, or rename the option"
            )
        if self.warm_start.source and not self.warm_start.examples:
            raise ValueError('warm_start.source is set and warm_start.examples is 0; set it to a number or "all"')
        if self.lora is None and self.start_from:
            raise ValueError("start_from names an adapter, and lora is none; name a whole model as `model` instead")
        if self.lora is None and self.sync == "adapter":
            raise ValueError("sync=adapter needs an adapter, and lora is none; set sync=merged")
        if self.server.url and self.server.port:
            raise ValueError("server.port is for a server that we start, and server.url names another; drop one")
        if self.hub_repo is not None and not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", self.hub_repo, re.ASCII):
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

    def reward_function(self) -> Callable[[Episode], float | None]:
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

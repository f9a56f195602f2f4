"""The settings that training and evaluation share, so that both show the policy the same thing."""

from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator


class EpisodeSettings(BaseModel):
    """How one task is played."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    harness: Literal["opencode", "shell"] = "opencode"
    harness_profile: Literal["lean", "stock"] = "lean"
    """OpenCode with a short prompt and bash alone, or with its own prompt and tools."""
    reuse_harness: bool = True
    """Keep lean OpenCode running between local episodes, outside their sandboxes."""
    sandbox: str = Field("local", min_length=1)
    """`local`, one of Harbor's by name, or an environment of your own as `module:Class`."""
    sandbox_options: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments for one that is not `local`."""
    context_length: int = Field(8192, ge=64)
    max_output_tokens: int = Field(1024, ge=1)
    """The cap on one reply."""
    max_model_calls: int = Field(32, ge=1)
    """The budget, enforced by the proxy."""
    max_tool_output_bytes: int | None = Field(4000, ge=64)
    """The cap on one tool result; None leaves the harness's own."""
    time_limit: float | None = Field(None, gt=0)
    """Seconds of the agent's own time, without waits for the model; None takes the task's."""
    temperature: float = Field(1.0, gt=0)
    thinking: bool = False
    reward_key: str | None = None
    """The key of reward.json that holds the grade; None tries `correctness`, then `reward`, then a lone key."""
    retries: int = Field(2, ge=0)
    """Further tries after a failure of ours."""

    @property
    def resident(self) -> bool:
        """Whether episodes are played by an OpenCode that is kept running."""
        return self.reuse_harness and (self.harness, self.harness_profile, self.sandbox) == ("opencode", "lean", "local")

    @model_validator(mode="after")
    def _options_are_used(self) -> Self:
        if self.sandbox == "local" and self.sandbox_options:
            raise ValueError("sandbox_options are for Harbor's other sandboxes, and sandbox is local; drop them")
        return self


class PolicySettings(BaseModel):
    """The model, and how it is served."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    model: str
    """A Hub repository or a folder."""
    revision: str | None = None
    engine: Literal["auto", "cpu", "vllm"] = "auto"
    """`auto` is vLLM where there is a GPU."""
    dtype: Literal["float32", "bfloat16"] = "float32"
    tool_parser: str = "hermes"
    chat_template: str | None = None
    """The name of a bundled template, or a Jinja file; None takes the model's own."""
    context_length: int = Field(8192, ge=64)
    thinking: bool = False

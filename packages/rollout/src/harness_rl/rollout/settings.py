"""The settings that training and evaluation share, so that both show the policy the same thing."""

from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

URL_VARIABLE = "HARNESS_RL_PROXY_URL"
LISTEN_VARIABLE = "HARNESS_RL_PROXY_LISTEN"

HarnessName = Literal["opencode", "shell", "mini-swe-agent", "claude-code", "codex"]


class EpisodeSettings(BaseModel):
    """How one task is played."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    harness: HarnessName = "opencode"
    harness_profile: Literal["lean", "stock"] = "lean"
    """OpenCode with a short prompt and bash alone, or with its own prompt and tools."""
    reuse_harness: bool = True
    """Keep lean OpenCode running between local episodes, outside their sandboxes."""
    sandbox: str = Field("local", min_length=1)
    """`local`, one of Harbor's by name, or an environment of your own as `module:Class`."""
    sandbox_options: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments for one that is not `local`."""
    ray: str | None = Field(None, pattern=r"^(auto|[\w.-]+:\d{1,5})$")
    """Play on the nodes of this Ray cluster: `auto`, or its head's HOST:PORT."""
    compaction: bool = False
    """Let a harness that can do so replace a long conversation by a summary."""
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
        lean_opencode = self.harness == "opencode" and self.harness_profile == "lean"
        return self.reuse_harness and lean_opencode and self.sandbox == "local"

    def with_harness(self, harness: str) -> Self:
        return self.model_validate(self.model_dump() | {"harness": harness})

    @model_validator(mode="after")
    def _options_are_used(self) -> Self:
        if self.sandbox == "local" and self.sandbox_options:
            raise ValueError("sandbox_options are for Harbor's other sandboxes, and sandbox is local; drop them")
        if self.ray and self.sandbox not in ("local", "docker"):
            raise ValueError(f"ray spreads local or Docker sandboxes, and {self.sandbox} runs elsewhere; drop one")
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

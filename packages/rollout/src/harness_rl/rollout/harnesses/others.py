"""mini-swe-agent, Claude Code and Codex, unmodified and with their own prompts.

OpenEnv's seams say how each is pointed at the proxy, which speaks all three of their APIs. The rest keeps them offline
and unattended.
"""

import json

import yaml

from harness_rl.rollout.harnesses.base import ModelAccess
from harness_rl.rollout.harnesses.installed import Installed
from harness_rl.rollout.proxy import MODEL_ALIAS
from harness_rl.sandbox_prep import programs

_PATIENT_SECONDS = 86_400
"""The proxy decides when a reply is overdue. A harness that gave up first would ask again, and be answered twice."""


def _seam(name: str, access: ModelAccess) -> tuple[str, dict[str, str]]:
    """The model's name as the harness wants it, and the variables that lead to the proxy."""
    from openenv.harbor.seams import SEAMS

    model, _, variables, _ = SEAMS[name].resolve(base_url=access.url, session=access.key, model=MODEL_ALIAS)
    return model, variables


class MiniSweAgent(Installed):
    program, version, version_flag = "mini-swe-agent", programs.MINI_SWE_AGENT_VERSION, "--help"
    installer = "harbor.agents.installed.mini_swe_agent:MiniSweAgent"
    state = "/tmp/.mini-swe-agent"
    arguments = f"--yolo --exit-immediately --cost-limit 0 -c mini.yaml -c {state}/ours.yaml -o {state}/trajectory.json"

    def environment(self) -> dict[str, str]:
        return _seam("mini-swe-agent", self.access)[1] | {
            "MSWEA_CONFIGURED": "true",
            "MSWEA_COST_TRACKING": "ignore_errors",
            "MSWEA_GLOBAL_CONFIG_DIR": self.state,
            "LITELLM_LOCAL_MODEL_COST_MAP": "True",
        }

    def files(self, instruction: str) -> dict[str, str]:
        options = {"timeout": _PATIENT_SECONDS, "extra_headers": {"x-api-key": self.access.key}}
        model = {"model_name": _seam("mini-swe-agent", self.access)[0], "model_kwargs": options}
        return {"ours.yaml": yaml.safe_dump({"run": {"task": instruction}, "model": model})}


class ClaudeCode(Installed):
    program, version = "claude", programs.CLAUDE_CODE_VERSION
    installer = "harbor.agents.installed.claude_code:ClaudeCode"
    state = "/tmp/.claude-code"
    arguments = "--print --permission-mode=bypassPermissions --disallowedTools=WebFetch,WebSearch,AskUserQuestion"

    def environment(self) -> dict[str, str]:
        model, variables = _seam("claude-code", self.access)
        off = ["CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "DISABLE_AUTOUPDATER", "DISABLE_TELEMETRY"]
        off += ["DISABLE_ERROR_REPORTING", *([] if self.settings.compaction else ["DISABLE_COMPACT"])]
        if self.settings.max_tool_output_bytes:
            variables["BASH_MAX_OUTPUT_LENGTH"] = str(self.settings.max_tool_output_bytes)
        return {
            **variables,
            **dict.fromkeys(off, "1"),
            "ANTHROPIC_MODEL": model,
            "API_TIMEOUT_MS": str(1000 * _PATIENT_SECONDS),
            "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(self.settings.context_length),
            "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(self.settings.max_output_tokens),
            "CLAUDE_CODE_ATTRIBUTION_HEADER": "0",  # a line that differs in every prompt, and spoils the prefix cache
            "CLAUDE_CONFIG_DIR": self.state,
            "IS_SANDBOX": "1",  # or it refuses to skip permissions as root
        }


class Codex(Installed):
    program, version = "codex", programs.CODEX_VERSION
    installer = "harbor.agents.installed.codex:Codex"
    state = "/tmp/.codex"
    arguments = "exec --dangerously-bypass-approvals-and-sandbox --skip-git-repo-check -"

    def environment(self) -> dict[str, str]:
        return _seam("codex", self.access)[1] | {"CODEX_HOME": self.state}

    def files(self, instruction: str) -> dict[str, str]:
        model, variables = _seam("codex", self.access)
        config = {
            "model": model,
            # It compacts when its window is nearly full, so one that never fills switches that off.
            "model_context_window": self.settings.context_length if self.settings.compaction else 10**9,
            "web_search": "disabled",
            "check_for_update_on_startup": False,
            "analytics.enabled": False,
            "feedback.enabled": False,
            "features.plugins": False,
            # The built-in provider would try a WebSocket first.
            "model_provider": "capture",
            "model_providers.capture.name": "capture",
            "model_providers.capture.base_url": variables["OPENAI_BASE_URL"],
            "model_providers.capture.env_key": "OPENAI_API_KEY",
            "model_providers.capture.env_http_headers.x-api-key": "OPENAI_API_KEY",
            "model_providers.capture.stream_idle_timeout_ms": 1000 * _PATIENT_SECONDS,
        }
        if self.settings.max_tool_output_bytes:
            config["tool_output_token_limit"] = self.settings.max_tool_output_bytes // 4
        return {"config.toml": "".join(f"{key} = {json.dumps(value)}\n" for key, value in config.items())}

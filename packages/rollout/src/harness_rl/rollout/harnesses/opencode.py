"""OpenCode, unmodified, configured to talk to the capture proxy and nothing else."""

import json
from typing import Any

from harness_rl.rollout.harnesses.installed import Installed
from harness_rl.rollout.proxy import MODEL_ALIAS
from harness_rl.rollout.settings import EpisodeSettings
from harness_rl.sandbox_prep.programs import OPENCODE_VERSION

LEAN_PROMPT = "You solve tasks by running shell commands with the bash tool. Stop when the task is done."

STATE = "/tmp/.opencode"
_SWITCHED_OFF = (
    "MODELS_FETCH",
    "AUTOUPDATE",
    "LSP_DOWNLOAD",
    "DEFAULT_PLUGINS",
    "SHARE",
    "CLAUDE_CODE",
    "EXTERNAL_SKILLS",
    "PROJECT_CONFIG",
)
ENVIRONMENT = {
    **{f"OPENCODE_DISABLE_{feature}": "1" for feature in _SWITCHED_OFF},
    **{f"XDG_{kind.upper()}_HOME": f"{STATE}/{kind}" for kind in ("config", "data", "state", "cache")},
    "OPENCODE_PURE": "1",
    "OPENCODE_DB": ":memory:",
    # An empty catalogue of providers. Reading the built-in one is over a third of what OpenCode's start costs.
    "OPENCODE_MODELS_PATH": f"{STATE}/models.json",
    "OPENCODE_EXPERIMENTAL_DISABLE_FILEWATCHER": "1",
    # Its runtime is tuned for one long interactive process. Many short ones do better to collect garbage seldom, and
    # without helper threads.
    **{f"BUN_JSC_{size}HeapSize": str(2**28) for size in ("small", "medium", "large")},
    "BUN_JSC_useConcurrentGC": "0",
    "BUN_JSC_numberOfGCMarkers": "1",
    "BUN_GC_TIMER_DISABLE": "1",
}
# OpenCode installs its plugin package in the background unless a lock file says that it is there.
_PLUGIN_LOCK = {"packages": {"": {"dependencies": {"@opencode-ai/plugin": OPENCODE_VERSION}}}}


def opencode_config(settings: EpisodeSettings, url: str, key: str) -> dict[str, Any]:
    limit = {"context": settings.context_length, "output": settings.max_output_tokens}
    # Nobody is there to answer, so no permission may be left at "ask".
    unattended = {"external_directory": "allow", "doom_loop": "allow"}
    config: dict[str, Any] = {
        "model": f"capture/{MODEL_ALIAS}",
        "enabled_providers": ["capture"],
        "provider": {
            "capture": {
                "npm": "@ai-sdk/openai-compatible",
                # The key also goes in x-api-key, because some gateways strip Authorization.
                "options": {"baseURL": f"{url}/v1", "apiKey": key, "headers": {"x-api-key": key}, "timeout": False},
                "models": {MODEL_ALIAS: {"limit": limit}},
            }
        },
        "autoupdate": False,
        "share": "disabled",
        "lsp": False,
        "formatter": False,
        "snapshot": False,
        "compaction": {"auto": settings.compaction, "prune": False},
        "agent": {"title": {"disable": True}},
        "permission": {"read": "allow", "question": "deny", "webfetch": "deny", **unattended},
    }
    if settings.harness_profile == "lean":
        config["agent"]["build"] = {"prompt": LEAN_PROMPT}
        config["permission"] = {"*": "deny", "bash": "allow", **unattended}
    if settings.max_tool_output_bytes is not None:
        config["tool_output"] = {"max_bytes": settings.max_tool_output_bytes}
    return config


def state_files(settings: EpisodeSettings, url: str, key: str, **more_config: Any) -> dict[str, str]:
    """What OpenCode must find under `STATE`."""
    return {
        "config/opencode/opencode.json": json.dumps(opencode_config(settings, url, key) | more_config),
        "config/opencode/package-lock.json": json.dumps(_PLUGIN_LOCK),
        "config/opencode/node_modules/.keep": "",
        "models.json": "{}",
    }


class OpenCode(Installed):
    program, version, state = "opencode", OPENCODE_VERSION, STATE
    installer = "harbor.agents.installed.opencode:OpenCode"
    arguments = "run --format=json"

    def environment(self) -> dict[str, str]:
        return ENVIRONMENT

    def files(self, instruction: str) -> dict[str, str]:
        return state_files(self.settings, self.access.url, self.access.key)

"""OpenCode, unmodified, configured to talk to the capture proxy and nothing else."""

import json
import tempfile
from pathlib import Path
from typing import Any

from harbor.environments.base import BaseEnvironment

from harness_rl.rollout.harnesses.base import AGENT_MARK, ModelAccess, upload_texts
from harness_rl.rollout.proxy import MODEL_ALIAS
from harness_rl.rollout.settings import EpisodeSettings

VERSION = "1.18.31"
LEAN_PROMPT = "You solve tasks by running shell commands with the bash tool. Stop when the task is done."

# Outside the working directory, and outside /logs, which Harbor would copy out after every episode.
STATE = "/tmp/.opencode"
_OPENCODE = '[ -f ~/.nvm/nvm.sh ] && . ~/.nvm/nvm.sh; PATH="$PATH:/opt/harness/bin" opencode'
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
_PLUGIN_LOCK = {"packages": {"": {"dependencies": {"@opencode-ai/plugin": VERSION}}}}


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
        "compaction": {"auto": False, "prune": False},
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


class OpenCode:
    def __init__(self, settings: EpisodeSettings, access: ModelAccess) -> None:
        self._settings, self._access = settings, access

    async def install(self, sandbox: BaseEnvironment) -> None:
        if self._settings.sandbox == "local":  # which is shown the pinned binary instead
            return
        if (await sandbox.exec(f"{_OPENCODE} --version")).stdout not in (VERSION, f"{VERSION}\n"):
            from harbor.agents.installed.opencode import OpenCode as Installer

            with tempfile.TemporaryDirectory() as logs:
                await Installer(logs_dir=Path(logs), version=VERSION).install(sandbox)

    async def solve(self, instruction: str, sandbox: BaseEnvironment) -> str:
        files = state_files(self._settings, self._access.url, self._access.key)
        # As an argument the instruction would reach the model quoted and backslashed; on stdin it is left alone.
        await upload_texts(sandbox, STATE, files | {"instruction": instruction})
        result = await sandbox.exec(
            f"{_OPENCODE} run --format=json <{STATE}/instruction >{STATE}/output 2>&1; "
            f'echo "exit code $?: $(tail -c 600 {STATE}/output)"',
            env=ENVIRONMENT | AGENT_MARK,
        )
        return (result.stdout or "").strip()

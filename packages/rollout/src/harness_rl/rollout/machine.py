"""What episodes need from this machine, and how many of them it can hold."""

import os

import psutil

from harness_rl.rollout.cluster.nodes import living_nodes
from harness_rl.rollout.settings import EpisodeSettings
from harness_rl.sandbox_prep.errors import InputError

_BILLED_AT_ONCE = 8
_MOST_ON_A_MACHINE = 256


def default_concurrency(settings: EpisodeSettings) -> int:
    """Episodes to keep in flight: enough for the server to batch, within half of the memory."""
    if settings.sandbox not in ("local", "docker"):
        return _BILLED_AT_ONCE
    machines = [(usable_cores(), psutil.virtual_memory().total)]
    if settings.ray:
        machines = [(node.cores, node.memory) for node in living_nodes(settings.ray)]
    per_core, gib = (8, 0.1) if settings.harness == "shell" else (4, 0.7)
    fitting = (min(cores * per_core, int(memory / 2**31 / gib), _MOST_ON_A_MACHINE) for cores, memory in machines)
    return max(1, sum(fitting))


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def prepare(settings: EpisodeSettings) -> None:
    """Fetch the programs that episodes need and prove that a sandbox starts, or raise with the fix."""
    if settings.ray:  # each node does the rest for itself
        if not living_nodes(settings.ray):
            raise InputError(
                f"ray: no living node of the cluster at {settings.ray} has a CPU; add one with `ray start`"
            )
        return
    if settings.sandbox != "local":
        from harness_rl.rollout.providers import check_provider

        check_provider(settings)
        return
    from harness_rl.sandbox_prep.local import check_local_sandbox

    check_local_sandbox()
    harness_programs(settings)


def harness_programs(settings: EpisodeSettings) -> dict[str, str]:
    """The programs to show a local sandbox: the path inside, and the path on the host."""
    from harness_rl.sandbox_prep import programs

    match settings.harness:
        case "opencode":
            shown = {"bin/opencode": programs.opencode_binary()}
            if settings.harness_profile == "stock":
                shown["bin/rg"] = programs.ripgrep_binary()
        case "mini-swe-agent":
            script = programs.mini_swe_agent_script()
            shown = {"bin/mini-swe-agent": script, "site": script.with_name("site")}
        case "claude-code":
            shown = {"bin/claude": programs.claude_code_binary()}
        case "codex":
            shown = {"bin/codex": programs.codex_binary(), "bin/rg": programs.ripgrep_binary()}
        case _:
            shown = {}
    return {f"/opt/harness/{place}": str(path) for place, path in shown.items()}

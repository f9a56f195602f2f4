"""The programs that an episode needs: found on the host, or fetched into the user's cache without root."""

import functools
import os
import platform
import re
import shutil
import subprocess
from pathlib import Path

from harness_rl.sandbox_prep import downloads
from harness_rl.sandbox_prep.errors import HarnessRLError, InputError

CLAUDE_CODE_VERSION = "2.1.358"
CODEX_VERSION = "0.177.3"
MINI_SWE_AGENT_VERSION = "2.4.6"
OPENCODE_VERSION = "1.18.31"

_CLAUDE_CODE_INTEGRITY = (
    "sha512-hJzq7K+oWwLZAe6VlpCAvk2WE3ZQKybzSveBE3a+9VD5ICQHkoc+J5wu1aiabJuTafMImHES9i9CQYI6LfF1KA=="
)
_CODEX_INTEGRITY = "sha512-l6avzBA53njl5CfebGNa2PN/sYb7QrNMgb598P9SRgpGmemNGVrt3IeW8Ov4ZCsZdMzkoZvl897mBzR+RjzRmg=="
# What its command imports. Its other requirements, for benchmarks and a viewer, are several times as large.
_MINI_SWE_AGENT_NEEDS = (
    *("litellm==1.113.5", "jinja2", "platformdirs", "prompt-toolkit", "pydantic", "python-dotenv", "pyyaml"),
    *("requests", "rich", "tenacity", "typer"),
)
# Not through PYTHONPATH, which the agent's own commands would inherit.
_MINI_SWE_AGENT_SCRIPT = """#!/usr/local/bin/python3 -I
import sys

sys.path.insert(0, "/opt/harness/site")
from minisweagent.run.mini import app

app()
"""
_OPENCODE_INTEGRITY = {
    "opencode-linux-x64": (
        "sha512-gTJ5nGNq+KJblwmeusEdz8YFwvkV7a3xTOV9EKKEmsv0Lkbajq/oQO9jEC0sMiS66mjHDOrhLgIUxSVqfLBM8g=="
    ),
    "opencode-linux-x64-baseline": (
        "sha512-T/hyCHb7gSCuJzLDXs8YfEhjelUes2zkWFPTGEdBPqV/eKrKbEo9U1YdA/WvntjXv0I6k+blZEID54QIcF7Djw=="
    ),
}


def bubblewrap_binary() -> Path:
    """bubblewrap 0.8 or newer, the first that can forbid nested user namespaces."""
    found = shutil.which("bwrap")
    if found and _version(found) >= (0, 8):
        return Path(found)
    return downloads.conda_program("bubblewrap", ">=0.8", "bwrap")


def ripgrep_binary() -> Path:
    """A ripgrep that runs inside the sandbox, where only the system's libraries are."""
    found = shutil.which("rg")
    if found and (real := Path(found).resolve()).is_relative_to("/usr/bin") and _version(found):
        return real
    return downloads.conda_program("ripgrep", ">=14", "rg")


def opencode_binary() -> Path:
    """The pinned OpenCode, or the copy of that version which `HARNESS_RL_OPENCODE` names."""
    if chosen := os.environ.get("HARNESS_RL_OPENCODE"):
        return _chosen_opencode(Path(chosen).expanduser().resolve())
    package = _opencode_package()
    if package is None:
        raise HarnessRLError(
            f"no OpenCode build is pinned for {platform.system()} on {platform.machine()}. Install OpenCode "
            f"{OPENCODE_VERSION} yourself and set HARNESS_RL_OPENCODE to its binary, or use harness=shell."
        )
    return downloads.npm_program(package, OPENCODE_VERSION, _OPENCODE_INTEGRITY[package], "bin/opencode")


def claude_code_binary() -> Path:
    _require_x86_linux("claude-code")
    return downloads.npm_program(
        "@anthropic-ai/claude-code-linux-x64", CLAUDE_CODE_VERSION, _CLAUDE_CODE_INTEGRITY, "claude"
    )


def codex_binary() -> Path:
    _require_x86_linux("codex")
    member = "vendor/x86_64-unknown-linux-musl/bin/codex"
    return downloads.npm_program("@openai/codex", f"{CODEX_VERSION}-linux-x64", _CODEX_INTEGRITY, member)


def mini_swe_agent_script() -> Path:
    """It runs in the local sandbox, and wants the folder `site` beside it to be shown at /opt/harness/site."""
    return downloads.python_program(
        "mini-swe-agent", MINI_SWE_AGENT_VERSION, _MINI_SWE_AGENT_NEEDS, _MINI_SWE_AGENT_SCRIPT
    )


def _require_x86_linux(harness: str) -> None:
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        raise HarnessRLError(f"{harness} is pinned only for Linux on x86-64; use sandbox=docker, or another harness")


def _opencode_package() -> str | None:
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        return None
    return "opencode-linux-x64" if _has_avx2() else "opencode-linux-x64-baseline"


@functools.cache
def _has_avx2() -> bool:
    return "avx2" in Path("/proc/cpuinfo").read_text().split()


def _chosen_opencode(path: Path) -> Path:
    version = ".".join(map(str, _version(str(path))))
    if version != OPENCODE_VERSION:
        problem = f"is version {version}" if version else "does not run"
        raise InputError(f"HARNESS_RL_OPENCODE: {path} {problem}; name the binary of OpenCode {OPENCODE_VERSION}")
    with path.open("rb") as file:
        if file.read(4) != b"\x7fELF":
            raise InputError(
                f"HARNESS_RL_OPENCODE: {path} is a launcher script, which cannot run in the sandbox; "
                "name the binary that it starts, bin/opencode in the package opencode-linux-*"
            )
    return path


@functools.cache
def _version(program: str) -> tuple[int, ...]:
    """What `program --version` says; empty when it does not run."""
    try:
        result = subprocess.run(
            [program, "--version"], stdin=subprocess.DEVNULL, capture_output=True, timeout=60, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return ()
    match = re.search(rb"\d+(\.\d+)+", result.stdout)
    return tuple(map(int, match[0].split(b"."))) if match else ()

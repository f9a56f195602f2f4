"""An evaluation's settings: the run's own, with the user's changes."""

import difflib
import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from harness_rl.rollout.run_record import RunRecord
from harness_rl.rollout.settings import EpisodeSettings, PolicySettings
from harness_rl.sandbox_prep.errors import InputError

_IDENTITY = {"model", "revision"}
# These say where and how patiently episodes are played, not what happens in them.
_LOGISTICS = {"retries", "engine", "sandbox_options", "ray"}


def parse_changes(assignments: Sequence[str]) -> dict[str, str]:
    known = sorted((EpisodeSettings.model_fields.keys() | PolicySettings.model_fields.keys()) - _IDENTITY)
    changes = {}
    for assignment in assignments:
        key, equals, value = (part.strip() for part in assignment.partition("="))
        if not equals:
            raise InputError(f"--set {assignment}: write it as key=value")
        if key not in known:
            close = difflib.get_close_matches(key, known, 1)
            hint = f"did you mean {close[0]}?" if close else f"the keys are {', '.join(known)}"
            raise InputError(f"--set {key}: no such setting; {hint}")
        changes[key] = value
    return changes


def changed[Settings: BaseModel](settings: Settings, changes: dict[str, str]) -> Settings:
    """`settings` with those of the changes that are its own."""
    own = {key: _value(text) for key, text in changes.items() if key in type(settings).model_fields}
    try:
        return settings.model_validate(settings.model_dump() | own)
    except ValidationError as error:
        first = error.errors()[0]
        where = "".join(f"{key}={changes[key]}: " for key in first["loc"][:1] if key in changes)
        raise InputError(f"{where}{first['msg']}") from None


def _value(text: str) -> Any:
    if text.startswith(("{", "[")):
        with suppress(ValueError):
            return json.loads(text)
    return None if text.lower() in ("none", "null") else text


def decisive(episode: EpisodeSettings, policy: PolicySettings | None) -> dict[str, Any]:
    """The settings that can change an episode."""
    both = (policy.model_dump(mode="json") if policy else {}) | episode.model_dump(mode="json")
    if (template := Path(both.get("chat_template") or "").expanduser()).is_file():
        both["chat_template"] = f"a file with digest {hashlib.sha256(template.read_bytes()).hexdigest()[:8]}"
    return {key: value for key, value in both.items() if key not in _IDENTITY | _LOGISTICS}


def departures(settings: dict[str, Any], training: RunRecord) -> list[str]:
    return [
        f"{key} is {settings[key]} here and was {value} in training."
        for key, value in decisive(training.episode, training.policy).items()
        if settings.get(key, value) != value
    ]

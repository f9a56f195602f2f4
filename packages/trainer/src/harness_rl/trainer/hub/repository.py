"""One model repository on the Hub, with errors that say what to do and never hold a credential."""

import logging
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub as hf

from harness_rl.sandbox_prep.errors import HarnessRLError, InputError

PREFIX = "hf://"
"""Marks a name as a repository's where it could also be a folder's."""
NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)

_MADE_WITH_A_REPOSITORY = {".gitattributes", "README.md", "LICENSE"}
_SILENCE_SECONDS = 120
_LOG_IN = "run `hf auth login`, or set HF_TOKEN"


@dataclass(frozen=True)
class Listing:
    commit: str
    files: frozenset[str]
    private: bool

    @property
    def unused(self) -> bool:
        return self.files <= _MADE_WITH_A_REPOSITORY

    def checkpoints(self) -> dict[int, list[str]]:
        """The names of each checkpoint's files, by step, in order."""
        found: dict[int, list[str]] = {}
        for path in sorted(self.files):
            if match := re.fullmatch(r"checkpoints/checkpoint-(0|[1-9]\d*)/(\w[\w.-]*)", path):
                found.setdefault(int(match[1]), []).append(match[2])
        return dict(sorted(found.items()))


def checkpoint_folder(step: int) -> str:
    return f"checkpoints/checkpoint-{step}"


class Repository:
    def __init__(self, name: str) -> None:
        if not NAME.fullmatch(name):
            raise InputError("a Hub repository is written as OWNER/NAME")
        self.name, self._api = name, hf.HfApi()
        logging.getLogger(hf.get_session.__module__).addFilter(_hide_secrets)

    def open_for_writing(self, *, private: bool) -> Listing:
        """Create the repository if need be. One that exists keeps its visibility."""
        with self.asking("write to"):
            if not hf.get_token():
                raise InputError(f"writing to {self.name} needs a Hub token with write access; {_LOG_IN}")
            self._api.create_repo(self.name, private=private, exist_ok=True)
            # `create_repo` is content with a repository that it can only read.
            self._api.auth_check(self.name, write=True)
        return self.listing()

    def listing(self) -> Listing:
        with self.asking("read"):
            info = self._api.model_info(self.name, timeout=_SILENCE_SECONDS)
            files = self._api.list_repo_files(self.name, revision=info.sha)
        return Listing(str(info.sha), frozenset(files), bool(info.private))

    def read(self, path: str, listing: Listing) -> bytes:
        """A small file, which is not written to the client's cache."""
        with self.asking("read"):
            url = hf.hf_hub_url(self.name, path, revision=listing.commit)
            response = hf.get_session().get(url, headers=hf.utils.build_hf_headers())
            hf.utils.hf_raise_for_status(response)
        return response.content

    def download(self, path: str, listing: Listing, folder: Path) -> None:
        with self.asking("download from"):
            hf.hf_hub_download(self.name, path, revision=listing.commit, local_dir=folder)

    def commit(
        self, message: str, parent: Listing | None, add: Mapping[str, Path | bytes], drop: Iterable[str] = ()
    ) -> None:
        """All of it or none, and none if the repository has changed since `parent`."""
        with self.asking("write to"):
            operations: list[hf.CommitOperation] = [hf.CommitOperationDelete(path) for path in sorted(drop)]
            operations += [hf.CommitOperationAdd(path, content) for path, content in add.items()]
            self._api.create_commit(
                self.name, operations, commit_message=message, parent_commit=parent.commit if parent else None
            )

    @contextmanager
    def asking(self, action: str) -> Iterator[None]:
        try:
            hf.get_session().timeout = _SILENCE_SECONDS  # by default the client waits for ever
            yield
        except HarnessRLError:
            raise
        except Exception as error:  # the client lets the errors of its HTTP and storage libraries through
            status = getattr(getattr(error, "response", None), "status_code", None)
            said = getattr(error, "server_message", None) or str(error).strip().partition("\n")[0]
            reason = without_secrets(f"{status or type(error).__name__}: {said}")
            problem = f"cannot {action} {self.name} on the Hub ({reason})"
            if status in (401, 403, 404):
                raise InputError(f"{problem}; check the name, and that your token may do this: {_LOG_IN}") from None
            raise (InputError if isinstance(error, hf.errors.HFValidationError) else HarnessRLError)(problem) from None


def without_secrets(text: str) -> str:
    """The query of a storage address is a credential too."""
    if token := hf.get_token():
        text = text.replace(token, "***")
    return re.sub(r"(Bearer |https?://[^\s?]+\?)\S+", r"\1***", text)


def _hide_secrets(record: logging.LogRecord) -> bool:
    """The client logs the whole address of each request that it tries again."""
    if record.levelno >= logging.WARNING:
        record.msg, record.args = without_secrets(record.getMessage()), ()
    return True

"""The checkout as one archive, and a recipe whose paths lead into it."""

import gzip
import hashlib
import io
import subprocess
import tarfile
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from harness_rl.sandbox_prep.errors import InputError
from harness_rl.trainer.recipe import Recipe
from harness_rl.trainer.recipe_loader import path_values

JOB_ROOT = PurePosixPath("/opt/harness-rl")
MOST_BYTES = 200 * 10**6


@dataclass(frozen=True)
class Checkout:
    root: Path
    files: list[str]
    """What git tracks, as it is on disk now. Nothing else is sent, since a stray file may hold a key."""

    @classmethod
    def here(cls) -> "Checkout":
        root = Path(_git(Path.cwd(), "rev-parse", "--show-toplevel").removesuffix("\n"))
        names = [name for name in _git(root, "ls-files", "-z").split("\0") if name and (root / name).exists()]
        if "uv.lock" not in names:
            raise InputError(f"git tracks no uv.lock in {root}, and a job installs from it; run `uv lock` and add it")
        if (size := sum((root / name).lstat().st_size for name in names)) > MOST_BYTES:
            raise InputError(f"git tracks {size / 1e6:.0f} MB in {root}, and at most {MOST_BYTES // 10**6} are sent")
        return cls(root, names)

    def archive(self) -> tuple[str, bytes]:
        """A name and the content, both the same for the same files."""
        buffer = io.BytesIO()
        with tarfile.open(fileobj=buffer, mode="w") as archive:
            for name in self.files:
                archive.add(self.root / name, name, recursive=False, filter=_anonymous)
        digest = hashlib.sha256(buffer.getvalue()).hexdigest()[:16]
        return f"source-{digest}.tar.gz", gzip.compress(buffer.getvalue(), mtime=0)

    def moved(self, recipe: Recipe) -> Recipe:
        """The recipe as the job must read it."""
        values = recipe.model_dump(mode="json")
        for dotted, table, key in path_values(values):
            if not table[key].startswith("/"):
                continue
            path = Path(table[key] if Path(table[key]).exists() else table[key].rpartition(":")[0])
            inner = path.relative_to(self.root).as_posix() if path.is_relative_to(self.root) else None
            if not any(name == inner or name.startswith(f"{inner}/") for name in self.files):
                raise InputError(f"{dotted}: the job would not have {path}; put it in the checkout and `git add` it")
            table[key] = str(JOB_ROOT) + table[key].removeprefix(str(self.root))
        module = recipe.reward.rpartition(":")[0].replace(".", "/") + ".py"
        if Path(module).exists() and module not in self.files:
            raise InputError(f"reward: the job would not have {module}; put it in {self.root} and `git add` it")
        return Recipe.model_validate(values)


def _anonymous(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    return entry.replace(mtime=0, uid=0, gid=0, uname="", gname="")


def _git(folder: Path, *arguments: str) -> str:
    try:
        return subprocess.run(["git", *arguments], cwd=folder, capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        raise InputError(f"a job runs a git checkout, and git finds none at {folder}") from None

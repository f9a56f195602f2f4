"""Fetch a program from conda-forge, npm or PyPI into the cache, once, however many processes ask at a time."""

import asyncio
import base64
import contextlib
import hashlib
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from filelock import FileLock

from harness_rl.sandbox_prep.errors import HarnessRLError
from harness_rl.sandbox_prep.storage import cache_dir, write_json

_NPM_TIMEOUT_S = 3600
_REPORT_EVERY_S = 5


def conda_program(package: str, versions: str, program: str) -> Path:
    """The path of `program`, from a conda-forge package."""

    async def install(prefix: Path) -> None:
        import rattler

        cache = cache_dir() / "conda"
        records = await rattler.solve(
            ["conda-forge"],
            [f"{package} {versions}"],
            gateway=rattler.Gateway(cache_dir=cache / "index"),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        await rattler.install(records, prefix, cache_dir=cache / "packages", show_progress=sys.stderr.isatty())

    def fetch(prefix: Path) -> None:
        try:
            # A thread of its own, because the caller may be inside an event loop.
            with ThreadPoolExecutor(1) as thread:
                thread.submit(asyncio.run, install(prefix)).result()
        except Exception as error:  # rattler's errors share no base class
            raise HarnessRLError(
                f"could not fetch {package} from conda-forge: {str(error).strip()}\n"
                f"Check the connection, or install {package} ({versions}) with the system's package manager."
            ) from error

    return _once(package, f"bin/{program}", f"{package} from conda-forge", fetch)


def npm_program(package: str, version: str, integrity: str, member: str) -> Path:
    """The path of one executable from an npm package whose archive has the given hash."""

    def fetch(folder: Path) -> None:
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            archive = _npm_pack(f"{package}@{version}", Path(scratch))
            with archive.open("rb") as file:
                found = "sha512-" + base64.b64encode(hashlib.file_digest(file, "sha512").digest()).decode()
            if found != integrity:
                raise HarnessRLError(
                    f"{package}@{version} has the hash {found}, not the pinned {integrity}, so it was discarded. "
                    "Check the registry that `npm config get registry` names."
                )
            with tarfile.open(archive) as tar:
                tar.extract(f"package/{member}", folder, filter="data")
        (folder / "package" / member).chmod(0o755)

    name = f"{package.rpartition('/')[2]}-{version}"
    return _once(name, f"package/{member}", f"{package} {version} from npm", fetch)


def python_program(package: str, version: str, needs: Sequence[str], script: str) -> Path:
    """The path of `script`, beside a folder `site` with the package and `needs`, built for this interpreter."""

    def fetch(folder: Path) -> None:
        uv = os.environ.get("UV") or shutil.which("uv")
        pip = [uv, "pip", "install", "--python", sys.executable] if uv else [sys.executable, "-m", "pip", "install"]
        # The sandbox shows it read-only, so what is not compiled now is compiled in every episode.
        options = ["--compile-bytecode"] if uv else ["--disable-pip-version-check"]
        for wanted in (needs, ["--no-deps", f"{package}=={version}"]):
            command = [*pip, *options, "--quiet", "--only-binary=:all:", "--target=site", *wanted]
            done = subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, text=True)
            if done.returncode:
                raise HarnessRLError(f"could not fetch {package}: {_without_logins(done.stderr.strip()[-500:])}")
        (folder / package).write_text(script)
        (folder / package).chmod(0o755)

    return _once(f"{package}-{version}-{sys.implementation.cache_tag}", package, f"{package} {version}", fetch)


def _npm_pack(spec: str, folder: Path) -> Path:
    """Download with npm itself, which knows the user's registry, proxy and login. No package script runs."""
    npm = shutil.which("npm")
    if npm is None or not _runs(npm):
        npm = str(conda_program("nodejs", ">=20", "npm"))
    environment = os.environ | {"PATH": f"{Path(npm).parent}{os.pathsep}{os.environ.get('PATH', os.defpath)}"}
    command = [npm, "pack", spec, "--ignore-scripts", "--no-update-notifier", "--loglevel=error", "--cache=cache"]
    advice = "Check the connection and `npm config get registry`."
    if spec.startswith("opencode"):
        advice += " Or set HARNESS_RL_OPENCODE to a copy that you have."
    log = folder / "npm.log"
    with log.open("wb") as output:
        process = subprocess.Popen(
            command, cwd=folder, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output
        )
    try:
        for _ in range(_NPM_TIMEOUT_S // _REPORT_EVERY_S):
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_REPORT_EVERY_S)
                break
            # npm shows no progress, but it writes the archive into its cache as it arrives.
            with contextlib.suppress(FileNotFoundError):
                received = max(path.stat().st_size for path in folder.rglob("*"))
                print(f"  {spec}: {received / 1e6:.0f} MB so far", file=sys.stderr, flush=True)
        else:
            raise HarnessRLError(f"could not fetch {spec} within an hour. {advice}")
    finally:
        process.kill()
        process.wait()
    archive = next(folder.glob("*.tgz"), None)
    if process.returncode or archive is None:
        said = " ".join(log.read_text(errors="replace").splitlines()[:3])
        raise HarnessRLError(f"could not fetch {spec}: {_without_logins(said)}\n{advice}")
    return archive


def _without_logins(text: str) -> str:
    return re.sub(r"//[^/@ ]+@", "//", text)


def _runs(program: str) -> bool:
    """Version managers leave stubs on the path that fail when no version is chosen."""
    try:
        return subprocess.run([program, "--version"], capture_output=True, timeout=60).returncode == 0
    except (OSError, subprocess.SubprocessError):
        return False


def _once(name: str, program: str, description: str, fetch: Callable[[Path], None]) -> Path:
    folder = cache_dir() / "programs" / name
    # Written last, so an interrupted fetch starts again. A conda prefix cannot be built elsewhere and renamed.
    receipt = folder / "fetched.json"

    def ready() -> bool:
        return receipt.exists() and (folder / program).exists()

    if not ready():
        try:
            folder.parent.mkdir(exist_ok=True)
            with FileLock(folder.with_name(f"{name}.lock")):
                if not ready():
                    print(f"Fetching {description} into {folder} (first run only)", file=sys.stderr, flush=True)
                    shutil.rmtree(folder, ignore_errors=True)
                    folder.mkdir()
                    fetch(folder)
                    write_json(receipt, {"format": 1, "source": description})
                    print(f"Fetched {description}", file=sys.stderr, flush=True)
        except OSError as error:
            raise HarnessRLError(
                f"could not store {description} in {folder}: {error}. Free some space, or set HARNESS_RL_CACHE."
            ) from error
    return folder / program

"""Publishing the adapter alone, as a folder that the server loads under a new name for each version."""

import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from peft import PeftModel, get_peft_model_state_dict
from safetensors.torch import save_file

from harness_rl.trainer.merge.weights import Weight, model_weights
from harness_rl.trainer.sync.client import ServerClient, SyncError
from harness_rl.trainer.sync.probe import Probe, gap
from harness_rl.trainer.sync.share import UpdateMeter

_TRIAL_SIZE = 0.25  # Of a trial update, relative to the weight that it changes.


class AdapterSync:
    """Generation never pauses: no request names a version until it is loaded."""

    def __init__(
        self, model: PeftModel, client: ServerClient, probe: Probe, folder: Path, name: str, versions_kept: int
    ) -> None:
        self._model, self._client, self._probe = model, client, probe
        self._folder, self._name, self._versions_kept = folder, name, versions_kept
        self._weights = [weight for weight in model_weights(model) if weight.adapter]
        self._dtype = client.dtype()
        self._loaded: list[str] = []
        self._unloaded: list[str] = []
        self._tried = False

    def publish(self, version: int, announce: Callable[[], None]) -> dict[str, float]:
        if not self._loaded:
            shutil.rmtree(self._folder, ignore_errors=True)
        name = f"{self._name}-v{version}"
        self._save(name)
        self._load(name)
        self._loaded.append(name)
        announce()
        # vLLM reads an adapter's files lazily and dies if they are gone, so they outlive its unloading by one sync.
        while self._unloaded:
            shutil.rmtree(self._folder / self._unloaded.pop(), ignore_errors=True)
        while len(self._loaded) > self._versions_kept:
            self._unloaded.append(self._loaded.pop(0))
            self._unload(self._unloaded[-1])
        meter = UpdateMeter()
        for weight in self._weights:
            meter.note_adapter(weight, self._dtype)
        return meter.read()

    def check(self, version: int) -> float:
        difference = self._probe.check(f"{self._name}-v{version}")
        if not self._tried:
            self._check_every_target_has_effect(noise=difference)
            self._tried = True
        return difference

    def resend(self, version: int) -> None:
        """Older versions too, since episodes under way still name them."""
        present = self._client.models()
        for name in reversed(self._loaded):
            if name not in present:
                self._load(name)

    def close(self) -> None:
        """The adapters stay loaded, for whoever uses the server next."""

    def clear_server(self) -> None:
        """An earlier run may have left adapters, and cached prefixes, under the names that this one will use."""
        for name in self._client.models()[1:]:
            if name.startswith(f"{self._name}-"):
                self._unload(name)
        self._client.pause(clear_cache=True)
        self._client.resume()

    def _save(self, name: str) -> None:
        partial = self._folder / f".{name}.partial"
        partial.mkdir(parents=True, exist_ok=True)
        active = self._model.active_adapter
        # Not `save_pretrained`, which asks the Hub about the base model on every call.
        tensors = get_peft_model_state_dict(self._model, adapter_name=active, save_embedding_layers=False)
        save_file(tensors, partial / "adapter_model.safetensors", metadata={"format": "pt"})
        self._model.peft_config[active].save_pretrained(str(partial))
        shutil.rmtree(self._folder / name, ignore_errors=True)
        partial.replace(self._folder / name)

    def _load(self, name: str) -> None:
        self._client.call("POST", "/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(self._folder / name)})

    def _unload(self, name: str) -> None:
        if name in self._client.models():
            self._client.call("POST", "/v1/unload_lora_adapter", {"lora_name": name})

    def _check_every_target_has_effect(self, noise: float) -> None:
        """A new adapter is zero, so a server that skips part of it passes the probe. Try large updates instead."""
        current = self._probe.trainer()
        if self._probe.exact and self._server_follows("all", self._weights, current, noise):
            return
        kinds = defaultdict(list)
        for weight in self._weights:
            kinds[".".join(weight.name.split(".")[-3:-1])].append(weight)
        ignored = [kind for kind, weights in kinds.items() if not self._server_follows(kind, weights, current, noise)]
        if ignored:
            raise SyncError(
                f"the policy server loads the adapter, but does not apply it to {', '.join(ignored)} as the trainer "
                "does, so it would never sample what is learned there; leave that out of lora.targets, or set "
                "sync=merged"
            )

    def _server_follows(self, label: str, weights: list[Weight], current: torch.Tensor, noise: float) -> bool:
        name = f"{self._name}-trial-{label}"
        with _disturbed(weights):
            expected = self._probe.trainer()
            self._save(name)
        self._load(name)
        served = self._probe.server(name)
        self._unload(name)
        self._unloaded.append(name)
        allowed = self._probe.tolerance if self._probe.exact else max(gap(expected, current) / 2, 3 * noise)
        return gap(expected, served) <= allowed


@contextmanager
def _disturbed(weights: list[Weight]) -> Iterator[None]:
    generator = torch.Generator().manual_seed(0)  # Its own, so that a check does not change the run.
    originals = []
    try:
        for weight in weights:
            assert weight.adapter is not None
            a, b, scaling = weight.adapter
            originals.append((b, b.detach().clone()))
            size = _TRIAL_SIZE * weight.tensor.float().norm() / (scaling * a.detach().norm() * len(b) ** 0.5)
            b.detach().add_(torch.randn(b.shape, generator=generator).to(b) * size)
        yield
    finally:
        for b, original in originals:
            b.detach().copy_(original)

"""The mixin that replaces TRL's weight sync."""

import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from trl.trainer.async_grpo_trainer import TreeRow, unpad_tree

from harness_rl.common.errors import InputError
from harness_rl.trainer.step.packing import tree_sample
from harness_rl.trainer.sync import probe
from harness_rl.trainer.sync.adapter import AdapterSync
from harness_rl.trainer.sync.client import ServerClient
from harness_rl.trainer.sync.merged import MergedSync
from harness_rl.trainer.sync.options import SyncOptions
from harness_rl.trainer.trl_internals import SyncHooks


class CheckedSync(SyncHooks):
    """List it before `AsyncGRPOTrainer` or a subclass, and set `sync_options` before the constructor runs.

    As in TRL, a server that takes adapters is sent the adapter, and any other is sent merged weights.
    """

    sync_options = SyncOptions()
    model_version: int

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.sync_timeout = self.sync_options.timeout
        super().__init__(*args, **kwargs)
        if self.is_fsdp_enabled:
            raise InputError("sharded training (FSDP) is not supported: the sync needs every weight on one device")
        self.weight_transfer = None  # Or TRL would open a transfer group of its own.
        if self.vllm_client is not None:
            self.vllm_client.timeout = self.sync_options.timeout
        self._sync: AdapterSync | MergedSync | None = None
        self._sync_count = 0
        self._sync_lock = threading.RLock()

    def resend_weights(self) -> None:
        """Give a restarted server the current weights under the current version. Any thread may call it."""
        with self._sync_lock:
            if self._sync is not None:
                self._sync.resend(self.model_version)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().train(*args, **kwargs)
        finally:
            with self._sync_lock:
                if self._sync is not None:
                    self._sync.close()

    def send_weights(self, announce: Callable[[str | None, int], None]) -> dict[str, float]:
        """Publish the next version and give the sync's metrics. After a failure it may be called again.

        `announce` gets the adapter's name, if there is one, and the version, at the moment when requests may use them.
        """
        with self._sync_lock:
            sync = self._sync = self._sync or self._open_sync()
            version = self.model_version + 1

            def published() -> None:
                self.model_version = version
                announce(self.adapter_name and f"{self.adapter_name}-v{version}", version)

            started = time.perf_counter()
            metrics = sync.publish(version, published)
            metrics["perf/weight_sync_s"] = time.perf_counter() - started
            if self._sync_count == 1 or self._sync_count % self.sync_options.check_every == 0:
                metrics["sync/probe_diff"] = sync.check(version)
            self._sync_count += 1
            return metrics

    def gives_finite_logits(self) -> bool:
        return bool(self._probe_logits(self.processing_class(probe.TEXT)["input_ids"][: probe.TOKENS]).isfinite().all())

    def _open_sync(self) -> AdapterSync | MergedSync:
        options, model = self.sync_options, self.accelerator.unwrap_model(self.model)
        client = ServerClient(self.args.vllm_server_base_url, options.timeout)
        text = probe.Probe(
            client,
            self.processing_class(probe.TEXT)["input_ids"],
            self._probe_logits,
            exact=self.compute_dtype == "float32" and client.dtype() == torch.float32,
            tolerance=options.tolerance,
        )
        if self.adapter_name:
            folder = Path(self.args.output_dir, ".vllm_lora").absolute()  # the server has a working folder of its own
            sync = AdapterSync(model, client, text, folder, self.adapter_name, self.args.max_staleness + 1)
            if not self.unique_names:
                sync.clear_server()
            return sync
        return MergedSync(model, client, text, options)

    @torch.no_grad()
    def _probe_logits(self, ids: list[int]) -> torch.Tensor:
        """Through the packed pass that training uses, so that the probe checks that too."""
        row, zeros = TreeRow(), np.zeros(len(ids), np.int64)
        row.add(tree_sample(np.array(ids), zeros, zeros, 0.0))
        batch = {name: tensor[None].to(self.accelerator.device) for name, tensor in row.pack().items()}
        model = self.accelerator.unwrap_model(self.model)
        was_training = model.training
        try:
            model.eval()
            with self.accelerator.autocast():
                inputs = {name: batch[name] for name in ("input_ids", "position_ids")}
                return model(**inputs, **unpad_tree(batch), use_cache=False).logits[0]
        finally:
            model.train(was_training)

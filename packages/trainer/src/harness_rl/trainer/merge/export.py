"""Writing a base model with its adapter merged in, as an ordinary transformers folder."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from harness_rl.common.errors import InputError
from harness_rl.trainer.merge.rounding import Rounding

if TYPE_CHECKING:
    from harness_rl.trainer.merge.weights import Weight


def export_merged(
    base: str | Path,
    adapter_dir: str | Path,
    dest: str | Path,
    *,
    seed: int,
    rounding: Rounding = "stochastic",
    revision: str | None = None,
    dtype: torch.dtype | str = "auto",
) -> Path:
    """Merge as a sync with the same `seed` and `rounding` does. `dest` appears whole or not at all.

    The tokenizer is the adapter folder's, which has the template that training used, or else the base model's.
    """
    # Imported here so that `merged_weight` needs only torch.
    from peft import PeftModel, get_peft_model_state_dict
    from safetensors import safe_open
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from harness_rl.trainer.merge.weights import model_weights
    from harness_rl.trainer.model_class import model_class

    adapter_dir, dest = Path(adapter_dir), Path(dest)
    if dest.exists() and (not dest.is_dir() or any(dest.iterdir())):
        raise InputError(f"{dest} already exists; name a new or empty folder")
    for needed in ("adapter_config.json", "adapter_model.safetensors"):
        if not (adapter_dir / needed).is_file():
            raise InputError(f"{adapter_dir} has no {needed}; name a checkpoint that holds a LoRA adapter")
    try:
        auto_class = model_class(Path(base), adapter_dir) if Path(base).is_dir() else AutoModelForCausalLM
        model = auto_class.from_pretrained(str(base), dtype=dtype, revision=revision, use_kernels=False)
        own_tokenizer = (adapter_dir / "tokenizer_config.json").is_file()
        tokenizer = AutoTokenizer.from_pretrained(str(adapter_dir if own_tokenizer else base), revision=revision)
        adapted = PeftModel.from_pretrained(model, str(adapter_dir), torch_device="cpu")
        with safe_open(adapter_dir / "adapter_model.safetensors", "pt") as file:
            saved = set(file.keys())
    except Exception as error:  # a damaged file can make these libraries raise anything
        raise InputError(f"cannot load the adapter in {adapter_dir} onto {base}: {error}") from error
    weights = model_weights(adapted)
    # PEFT skips tensors that it has no place for, and leaves missing ones at their start.
    loaded = get_peft_model_state_dict(adapted, save_embedding_layers=False)
    if strays := sorted(name for name in saved ^ set(loaded) if ".lora_" in name):
        raise InputError(f"the adapter in {adapter_dir} does not fit {base}: only one of them has {strays[0]}")
    _merge_in_place([weight for weight in weights if weight.adapter], seed, rounding)

    try:
        dest.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=dest.parent, prefix=f".{dest.name}.") as scratch:
            partial = Path(scratch) / "model"
            adapted.unload().save_pretrained(partial)
            tokenizer.save_pretrained(partial)
            partial.replace(dest)
    except OSError as error:
        raise InputError(f"cannot write {dest}: {error}") from error
    return dest


def _merge_in_place(weights: list["Weight"], seed: int, rounding: Rounding) -> None:
    """Each thread takes whole weights. torch's own wait for each other after every operation, and on a busy machine
    that takes many times as long as the work.
    """

    def merge(weight: "Weight") -> None:
        weight.tensor.data = weight.merged(weight.tensor.dtype, seed, rounding)

    threads = torch.get_num_threads()
    pool = ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(1,))
    try:
        list(pool.map(merge, weights))
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)

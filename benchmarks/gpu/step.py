"""The forward and backward pass of `FastStep` beside stock TRL's, Liger's and Unsloth's, under one memory cap.

python benchmarks/gpu/step.py [--models qwen3-1.7b qwen3-4b lfm2.5-2.6b] [--ranks 32 128 0] [--unsloth PYTHON]
python benchmarks/gpu/step.py --parity      (every family, small and untimed, against float32)

Rank 0 is full fine-tuning. To rehearse either without a GPU, set TRITON_INTERPRET=1 and add --cpu.
"""

import argparse
import gc
import os
import sys
import tempfile
import time
import traceback
from contextlib import ExitStack, closing, suppress
from itertools import pairwise, product
from types import SimpleNamespace
from unittest import mock

import shape
import step_unsloth
import torch
from shape import models, rows
from torch.nn.attention.bias import causal_lower_right
from trl.trainer import async_grpo_trainer as trl

from harness_rl.common.telemetry import switch_off_telemetry
from harness_rl.trainer import trl_internals
from harness_rl.trainer.step import FastStep
from harness_rl.trainer.step import trainer as fast_step
from harness_rl.trainer.step.general import GeneralPass
from harness_rl.trainer.step.model import language_model
from harness_rl.trainer.step.tuned import TunedPass, backbone, check, checked_pass, families
from support.families import FAMILIES, family_tokenizer

ARMS = {
    "stock": "TRL with activation checkpointing, its default",
    "stock-keep": "TRL without",
    "ours": "the tuned pass",
    "ours-lean": "the tuned pass with everything recomputed, and the tiles of a 24 GB card",
    "general": "the general pass",
    "liger": "TRL with Liger's norms, rotary embedding and gate, and activation checkpointing",
    "liger-keep": "the same without checkpointing",
    "unsloth": "Unsloth with its own checkpointing",
    "unsloth-keep": "Unsloth without",
}
# The tokens of the shared prompt, and of each of 8 episodes. The accuracy row is small enough for float32.
ROWS, ACCURACY_ROW = [(4000, 1000), (7000, 2200), (0, 1500)], (1000, 300)
CPU_ROWS, CPU_ACCURACY_ROW = [(0, 3)], (2, 3)
# A random model's ratios are arbitrary, and a clipped token would have no gradient to compare.
UNCLIPPED = {"epsilon": 1e9, "vllm_importance_sampling_clip_min": 1e-9, "vllm_importance_sampling_clip_max": 1e9}

SMALL = {"vocab_size": 4096, "hidden_size": 512, "intermediate_size": 1408, "num_attention_heads": 8, "pad_token_id": 0}
TINY = {
    "vocab_size": 300,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}
DENSE = {"num_hidden_layers": 2, "num_key_value_heads": 2}
PARITY = {
    "lfm2": {"layer_types": ["conv", "full_attention", "conv"], "num_key_value_heads": 2},
    "llama": DENSE,
    "qwen2": DENSE | {"head_dim": 128},
    "qwen3": DENSE | {"head_dim": 128},
    "smollm3": DENSE | {"head_dim": 128, "no_rope_layers": [1, 0]},
}


class Stock(rows.NoServer, trl.AsyncGRPOTrainer):
    pass


class Fast(rows.NoServer, FastStep, trl.AsyncGRPOTrainer):
    pass


class Unavailable(Exception):
    pass


def torch_flash(q, k, v, *, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale, **_):
    if q.is_cuda:
        sizes = (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
        return torch.ops.aten._flash_attention_forward(q, k, v, *sizes, 0.0, True, False, scale=softmax_scale)
    results = []
    for (a, b), (c, d) in zip(pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist()), strict=True):
        parts = (part.transpose(0, 1)[None] for part in (q[a:b], k[c:d], v[c:d]))
        mask = causal_lower_right(b - a, d - c)
        results.append(torch.nn.functional.scaled_dot_product_attention(*parts, mask, enable_gqa=True)[0])
    return torch.cat(results, dim=1).transpose(0, 1)


def gradients(model):
    """The first rows of each, which keeps a full model's small."""
    return {name: p.grad[:256].flatten().cpu() for name, p in model.named_parameters() if p.requires_grad}


class Arm:
    def __init__(self, trainer, checkpointing):
        self._trainer, self._checkpointing, self._gpu = trainer, checkpointing, trainer.model.device.type == "cuda"

    def one_pass(self, samples):
        trainer = self._trainer
        batch, seen = rows.collate(samples, trainer.model.device), []
        wait = torch.cuda.synchronize if self._gpu else lambda: None
        with trainer.model.register_forward_hook(lambda _, __, output: seen.append(output.log_probs.detach())):
            trainer.model.zero_grad()
            wait()
            start = time.perf_counter()
            with trainer.accelerator.autocast():
                loss = trainer.compute_loss(trainer.model, batch)
            loss.backward()
            wait()
            seconds = time.perf_counter() - start
        log_probs = seen[0][0, batch["token_index"][0]].cpu()
        return SimpleNamespace(tokens=batch["input_ids"].numel(), seconds=seconds, log_probs=log_probs)

    def gradients(self):
        return gradients(self._trainer.model)

    def reset(self):
        self._trainer.model.zero_grad()
        self._trainer._metrics["train"].clear()
        if self._gpu:
            torch.cuda.reset_peak_memory_stats()

    def costs(self):
        """Since `reset`: the peak in GiB, and the share that was computed again."""
        recomputed = self._trainer._metrics["train"].get("perf/recomputed_share", [self._checkpointing])
        return torch.cuda.max_memory_allocated() / 2**30 if self._gpu else 0, max(recomputed)


def apply_liger(model, patches):
    """Not its cross entropy: TRL's own output head, which never holds all the logits, serves every arm."""
    try:
        from liger_kernel import transformers as liger
    except ImportError as error:
        raise Unavailable(error) from error
    if not (apply := getattr(liger, f"apply_liger_kernel_to_{model.config.model_type}", None)):
        raise Unavailable(f"Liger has no kernels for {model.config.model_type}")
    patches.enter_context(mock.patch.dict(vars(sys.modules[type(model).__module__])))  # Liger rewrites this module.
    apply(model=model, fused_linear_cross_entropy=False)


class Case:
    """One model, trained in one way."""

    def __init__(self, kind, settings, rank, arguments):
        self.kind, self.settings, self.rank, self.arguments = kind, settings, rank, arguments
        self.accuracy_row, self.sizes = (CPU_ACCURACY_ROW, CPU_ROWS) if arguments.cpu else (ACCURACY_ROW, ROWS)

    def model(self):
        model = shape.random_model(self.kind, "cpu" if self.arguments.cpu else "cuda", **self.settings)
        model = shape.trainable(model, self.rank, 0.005).train()
        return model.float() if self.arguments.cpu else model  # The interpreter has no bfloat16 arithmetic.

    def samples(self, size, seed):
        vocabulary = min(shape.VOCABULARY, self.settings.get("vocab_size", shape.VOCABULARY))
        return shape.group(*size, seed, vocabulary=vocabulary)

    def cap_memory(self, gib):
        if not self.arguments.cpu:
            torch.cuda.set_per_process_memory_fraction(min(1.0, gib * 2**30 / torch.cuda.mem_get_info()[1]))

    def float32_reference(self):
        self.cap_memory(float("inf"))
        model, samples = self.model().float(), self.samples(self.accuracy_row, seed=0)
        language_model(model).activation_checkpointing_enable({"use_reentrant": False})
        trained, log_probs = sum(item.completion_mask.sum() for item in samples), []
        for item in samples:
            values = rows.separate_log_probs(model, item)[item.completion_mask[1:] == 1]
            (-item.advantage * (values + 11.5).exp().sum() / trained).backward()
            log_probs.append(values.detach().cpu())
        return torch.cat(log_probs), gradients(model)

    def trainer(self, arm, patches):
        model, cls = self.model(), Stock if arm.startswith(("stock", "liger")) else Fast
        inner = language_model(model)
        if arm.startswith("liger"):
            apply_liger(inner, patches)
        if arm == "general":
            patches.enter_context(mock.patch.object(fast_step, "choose_packed_pass", lambda m, _: GeneralPass(m)))
        if arm == "ours-lean":
            patches.enter_context(mock.patch.object(backbone, "activation_budget", lambda _: 0))
            patches.enter_context(mock.patch.object(backbone, "shared_bytes", lambda _: 99 * 1024))
        # What stock's constructor does for a model that it wraps itself, and `train` after it.
        if cls is Stock and self.kind == "lfm2":
            trl.patch_tree_ops(inner, "conv")
        if arm in ("stock", "liger"):
            model.activation_checkpointing_enable()
        with trl_internals.accepting_any_device(language_model):
            trainer = rows.build_trainer(cls, model, models.tiny_tokenizer(), tempfile.gettempdir(), **UNCLIPPED)
        if arm.startswith("ours") and not isinstance(trainer.packed_pass, TunedPass):
            raise RuntimeError("the trainer did not adopt the tuned pass")
        return Arm(trainer, checkpointing=not arm.endswith("keep"))

    def unsloth(self, arm, patches):
        if not (self.arguments.unsloth and self.kind == "qwen3" and self.rank):
            raise Unavailable("it needs --unsloth, a Qwen3 and an adapter")
        folder = patches.enter_context(tempfile.TemporaryDirectory())
        remote = patches.enter_context(closing(step_unsloth.Remote(self.arguments.unsloth, folder)))
        model = self.model()
        adapter = {name: p.detach().cpu() for name, p in model.named_parameters() if p.requires_grad}
        model.unload().save_pretrained(f"{folder}/model")
        family_tokenizer(FAMILIES["qwen3"]).save_pretrained(f"{folder}/model")
        del model
        gc.collect()
        torch.cuda.empty_cache()
        remote.load(self.rank, adapter, arm == "unsloth", self.arguments.memory)
        return remote

    def measure(self, arm, reference, results):
        """Whether its gradients are right. Each timed size is added to `results`."""
        self.cap_memory(self.arguments.memory)
        with ExitStack() as patches:
            start = time.perf_counter()
            trainer = (self.unsloth if arm.startswith("unsloth") else self.trainer)(arm, patches)
            first = trainer.one_pass(self.samples(self.accuracy_row, seed=0))
            print(f"  {arm}: {time.perf_counter() - start:.1f} s to build the model, compile and make the first pass")
            right = False
            if reference:
                words, overall, worst = difference((first.log_probs, trainer.gradients()), reference)
                # A deep random model is 10% off in bfloat16 under any arm. A small one is held tensor by tensor.
                right = worst < 1e-3 if self.arguments.cpu else worst < 0.1 if self.arguments.parity else overall < 0.25
                print(f"  {arm} against float32: {'right' if right else 'WRONG'}; {words}")
            for size in [] if self.arguments.parity else self.sizes:
                results[size, arm] = attempt(f"{arm} {size}", self.time, arm, trainer, size)
        return right

    def time(self, arm, trainer, size):
        trainer.reset()
        warm, *passes = [trainer.one_pass(self.samples(size, seed)) for seed in range(self.arguments.rows + 1)]
        tokens, speeds = [p.tokens for p in passes], [p.tokens / p.seconds for p in passes]
        speed = sum(tokens) / sum(p.seconds for p in passes)
        peak, recomputed = trainer.costs()
        print(
            f"  {arm} {size}: {speed:,.0f} tokens/s (by row {min(speeds):,.0f} to {max(speeds):,.0f}; "
            f"warm-up {warm.seconds:.2f} s), {min(tokens)} to {max(tokens)} tokens, "
            f"peak {peak:.1f} GiB, recomputed {recomputed:.0%}"
        )
        result = passes[-1].log_probs, trainer.gradients(), speed
        if self.arguments.profile and arm == "ours" and not self.arguments.cpu:
            profile(trainer, self.samples(size, seed=1))
        return result

    def run(self):
        """Whether each arm of ours ran, and was right."""
        reference, results = attempt("float32", self.float32_reference), {}
        right = {arm: attempt(arm, self.measure, arm, reference, results) for arm in self.arguments.arms}
        for size, arm in product(self.sizes, self.arguments.arms):
            if arm != "ours" and (ours := results.get((size, "ours"))) and (other := results.get((size, arm))):
                print(f"  {size}: ours is {ours[2] / other[2]:.2f} times {arm}; {difference(ours, other)[0]}")
        return all(value for arm, value in right.items() if arm.startswith("ours"))


def profile(trainer, samples):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        result = trainer.one_pass(samples)
    kernels = sorted(profiler.key_averages(), key=lambda kernel: -kernel.device_time_total)
    busy = sum(kernel.device_time_total for kernel in kernels) / 1000
    print(f"    {result.tokens} tokens: {result.seconds * 1000:.0f} ms, of which {busy:.0f} in kernels")
    for kernel in kernels[:30]:
        print(f"    {kernel.device_time_total / 1000:7.1f} ms {kernel.count:5} {kernel.key[:110]}")


def difference(ours, theirs):
    """In words, and as the relative error of all gradients together and of the worst one."""
    log_probs = (ours[0] - theirs[0]).abs()
    gaps = torch.stack([(ours[1][name] - value).double().norm() for name, value in theirs[1].items()])
    sizes = torch.stack([value.double().norm() for value in theirs[1].values()])
    overall, (worst, index) = gaps.norm() / sizes.norm(), (gaps / sizes.clamp(min=1e-30)).max(0)
    words = (
        f"log-probabilities differ by {log_probs.mean():.4f} (most {log_probs.max():.3f}), "
        f"gradients by {overall:.2%} (most {worst:.2%}, in {list(theirs[1])[index].rpartition('model.')[2]})"
    )
    return words, float(overall), float(worst)


def attempt(name, function, *arguments):
    """Its result, or None once its failure has been reported. Either way its memory is released."""
    result = None
    try:
        result = function(*arguments)
    except torch.OutOfMemoryError:
        print(f"  {name}: OUT OF MEMORY")
    except Unavailable as error:
        print(f"  {name}: not run: {error}")
    except Exception as error:
        traceback.print_exc(limit=-6)
        print(f"  {name}: FAILED: {type(error).__name__}: {str(error)[-900:]}")
    gc.collect()
    with suppress(RuntimeError):  # After a fault on the GPU, every call to it raises.
        torch.cuda.empty_cache()
    return result


def cases(arguments):
    parity = {kind: (kind, SMALL | PARITY[kind]) for kind in families.FAMILIES}
    chosen = parity if arguments.parity else {name: shape.SHAPES[name] for name in arguments.models}
    for (name, (kind, settings)), rank in product(chosen.items(), arguments.ranks):
        print(f"{name}, rank {rank}, on {shape.hardware()}, capped at {arguments.memory:g} GiB")
        yield Case(kind, settings | PARITY[kind] | TINY if arguments.cpu else settings, rank, arguments)


def parse():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=shape.SHAPES, default=["lfm2.5-2.6b"])
    parser.add_argument("--ranks", type=int, nargs="+", default=[32])
    parser.add_argument("--arms", nargs="+", choices=ARMS, help="; ".join(map(": ".join, ARMS.items())))
    parser.add_argument("--rows", type=int, default=8, help="timed rows of each size")
    parser.add_argument("--memory", type=float, default=60, help="GiB that each arm may use")
    parser.add_argument("--hub-attention", action="store_true", help="let stock TRL download FlashAttention 3")
    parser.add_argument("--unsloth", metavar="PYTHON", help="the interpreter of an environment that has it")
    parser.add_argument("--profile", action="store_true")
    parser.add_argument("--parity", action="store_true", help="only check each family's gradients")
    parser.add_argument("--cpu", action="store_true", help="rehearse with tiny models; the speeds mean nothing")
    if parser.parse_args().parity:
        parser.set_defaults(ranks=[32, 0], arms=["ours", "ours-lean"])
    else:
        parser.set_defaults(arms=["stock", "stock-keep", "ours", "liger", "liger-keep", "unsloth", "unsloth-keep"])
    arguments = parser.parse_args()
    if arguments.cpu != (os.environ.get("TRITON_INTERPRET") == "1"):
        parser.error("--cpu and TRITON_INTERPRET=1 go together")
    if not arguments.cpu and not torch.cuda.is_available():
        parser.error("there is no GPU: set TRITON_INTERPRET=1 and add --cpu")
    return arguments


if __name__ == "__main__":
    switch_off_telemetry()
    sys.stdout.reconfigure(line_buffering=True)  # A run that is cut short keeps what it has printed.
    arguments = parse()
    if not arguments.hub_attention:
        trl._flash_attn = lambda: SimpleNamespace(flash_attn_varlen_func=torch_flash)
    if arguments.cpu:
        check.LENGTHS = (2, 1, 1)
        fast_step.choose_packed_pass = lambda model, _: checked_pass(model, torch.float32) or GeneralPass(model)
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TRITON_CACHE_DIR"] = cache  # So that the first pass really compiles.
        right = [case.run() for case in cases(arguments)]
    sys.exit(0 if all(right) else "The tuned pass failed, or was not shown to be right.")

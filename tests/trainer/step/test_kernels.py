"""The Triton kernels against plain torch: on a GPU if there is one, or else in Triton's interpreter.

The interpreter must be chosen before Triton is imported, so without a GPU this file runs itself again in a child.
"""

import copy
import os
import subprocess
import sys

import pytest
import torch
from peft import LoraConfig, get_peft_model
from trl.trainer.async_grpo_trainer import unpad_tree

from harness_rl.trainer.merge import merged_weight, rounded_weight
from harness_rl.trainer.step import load_model
from harness_rl.trainer.step.model import language_model
from harness_rl.trainer.step.packing import Packing
from support import models, rows

triton = pytest.importorskip("triton")
GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
# The interpreter has no bfloat16 arithmetic.
DTYPE, TOLERANCE = (torch.bfloat16, 0.1) if GPU else (torch.float32, 1e-4)
SOME_LAYERS = {"target_modules": ["q_proj", "v_proj", "w3", "up_proj"], "rank_pattern": {"w3": 5, "up_proj": 5}}
ADAPTERS = {
    "every linear layer": {"r": 4, "target_modules": "all-linear"},
    "some layers, mixed ranks": {"r": 40, "bias": "all", **SOME_LAYERS},
    "full fine-tuning": None,
}
SCALED_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 100.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}
# Each with what sets it apart.
FAMILIES = {
    "lfm2": {
        "num_hidden_layers": 3,
        "layer_types": ["conv", "full_attention", "conv"],
        "block_auto_adjust_ff_dim": False,
        "num_attention_heads": 6,
    },
    "llama": {"num_key_value_heads": 3, "rope_parameters": SCALED_ROPE, "tie_word_embeddings": False},
    "qwen2": {},
    "qwen3": {"num_attention_heads": 2, "head_dim": 128},
    "smollm3": {"no_rope_layers": [1, 0]},
}

# The interpreter takes a millisecond for each operation on each token.
FEW_TOKENS = [
    rows.sample([10, 11, 12, 13, 14, 15, 16], [0, 0, 0, 0, 0, 0, 1], advantage=1.0),
    rows.sample([10, 11, 12, 20], [0, 0, 0, 1], advantage=-0.5),
    rows.sample([10, 11, 12, 13, 30], [0, 0, 0, 1, 1], advantage=0.7),
    rows.sample([40, 41], [0, 1], advantage=-1.0),
]


def error(ours, theirs):
    return float((ours.float() - theirs).norm() / theirs.norm())


def tiny(path, family, adapter):
    sizes = {"hidden_size": 96, "intermediate_size": 200, "num_attention_heads": 3, "initializer_range": 0.06}
    sizes["num_key_value_heads"] = 2 if family == "lfm2" else 1
    model = load_model(models.tiny_model(path, family, **sizes | FAMILIES[family]), dtype=DTYPE, device=DEVICE)
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        if "norm" in name or "conv.conv" in name or "bias" in name:
            parameter.data.normal_(0 if "bias" in name else 1, 0.3)
    return get_peft_model(model, LoraConfig(init_lora_weights=False, **adapter)) if adapter else model.float()


if not GPU and os.environ.get("TRITON_INTERPRET") != "1":

    @pytest.mark.slow
    def test_in_the_interpreter():
        command = [sys.executable, "-m", "pytest", "-n0", "-q", "--tb=short", "-p", "no:cacheprovider", __file__]
        result = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout[-6000:]
else:
    from harness_rl.trainer.merge.kernel import fused_merge
    from harness_rl.trainer.merge.rounding import Merge, dither_key
    from harness_rl.trainer.step.tree_ops import attend
    from harness_rl.trainer.step.tuned import (
        TunedPass,
        attention,
        backbone,
        check,
        checked_pass,
        families,
        flash,
        tiles,
    )

    @pytest.mark.filterwarnings("ignore:.*bias")
    @pytest.mark.parametrize(("adapter", "memory"), list(zip(ADAPTERS, [2**40, 0, 2**40], strict=True)))
    @pytest.mark.parametrize("family", families.FAMILIES)
    def test_the_tuned_pass_equals_separate_samples(tmp_path, monkeypatch, family, adapter, memory):
        monkeypatch.setattr(backbone, "activation_budget", lambda model: memory)
        model, samples = tiny(tmp_path, family, ADAPTERS[adapter]), rows.forest() if GPU else FEW_TOKENS
        tuned = TunedPass(language_model(model), families.describe(language_model(model)), DTYPE)
        for parameter in model.parameters():  # As an optimizer step does, after the pass was built.
            if parameter.requires_grad:
                parameter.data *= 1.1
        reference = copy.deepcopy(model).float()
        expected = [rows.separate_log_probs(reference, item)[item.completion_mask[1:] == 1] for item in samples]
        batch = rows.collate(samples, DEVICE)
        (torch.cat(expected) @ batch["advantages"][0]).backward()

        packing = Packing.from_trl({**unpad_tree(batch), "shift_labels": batch["shift_labels"]})
        hidden = tuned(input_ids=batch["input_ids"], position_ids=batch["position_ids"], packing=packing)
        trained = batch["token_index"][0]
        logits = hidden.last_hidden_state[0, trained].float() @ model.get_output_embeddings().weight.float().T
        log_probs = logits.log_softmax(-1).gather(1, batch["shift_labels"][0, trained, None])[:, 0]
        (log_probs @ batch["advantages"][0]).backward()

        assert tuned.recomputed == (0 if memory else 1)
        assert (log_probs - torch.cat(expected)).abs().max() < TOLERANCE
        for (name, ours), theirs in zip(model.named_parameters(), reference.parameters(), strict=True):
            if ours.requires_grad:
                assert error(ours.grad, theirs.grad) < TOLERANCE, name

    @pytest.fixture
    def adapted(tmp_path, monkeypatch):
        if not GPU:
            monkeypatch.setattr(check, "LENGTHS", (3, 2, 2))
        return lambda family: language_model(tiny(tmp_path, family, ADAPTERS["every linear layer"]))

    def shared_weights(model):
        return [p for p in model.base_model.layers.parameters() if p.untyped_storage().nbytes() > p.nbytes]

    @pytest.mark.parametrize("family", ["lfm2", "qwen2"])
    def test_a_pass_that_agrees_is_adopted_and_its_check_leaves_no_trace(adapted, caplog, family):
        model = adapted(family)
        model.set_attn_implementation("eager")
        random = torch.get_rng_state()
        assert isinstance(checked_pass(model, DTYPE), TunedPass)
        assert "general pass" not in caplog.text
        assert model.config._attn_implementation == "eager" and torch.equal(random, torch.get_rng_state())
        assert all(parameter.grad is None for parameter in model.parameters())
        layers = [layer.base_layer for layer in model.modules() if hasattr(layer, "base_layer")]
        assert {id(layer.weight) for layer in layers} <= set(map(id, shared_weights(model)))

    def no_attention(query, key, value, tiling, *, out):
        log_sums = flash.attend(query, key, value, tiling, out=out)
        out.zero_()
        return log_sums

    def wrong_sign(*arguments):
        return [-gradient for gradient in flash.attend_backward(*arguments)]

    def not_a_number(*arguments):
        return [gradient * torch.nan for gradient in flash.attend_backward(*arguments)]

    def too_large(*_):
        raise triton.OutOfResources(131072, 101376, "shared memory")

    @pytest.mark.parametrize(
        ("name", "broken", "words"),
        [
            ("attend", no_attention, "its hidden states differ"),
            ("attend_backward", wrong_sign, "its gradients differ"),
            ("attend_backward", not_a_number, "its gradients differ"),
            ("attend_backward", too_large, "shared memory"),
        ],
    )
    def test_a_pass_that_disagrees_or_fails_is_refused_with_a_warning(
        adapted, monkeypatch, caplog, name, broken, words
    ):
        monkeypatch.setattr(attention, name, broken)
        model = adapted("qwen2")
        before = copy.deepcopy(model.state_dict())
        assert checked_pass(model, DTYPE) is None
        assert "uses the general pass" in caplog.text and words in caplog.text
        assert not shared_weights(model)
        torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)

    @pytest.mark.parametrize(("size", "small_card"), [(64, False), (128, False), (128, True)])
    def test_attention_over_segments_of_many_tiles(size, small_card):
        shared = 99 * 1024 if small_card else tiles.shared_bytes(torch.device(DEVICE)) or 227 * 1024
        packing = Packing.from_trl(unpad_tree(rows.collate(rows.forest(scale=21), DEVICE)))
        torch.manual_seed(0)
        q, k, v, gradient = (torch.randn(packing.tokens, n, size, device=DEVICE, dtype=DTYPE) for n in (2, 1, 1, 2))
        exact = [part.float().clone().requires_grad_() for part in (q, k, v)]
        expected = attend(*exact, packing)
        expected.backward(gradient.float())

        out, tiling = torch.full_like(q, torch.nan).flatten(1), flash.Tiling(packing, tiles.choose_tiles(size, shared))
        log_sums = flash.attend(q, k, v, tiling, out=out)
        gradients = flash.attend_backward(q, k, v, tiling, out, log_sums, gradient)
        assert error(out, expected.detach().flatten(1)) < TOLERANCE / 5
        assert max(error(ours, theirs.grad) for ours, theirs in zip(gradients, exact, strict=True)) < TOLERANCE / 5

    @pytest.mark.parametrize("rounding", ["stochastic", "nearest"])
    @pytest.mark.parametrize("rank", [0, 3, 40])
    def test_the_merge_kernel_gives_the_reference_bits(rounding, rank):
        torch.manual_seed(rank)
        weight = torch.randn(70, 200)[:, :150]
        weight[0, :3] = torch.tensor([-0.0, torch.inf, 1e-40])
        # Small whole numbers, so that no order of summation rounds.
        a, b = torch.randint(-4, 5, (rank, 150)).float(), torch.randint(-4, 5, (70, rank)).float()
        options = {"seed": 5, "name": "w", "rounding": rounding, "dtype": torch.bfloat16}
        expected = merged_weight(weight, a, b, 2**-14, **options) if rank else rounded_weight(weight, **options)
        adapter = (a.to(DEVICE), b.to(DEVICE), 2**-14) if rank else None
        merged = fused_merge([Merge(weight.to(DEVICE), adapter, dither_key(5, name, rounding)) for name in "vw"])[1]
        assert torch.equal(merged.cpu().view(torch.int16), expected.view(torch.int16))

import copy
from unittest import mock

import pytest
import torch
from peft import LoraConfig, get_peft_model
from trl import AsyncGRPOTrainer

from harness_rl.common.errors import InputError
from harness_rl.trainer.step import FastStep, cpu_products, general, load_model
from support import models, rows

needs_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch was built without oneDNN")


class Trainer(rows.NoServer, FastStep, AsyncGRPOTrainer):
    pass


ARCHITECTURES = {
    "llama": models.tiny_llama,
    "lfm2": models.tiny_lfm2,
    "qwen3": lambda path: models.tiny_model(path, "qwen3", head_dim=32),
    "biases": lambda path: models.tiny_model(path, "qwen2"),
    "sliding window": lambda path: models.tiny_model(path, "mistral", sliding_window=5),
    "capped scores": lambda path: models.tiny_model(
        path, "gemma2", head_dim=32, sliding_window=5, attn_logit_softcapping=0.5
    ),
    "recurrent": lambda path: models.tiny_model(
        path,
        "qwen3_5_text",
        head_dim=32,
        layer_types=["linear_attention", "full_attention"],
        linear_key_head_dim=16,
        linear_value_head_dim=16,
        linear_num_key_heads=2,
        linear_num_value_heads=2,
    ),
}


def policy(folder, architecture="lfm2", lora=True, device="cpu"):
    model = load_model(ARCHITECTURES[architecture](folder / "model"), dtype=torch.float32, device=device)
    if not lora:
        return model
    torch.manual_seed(0)
    config = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
    return get_peft_model(model, config)


def assert_packed_equals_separate(model, folder, bf16=False):
    reference = copy.deepcopy(model)
    reference.set_attn_implementation("eager")
    samples, terms = rows.forest(), []
    for item in samples:
        log_probs = rows.separate_log_probs(reference, item)
        item.old_log_probs[1:] = log_probs.detach().cpu().numpy()
        terms.append(-item.advantage * log_probs[item.completion_mask[1:] == 1])
    torch.cat(terms).mean().backward()

    trainer = rows.build_trainer(Trainer, model, models.tiny_tokenizer(), folder, bf16=bf16)
    with trainer.accelerator.autocast():
        loss = trainer.compute_loss(model.train(), rows.collate(samples, model.device))
    loss.backward()

    assert trainer._metrics["train"]["sampling/sampling_logp_difference/max"][0] < (0.15 if bf16 else 1e-4)
    for (name, ours), theirs in zip(model.named_parameters(), reference.parameters(), strict=True):
        if theirs.grad is not None:
            assert (ours.grad - theirs.grad).norm() <= (0.15 if bf16 else 1e-3) * theirs.grad.norm() + 1e-7, name
    return trainer


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_packed_equals_separate(tmp_path, architecture):
    assert_packed_equals_separate(policy(tmp_path, architecture), tmp_path)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("architecture", ["llama", "lfm2", "sliding window", "capped scores"])
def test_packed_equals_separate_on_a_gpu(tmp_path, architecture, bf16):
    trainer = assert_packed_equals_separate(policy(tmp_path, architecture, device="cuda"), tmp_path, bf16)
    assert isinstance(trainer.packed_pass, general.GeneralPass) == (architecture != "lfm2" or not bf16)


@pytest.mark.parametrize("onednn", [False, pytest.param(True, marks=needs_onednn)])
@pytest.mark.parametrize("lora", [False, True])
def test_either_library_gives_the_gradient_of_weights_and_biases(tmp_path, monkeypatch, lora, onednn):
    monkeypatch.setattr("harness_rl.trainer.step.model.onednn_is_faster", lambda: onednn)
    model = policy(tmp_path, "biases", lora)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.1)
    with mock.patch.object(cpu_products, "_times_transposed", wraps=cpu_products._times_transposed) as product:
        assert_packed_equals_separate(model, tmp_path)
    assert product.called == onednn


def test_full_fine_tuning_packed_equals_separate(tmp_path):
    assert_packed_equals_separate(policy(tmp_path, lora=False), tmp_path)


@pytest.mark.parametrize(("budget", "least", "most"), [(2**30, 0, 0), (2_600_000, 0.25, 0.75), (0, 1, 1)])
def test_recomputation_follows_free_memory_and_changes_nothing(tmp_path, monkeypatch, budget, least, most):
    monkeypatch.setattr(general, "activation_budget", lambda model: budget)
    trainer = assert_packed_equals_separate(policy(tmp_path), tmp_path)
    assert least <= trainer.packed_pass.recomputed <= most


def test_the_output_head_sees_only_trained_tokens(tmp_path, monkeypatch):
    from trl.kernels import ChunkedLogProbFunction

    seen, apply = [], ChunkedLogProbFunction.apply
    monkeypatch.setattr(ChunkedLogProbFunction, "apply", lambda *args: seen.append(len(args[0])) or apply(*args))
    model, batch = policy(tmp_path), rows.collate(rows.forest())
    rows.build_trainer(Trainer, model, models.tiny_tokenizer(), tmp_path).compute_loss(model, batch)
    assert seen == [(batch["shift_labels"] != -100).sum()]


def test_logprob_diff_covers_fresh_samples_only(tmp_path):
    model = policy(tmp_path, "llama")
    fresh, stale = rows.forest()[0], rows.forest()[5]
    with torch.no_grad():
        fresh.old_log_probs[1:] = rows.separate_log_probs(model, fresh).numpy()
    fresh.old_log_probs[-1] += 0.3
    stale.model_version = 0

    trainer = rows.build_trainer(
        Trainer, model, models.tiny_tokenizer(), tmp_path, lambda _: copy.deepcopy([stale, fresh]), token_budget=33
    )
    trainer.train()

    first, second = trainer.state.log_history[:2]
    assert first["logprob_diff/max"] == pytest.approx(0.3, abs=1e-4)
    assert first["logprob_diff/mean"] == pytest.approx(0.1, abs=1e-4)
    assert "logprob_diff/mean" not in second
    assert "sample_versions" not in first


def test_a_loaded_model_takes_padded_batches(tmp_path):
    model = policy(tmp_path)
    ids = torch.tensor([[7, 8, 9, 10], [11, 12, 0, 0]])
    padded = model(input_ids=ids, attention_mask=ids != 0).logits
    torch.testing.assert_close(padded[1, :2], model(input_ids=ids[1:, :2]).logits[0], atol=1e-4, rtol=0)


def test_trained_weights_are_held_in_float32(tmp_path):
    model = policy(tmp_path, lora=False).to(torch.bfloat16)
    rows.build_trainer(Trainer, model, models.tiny_tokenizer(), tmp_path)
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float32}


def test_a_folder_without_a_model_is_named(tmp_path):
    with pytest.raises(InputError, match=tmp_path.name):
        load_model(tmp_path, dtype="float32", device="cpu")


@pytest.mark.parametrize(("users", "asked"), [(None, ["expandable_segments:True"]), ("max_split_size_mb:512", [])])
def test_the_allocator_may_join_its_pieces_unless_the_user_has_set_it(tmp_path, monkeypatch, users, asked):
    settings, real = [], torch._C._accelerator_setAllocatorSettings
    monkeypatch.setattr(torch._C, "_accelerator_setAllocatorSettings", lambda text: settings.append(text) or real(text))
    for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"):
        monkeypatch.delenv(name, raising=False)
    if users:
        monkeypatch.setenv("PYTORCH_ALLOC_CONF", users)
    rows.build_trainer(Trainer, policy(tmp_path), models.tiny_tokenizer(), tmp_path)
    assert settings == asked

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from harness_rl.common.errors import InputError
from harness_rl.trainer.merge import export_merged, merged_weight, rounded_weight
from harness_rl.trainer.merge.weights import Weight, model_weights
from support import models

HALF = [torch.bfloat16, torch.float16]


def layer(dtype=torch.bfloat16, size=1e-5, rows=512, columns=768, rank=8):
    generator = torch.Generator().manual_seed(0)
    weight, a, b = (
        torch.randn(shape, generator=generator) for shape in [(rows, columns), (rank, columns), (rows, rank)]
    )
    return (weight * 0.1).to(dtype), a / rank**0.5, b * size


def bits(tensor):
    return tensor.view(torch.int16)


@pytest.mark.parametrize("dtype", HALF)
@pytest.mark.parametrize("rounding", ["stochastic", "nearest"])
def test_a_zero_adapter_gives_every_possible_value_back_bit_for_bit(dtype, rounding):
    weight = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).view(256, 256)
    merged = merged_weight(weight, torch.randn(4, 256), torch.zeros(256, 4), 2.0, seed=1, rounding=rounding)
    assert torch.equal(bits(merged)[~weight.isnan()], bits(weight)[~weight.isnan()])
    assert torch.equal(merged.isnan(), weight.isnan())


@pytest.mark.parametrize("dtype", HALF)
def test_stochastic_rounding_keeps_what_nearest_loses(dtype):
    weight, a, b = layer(dtype, size=torch.finfo(dtype).eps / 1000)
    update = 2 * b @ a

    def kept(rounding):
        change = merged_weight(weight, a, b, 2.0, seed=3, rounding=rounding).float() - weight.float()
        return float((change * update).sum() / update.square().sum())

    assert kept("stochastic") == pytest.approx(1, abs=0.04)
    assert kept("nearest") < 0.2


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.floats(-(2.0**15), 2.0**15, width=32), st.sampled_from(HALF), st.integers(-(2**70), 2**70))
def test_a_value_rounds_to_a_neighbour_without_bias(value, dtype, seed):
    rounded = rounded_weight(torch.full((20_000,), value), dtype, seed=seed).double()
    low, high = rounded.min().to(dtype), rounded.max().to(dtype)
    gap = max(abs(value), torch.finfo(dtype).smallest_normal) * torch.finfo(dtype).eps
    assert high in (low, torch.nextafter(low, high))
    assert abs(rounded.mean() - value) <= 0.02 * gap


def test_the_dither_depends_on_seed_and_name_and_nothing_else():
    weight, a, b = layer(size=1e-4)
    original = weight.clone()
    first = merged_weight(weight, a, b, 2.0, seed=1, name="q")
    torch.manual_seed(99)
    assert torch.equal(first, merged_weight(weight, a, b, 2.0, seed=1, name="q"))
    assert not torch.equal(first, merged_weight(weight, a, b, 2.0, seed=2, name="q"))
    assert not torch.equal(first, merged_weight(weight, a, b, 2.0, seed=1, name="k"))
    assert torch.equal(bits(weight), bits(original))


def test_a_small_step_changes_few_served_elements():
    weight, a, b = layer(size=1e-4)
    before, after = (merged_weight(weight, a, b * growth, 2.0, seed=1) for growth in (1, 1.01))
    assert (before != after).sum() < 0.1 * (before != weight).sum()


def test_no_two_rows_of_a_large_tensor_share_a_dither():
    rounded = rounded_weight(torch.full((2100, 1024), 1 + 2**-8), torch.bfloat16, seed=0)
    assert len(rounded.float().unique(dim=0)) == 2100


def test_float32_is_not_rounded():
    weight, a, b = layer(torch.float32, size=1e-2)
    torch.testing.assert_close(merged_weight(weight, a, b, 2.0, seed=0), weight + 2 * b @ a, atol=1e-7, rtol=0)


def test_swapped_factors_and_unknown_rounding_are_refused():
    weight, a, b = layer()
    with pytest.raises(ValueError, match="rank, in"):
        merged_weight(weight, b, a, 1.0, seed=0)
    with pytest.raises(ValueError, match="'up'"):
        merged_weight(weight, a, b, 1.0, seed=0, rounding="up")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return models.tiny_lfm2(tmp_path_factory.mktemp("lfm2"))


def with_adapter(base, adapter, **options):
    return PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base, **options), adapter)


@pytest.mark.parametrize("targets", ["all-linear", ["embed_tokens", "lm_head", "q_proj"]])
def test_an_export_gives_the_adapters_logits(tmp_path, targets):
    base = models.tiny_llama(tmp_path / "base", tie_word_embeddings=targets == "all-linear")
    adapter = models.random_adapter(base, tmp_path / "adapter", targets=targets, init_lora_weights=False, size=0.02)
    dest = export_merged(base, adapter, tmp_path / "new folder" / "é", seed=0)

    ids = AutoTokenizer.from_pretrained(dest)("How many rows?", return_tensors="pt").input_ids
    expected = with_adapter(base, adapter)(ids).logits
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(dest)(ids).logits, expected, atol=2e-3, rtol=0)
    assert (AutoModelForCausalLM.from_pretrained(base)(ids).logits - expected).abs().max() > 0.1


def test_an_export_holds_the_bits_that_a_sync_sends(base, tmp_path):
    adapter = models.random_adapter(base, tmp_path / "adapter", size=1e-4)
    exported = AutoModelForCausalLM.from_pretrained(
        export_merged(base, adapter, tmp_path / "out", seed=7, dtype="bfloat16")
    )
    for weight in model_weights(with_adapter(base, adapter, dtype="bfloat16")):
        assert torch.equal(exported.get_parameter(weight.name), weight.merged(torch.bfloat16, 7, "stochastic"))


def test_an_export_merges_each_weight_on_one_thread(base, tmp_path, monkeypatch):
    seen, merged, before = set(), Weight.merged, torch.get_num_threads()
    monkeypatch.setattr(Weight, "merged", lambda *arguments: seen.add(torch.get_num_threads()) or merged(*arguments))
    torch.set_num_threads(3)
    try:
        export_merged(base, models.random_adapter(base, tmp_path / "adapter"), tmp_path / "out", seed=0)
        assert (seen, torch.get_num_threads()) == ({1}, 3)
    finally:
        torch.set_num_threads(before)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"targets": ["embed_tokens"]}, "embed_tokens shares its weight"),
        ({"targets": ["lm_head"]}, "lm_head shares its weight"),
        ({"use_dora": True}, "DoRA"),
        ({"modules_to_save": ["embed_tokens"]}, "modules_to_save"),
    ],
)
def test_an_adapter_that_a_merge_would_lose_is_refused(base, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        export_merged(base, models.random_adapter(base, tmp_path / "adapter", **options), tmp_path / "out", seed=0)
    assert [path.name for path in tmp_path.iterdir()] == ["adapter"]


def test_bad_export_arguments_lose_nothing(base, tmp_path):
    adapter = models.random_adapter(base, tmp_path / "adapter")
    with pytest.raises(InputError, match="already exists"):
        export_merged(base, adapter, adapter, seed=0)
    with pytest.raises(InputError, match=r"no adapter_config\.json"):
        export_merged(base, base, tmp_path / "out", seed=0)
    shorter = models.tiny_lfm2(tmp_path / "shorter", num_hidden_layers=2, layer_types=["conv", "full_attention"])
    with pytest.raises(InputError, match="does not fit"):
        export_merged(shorter, adapter, tmp_path / "out", seed=0)
    (adapter / "adapter_model.safetensors").write_bytes(b"cut off")
    with pytest.raises(InputError, match="cannot load the adapter"):
        export_merged(base, adapter, tmp_path / "out", seed=0)
    assert not (tmp_path / "out").exists()

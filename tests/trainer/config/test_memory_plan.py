"""The plan for the GPUs' memory, at real models' sizes, on a machine whose GPUs are a script."""

import os
import re
import subprocess
import sys

import pytest
from peft import LoraConfig, get_peft_model

from harness_rl.common.errors import InputError
from harness_rl.trainer.config.memory_plan import memory_plan, server_memory
from harness_rl.trainer.config.model_size import ModelSize
from harness_rl.trainer.config.plan import DEFAULT_RECIPES, make_plan
from support.model_sizes import SHAPES, hollow_model, skeleton_of


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {name: f"model={hollow_model(tmp_path_factory.mktemp('hollow'), name)}" for name in SHAPES}


@pytest.fixture
def cards(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    for name in ("CUDA_VISIBLE_DEVICES", "HARNESS_RL_VLLM"):
        monkeypatch.delenv(name, raising=False)

    def have(*gib, capability="8.9"):
        rows = "".join(f"{index}, GPU-{index}, {int(size * 1024)}\n" for index, size in enumerate(gib))
        script = f"#!/bin/sh\ncase $1 in *compute_cap) echo {capability};; *) printf '{rows}'; esac\n"
        (tmp_path / "nvidia-smi").write_text(script)
        (tmp_path / "nvidia-smi").chmod(0o755)

    return have


def planned(recipe, *settings):
    return memory_plan(make_plan(recipe, settings, None))


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize(("recipe", "gib"), DEFAULT_RECIPES.items())
def test_each_default_recipe_fits_the_smallest_card_that_gets_it(models, cards, capsys, recipe, gib, count):
    cards(*[gib] * count)
    memory = planned(None, models["lfm2.5-2.6b" if recipe.startswith("lfm") else "smollm2-135m"])
    assert memory.plan.recipe.name == recipe and f"Recipe {recipe}, since" in capsys.readouterr().err
    assert memory.plan.serves_on_gpu
    memory.require_fit()


def test_an_old_card_or_the_cpu_engine_gets_the_starter(cards):
    cards(16, capability="7.5")
    assert make_plan(None, [], None).recipe.name == "starter-short"
    cards(24)
    assert make_plan(None, ["engine=cpu"], None).recipe.name == "starter-short"


def test_the_split_of_one_card_follows_the_plan_unless_it_is_set(models, cards):
    cards(24)
    memory = planned("own-model", models["qwen3-1.7b"])
    memory.require_fit()
    share, cache = server_memory(memory.plan)
    assert memory.plan.recipe.context_length == 16_384
    assert cache * 2**30 >= 16_384 * 28 * 2 * 8 * 128 * 2
    assert share * 24 + sum(memory.trainer().values()) <= 24
    cards(80)
    assert server_memory(make_plan("own-model", [models["qwen3-1.7b"]], None))[1] > 5 * cache
    assert server_memory(make_plan("own-model", [models["qwen3-1.7b"], "server.memory_share=0.2"], None))[0] == 0.2
    cards(80, 80)
    assert server_memory(make_plan("own-model", [models["qwen3-1.7b"]], None)) == (0.85, None)


@pytest.mark.parametrize(
    ("recipe", "model", "settings"),
    [
        ("lfm", "lfm2.5-2.6b", []),
        ("lfm-full", "lfm2.5-2.6b", []),
        ("own-model", "qwen3-1.7b", ["row_tokens=40000"]),
        ("own-model", "qwen3-1.7b", ["server.memory_share=0.2"]),
        ("own-model", "qwen3-1.7b", ["server.memory_share=0.9"]),
        ("own-model", "qwen3-1.7b", ["dtype=float32", "sync=merged"]),
    ],
)
def test_the_settings_that_a_refusal_names_do_fit(models, cards, recipe, model, settings):
    cards(24)
    with pytest.raises(InputError, match="It would fit with") as refusal:
        planned(recipe, models[model], *settings).require_fit()
    planned(recipe, models[model], *settings, *re.findall(r"--set (\S+)", str(refusal.value))).require_fit()


def test_a_dry_run_prints_the_plan_and_refuses_32b_on_24_gib_without_torch(models, cards, tmp_path):
    def dry_run(model):
        code = "import sys; from harness_rl.trainer.cli import main\n"
        code += "main(sys.argv[1:]); assert 'torch' not in sys.modules"
        command = [sys.executable, "-c", code, "--recipe=own-model", f"--set={models[model]}", "--dry-run"]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    cards(24)
    fits, too_large = dry_run("qwen3-1.7b"), dry_run("qwen3-32b")
    assert fits.returncode == 0, fits.stderr
    assert re.search(
        r"# GPU 0 .*the trainer needs .*weights 3\.3.*optimizer.*activations.*\n.*vLLM.*cache", fits.stdout
    )
    assert too_large.returncode == 2 and "the weights take 61.0 GiB" in too_large.stderr


@pytest.mark.parametrize("name", SHAPES)
def test_the_adapters_size_is_close_to_pefts(name):
    model = skeleton_of(name)
    size = ModelSize.of(model.config.to_dict(), model.num_parameters())
    adapted = get_peft_model(model, LoraConfig(r=32, target_modules="all-linear"), low_cpu_mem_usage=True)
    assert size.adapter(32) == pytest.approx(adapted.num_parameters(only_trainable=True), rel=0.05)

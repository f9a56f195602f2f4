"""What `--set model=NAME` changes in a bundled recipe, and what it leaves."""

import pytest

from harness_rl.common.errors import InputError
from harness_rl.rollout.records import RunRecord
from harness_rl.trainer.checks import model as checks
from harness_rl.trainer.checks.facts import Facts
from harness_rl.trainer.config.loader import load_recipe
from harness_rl.trainer.config.plan import make_plan
from harness_rl.trainer.policy import load_policy
from support.families import FAMILIES, tiny_family


def chosen(recipe, folder, *settings, earlier=None):
    return make_plan(recipe, [f"model={folder}", *settings], None, earlier).recipe


@pytest.mark.parametrize("name", FAMILIES)
def test_the_choices_pass_the_checks_and_adapt_the_language_model_alone(tmp_path, capsys, name):
    facts = Facts(make_plan("lfm", [f"model={tiny_family(tmp_path, name)}"], None))
    assert "lora.targets=" in capsys.readouterr().err
    assert facts.recipe.context_length == 32_768
    for check in (
        checks.check_configuration,
        checks.check_context,
        checks.check_chat_template,
        checks.check_lora_targets,
    ):
        check(facts)
    trained = {key: each for key, each in load_policy(facts.recipe, tmp_path).named_parameters() if each.requires_grad}
    assert sum(each.numel() for each in trained.values()) == facts.trained_parameters
    assert not [key for key in trained if "vis" in key or "experts" in key]


def test_the_users_own_settings_are_never_replaced(tmp_path):
    folder = tiny_family(tmp_path / "model", "qwen3.5")
    (tmp_path / "base.toml").write_text('extends = "lfm"\ntool_parser = "qwen3_xml"\nlora.targets = ["q_proj"]')
    recipe = chosen(str(tmp_path / "base.toml"), folder, "chat_template=none", "context_length=50000")
    assert (recipe.tool_parser, recipe.chat_template, recipe.context_length) == ("qwen3_xml", None, 50_000)
    assert recipe.lora.targets == ["q_proj"]


@pytest.mark.parametrize(("name", "template"), [("qwen2.5", "starter"), ("llama3", "trl:llama3_2_training")])
def test_the_starter_template_stays_for_a_chatml_model(tmp_path, name, template):
    assert chosen("starter", tiny_family(tmp_path, name)).chat_template == template


def test_lfm2_inherits_no_target_that_its_server_would_ignore(tmp_path):
    folder = tiny_family(tmp_path, "lfm2.5")
    assert chosen("starter", folder).lora.targets == "all-linear"
    assert chosen("starter-gpu", folder).lora.targets == load_recipe("lfm").lora.targets
    assert chosen("lfm-reference", folder).lora.targets == load_recipe("lfm-reference").lora.targets


def test_a_model_without_a_template_keeps_the_recipes_unless_that_is_auto(tmp_path):
    (tiny_family(tmp_path, "llama3") / "chat_template.jinja").unlink()
    recipe = chosen("starter", tmp_path)
    assert (recipe.chat_template, recipe.tool_parser) == ("starter", "hermes")
    with pytest.raises(InputError, match="Name its instruction-tuned model"):
        chosen("own-model", tmp_path)


def test_a_run_goes_on_with_the_choices_that_it_began_with(tmp_path):
    folder = tiny_family(tmp_path, "qwen3")
    before = load_recipe(
        "lfm", [f"model={folder}", "tool_parser=hermes", "lora.targets=q_proj,v_proj", "thinking=true"]
    )
    stored = before.model_dump(mode="json", exclude={"reasoning_parser"})
    earlier = RunRecord(recipe=stored, policy=before.policy, episode=before.episode, tasks={})
    assert chosen("lfm", folder, "thinking=true", earlier=earlier) == before
    assert make_plan(None, [], None, earlier).recipe == before
    with pytest.raises(InputError, match="chat_template was None"):
        chosen("lfm", folder, "thinking=true", "chat_template=trl:qwen3_training", earlier=earlier)


def test_another_model_on_the_hub_has_neither_the_revision_nor_the_pass_rate_of_the_recipes():
    recipe = chosen("lfm", "HuggingFaceTB/SmolLM2-135M-Instruct")
    assert (recipe.revision, recipe.published_pass_rate, recipe.context_length) == (None, None, 8192)
    assert (recipe.chat_template, recipe.tool_parser, recipe.lora.targets) == ("own+tools", "hermes", "all-linear")

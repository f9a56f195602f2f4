"""A training run, from its checks to what to run next."""

from pathlib import Path

from harness_rl.rollout import prepare
from harness_rl.rollout.run_record import list_checkpoints
from harness_rl.rollout.serving import PolicyServer, fetch_model, resolve_engine
from harness_rl.sandbox_prep import TaskSet
from harness_rl.sandbox_prep.errors import InputError
from harness_rl.trainer import hub
from harness_rl.trainer.display import say
from harness_rl.trainer.doctor.trackers import require_trackers
from harness_rl.trainer.libraries import tune_libraries
from harness_rl.trainer.plan import Plan
from harness_rl.trainer.run import Run
from harness_rl.trainer.task_sets import check_playable, load_task_sets


def train(plan: Plan) -> None:
    server = policy_server(plan)
    with checked_run(plan, server.engine) as run, hub.uploading(run):
        try:
            if run.step < plan.recipe.steps:
                server.start()
                from harness_rl.trainer.grpo import reinforce

                _save_start_policy(run)
                with run.phase("server_start"):
                    server.wait()
                    server.check_tool_call()
                with run.phase("rl"):
                    reinforce(run, server)
        finally:
            server.stop()
        run.finish()
    say(run.what_next())


def warm_start(plan: Plan) -> None:
    """The first part of `train` alone. It needs no policy server."""
    if list_checkpoints(plan.folder):
        raise InputError(f"{plan.folder} has its start policy already; use a new --out, or `trainer --out` to go on")
    with checked_run(plan, resolve_engine(plan.recipe.policy)) as run, hub.uploading(run):
        _save_start_policy(run)
    say(run.what_next())


def checked_run(plan: Plan, engine: str) -> Run:
    """Whatever can be refused is refused here, cheapest first, before the run has a folder."""
    recipe = plan.recipe
    require_trackers(recipe.report_to)
    tune_libraries(engine)
    hub.check_destination(recipe, plan.folder, plan.fetch_from)
    tasks = load_task_sets(plan)
    check_can_play(plan, tasks["train"])
    model = fetch_model(plan.policy)
    if plan.fetch_from:
        hub.fetch_run(plan.fetch_from, plan.folder)
    return Run(plan, tasks, model)


def check_can_play(plan: Plan, training: TaskSet) -> None:
    """The tasks, the model and each harness. The doctor makes the same checks as a run."""
    check_playable(training, plan.recipe.sandbox)
    check_model(plan)
    for settings in plan.recipe.episodes:
        prepare(settings)


def _save_start_policy(run: Run) -> None:
    from harness_rl.trainer.warm_start.start_policy import make_start_policy

    if not run.checkpoints.steps():
        with run.phase("warm_start"):
            make_start_policy(run)


def policy_server(plan: Plan) -> PolicyServer:
    recipe = plan.recipe
    return PolicyServer(
        plan.policy,
        log=plan.folder / "logs" / "server.log",
        sync=plan.sync,
        lora_rank=recipe.lora.rank if recipe.lora else 1,
        max_adapters=recipe.max_staleness + 2,
        gpus=plan.server_gpus,
        gpu_memory_share=plan.server_memory_share,
        tensor_parallel=recipe.server.tensor_parallel,
        port=recipe.server.port,
        url=recipe.server.url,
    )


def check_model(plan: Plan) -> None:
    """Needs only the model's configuration, so a mistake costs no download of weights."""
    folder = fetch_model(plan.recipe.policy, weights=False)
    from harness_rl.trainer.policy import check_lora_targets, check_start_adapter, skeleton

    model = skeleton(folder)
    if plan.recipe.lora:
        check_lora_targets(model, plan.recipe.lora)
        if plan.recipe.start_from and not list_checkpoints(plan.folder) and not plan.fetch_from:
            check_start_adapter(model, plan.recipe.lora, Path(plan.recipe.start_from))
    longest = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if longest and plan.recipe.context_length > longest:
        raise InputError(f"context_length: {plan.recipe.context_length} is more than this model's {longest}")

import time

import pytest
import torch
from peft import LoraConfig, get_peft_model
from trl import AsyncGRPOTrainer

from harness_rl.common.errors import InputError
from harness_rl.trainer.step import FastStep, load_model
from harness_rl.trainer.sync import CheckedSync, ServerUnreachableError, SyncError, SyncOptions, merged, nccl
from harness_rl.trainer.sync.client import ServerClient
from support import models, rows
from support.stand_in import StandIn


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return models.tiny_lfm2(tmp_path_factory.mktemp("lfm2"))


@pytest.fixture
def start(base, tmp_path, monkeypatch):
    """Gives a trainer and its server. A queue stands in for NCCL; the `vllm` tests use vLLM's own transfer."""
    servers = []

    class QueueChannel:
        def __init__(self, client):
            self.client = client

        def send(self, manifest, tensors):
            nccl.both_ends(
                lambda: servers[-1].inbox.put(list(tensors)),
                lambda: self.client.call("POST", "/update_weights", {"update_info": manifest}),
                self.client.timeout,
            )

        def close(self): ...

    def serve(dtype=torch.float32, **settings):
        servers.append(StandIn(load_model(base, dtype=dtype, device="cpu"), **settings))
        return servers[-1]

    def start(*, adapters=False, dtype=torch.float32, rank=4, server=None, options=None, unique=False, **settings):
        class Trainer(FastStep, CheckedSync, AsyncGRPOTrainer):
            sync_options = SyncOptions(**options or {})
            unique_names = unique

        server = server or serve(dtype, adapters=adapters)
        model = load_model(base, dtype=dtype, device="cpu")
        if rank:
            torch.manual_seed(0)
            model = get_peft_model(model, LoraConfig(r=rank, target_modules="all-linear", task_type="CAUSAL_LM"))

        settings = {"learning_rate": 1e-3, "vllm_server_base_url": server.url} | settings
        return rows.build_trainer(
            Trainer, model, models.tiny_tokenizer(), tmp_path, rows.plausible_forest, **settings
        ), server

    start.serve = serve
    monkeypatch.setattr(merged, "NcclChannel", QueueChannel)
    yield start
    for server in servers:
        server.close()


def logged(trainer, name):
    return [entry[name] for entry in trainer.state.log_history if name in entry]


@pytest.mark.parametrize("settings", [{"adapters": True}, {}, {"rank": 3}, {"rank": None}], ids=str)
def test_the_server_follows_training(start, settings):
    trainer, server = start(**settings, max_steps=3, options={"check_every": 1})
    before = server.completions("base", list(range(9)))
    trainer.train()

    assert trainer.model_version == trainer.rollout_worker.model_version == 4
    assert server.completions(server.models()["data"][-1]["id"], list(range(9))) != before
    assert len(logged(trainer, "sync/probe_diff")) == 3
    assert max(logged(trainer, "sync/probe_diff")) < 1e-4
    assert logged(trainer, "sync/kept_share") == pytest.approx([1, 1, 1], abs=1e-3)


@pytest.mark.parametrize("rank", [4, None])
def test_a_small_update_survives_only_stochastic_rounding(start, rank):
    shares = {}
    for rounding in ("stochastic", "nearest"):
        trainer, _ = start(dtype=torch.bfloat16, rank=rank, learning_rate=1e-5, options={"rounding": rounding})
        trainer.train()
        shares[rounding] = logged(trainer, "sync/kept_share")[-1]
    assert shares["stochastic"] == pytest.approx(1, abs=0.25)
    assert shares["nearest"] < 0.3


def test_a_hundred_syncs_leave_the_base_bit_identical(start):
    trainer, _ = start(dtype=torch.bfloat16, options={"check_every": 1000})
    frozen = {name: tensor.clone() for name, tensor in trainer.model.named_parameters() if not tensor.requires_grad}
    trainer.train()
    for _ in range(100):
        trainer._sync_weight()
    for name, tensor in frozen.items():
        assert torch.equal(trainer.model.get_parameter(name).view(torch.int16), tensor.view(torch.int16))


@pytest.mark.parametrize(("rate", "message"), [(1e-2, "log-probabilities"), (1e-6, "did not move")])
def test_a_server_that_keeps_its_first_weights_stops_the_run(start, rate, message):
    trainer, server = start(learning_rate=rate)
    server.load_weights = lambda pairs: None
    with pytest.raises(SyncError, match=message):
        trainer.train()
    assert trainer.state.global_step == 1
    assert server.paused


def test_one_stuck_layer_is_named(start):
    trainer, server = start(learning_rate=1e-6)
    load = server.load_weights
    server.load_weights = lambda pairs: load([pair for pair in pairs if ".layers.2." not in pair[0]])
    with pytest.raises(SyncError, match=r"model\.layers\.2\."):
        trainer.train()


def test_a_server_with_another_base_model_is_refused(start):
    trainer, server = start(adapters=True)
    server.model.model.embedding_norm.weight.mul_(1.1)
    with pytest.raises(SyncError, match="same model and revision"):
        trainer.train()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("module", ["feed_forward.w3", "self_attn.k_proj", "conv.out_proj"])
def test_an_adapter_that_the_server_partly_skips_is_refused_before_training(start, dtype, module):
    trainer, server = start(adapters=True, dtype=dtype)
    server.skipped_modules = [module]
    with pytest.raises(SyncError, match=f"apply it to {module} as"):
        trainer.train()
    assert trainer.state.global_step == 0
    assert not any(tensor.any() for name, tensor in trainer.model.named_parameters() if "lora_B" in name)


@pytest.mark.parametrize("route", ["/start_weight_update", "/update_weights", "/finish_weight_update"])
def test_a_server_that_never_answers_meets_a_deadline_and_stays_paused(start, route):
    trainer, server = start(options={"timeout": 0.5})
    server.faults[route] = server.hang
    began = time.monotonic()
    with pytest.raises(SyncError, match=f"did not answer {route} within 0.5 s") as caught:
        trainer.train()
    assert time.monotonic() - began < 20
    assert caught.value.exit_code == 1
    assert server.paused


def test_a_failed_update_gives_the_servers_error_and_stays_paused(start):
    trainer, server = start()
    server.faults["/update_weights"] = server.refuse
    with pytest.raises(SyncError, match="no room for the buffer"):
        trainer.train()
    assert server.paused


def test_a_sender_that_fails_or_hangs_does_not_hold_the_run():
    with pytest.raises(SyncError, match="ZeroDivisionError"):
        nccl.both_ends(lambda: 1 / 0, lambda: time.sleep(30), 60)
    with pytest.raises(SyncError, match="did not finish"):
        nccl.both_ends(lambda: time.sleep(30), lambda: None, 0.1)


@pytest.mark.parametrize(("free", "merges_while_paused"), [(2**40, False), (0, True)])
def test_the_merge_precedes_the_pause_when_memory_allows(start, monkeypatch, free, merges_while_paused):
    trainer, server = start()
    seen, note = set(), merged.UpdateMeter.note
    monkeypatch.setattr(merged, "free_bytes", lambda device: free)
    monkeypatch.setattr(merged.UpdateMeter, "note", lambda *args: seen.add(server.paused) or note(*args))
    trainer.train()
    assert seen == {merges_while_paused}


@pytest.mark.parametrize("adapters", [True, False])
def test_a_version_is_announced_only_when_no_request_can_meet_older_weights(start, adapters):
    trainer, server = start(adapters=adapters)
    safe = []
    trainer.rollout_worker.update_model_version = lambda version: safe.append(
        f"trl-policy-v{version}" in server.adapters if adapters else server.paused
    )
    trainer.train()
    assert safe == [True] * 3


@pytest.mark.parametrize("adapters", [True, False])
def test_a_restarted_server_gets_the_same_weights_under_the_same_version(start, adapters):
    trainer, server = start(adapters=adapters)
    trainer.train()
    names = {card["id"] for card in server.models()["data"]}
    answers = {name: server.completions(name, list(range(9))) for name in names}
    server.close()
    with pytest.raises(ServerUnreachableError):
        trainer._sync_weight()

    restarted = start.serve(adapters=adapters, port=server.port)
    trainer.resend_weights()
    assert trainer.model_version == 3
    assert {name: restarted.completions(name, list(range(9))) for name in names} == answers
    trainer._sync_weight()
    assert trainer.model_version == 4


def test_old_adapters_are_dropped_and_a_second_run_can_reuse_the_server(start, tmp_path):
    trainer, server = start(adapters=True, max_steps=4, max_staleness=1)
    trainer.train()
    assert list(server.adapters) == ["trl-policy-v4", "trl-policy-v5"]
    assert sorted(path.name[-2:] for path in (tmp_path / ".vllm_lora").iterdir()) == ["v3", "v4", "v5"]
    start(server=server, max_steps=3, max_staleness=0)[0].train()
    assert list(server.adapters) == ["trl-policy-v4"]


def test_runs_that_share_a_server_leave_each_other_alone(start, monkeypatch):
    first, server = start(adapters=True, unique=True)
    first.train()
    answers = {name: server.completions(name, list(range(9))) for name in server.adapters}
    monkeypatch.setattr(ServerClient, "pause", lambda *_, **__: pytest.fail("the other run was paused"))
    start(server=server, unique=True, learning_rate=1e-2)[0].train()
    assert len(server.adapters) == 2 * len(answers)
    assert {name: server.completions(name, list(range(9))) for name in answers} == answers


def test_full_fine_tuning_needs_a_server_that_takes_weights(start):
    with pytest.raises(InputError, match="--weight-transfer-config"):
        start(adapters=True, rank=None)[0].train()


@pytest.mark.parametrize("bad", [{"rounding": "up"}, {"check_every": 0}, {"timeout": float("nan")}, {"tolerance": -1}])
def test_bad_options_are_named(bad):
    with pytest.raises(InputError, match=next(iter(bad))):
        SyncOptions(**bad)

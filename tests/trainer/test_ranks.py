"""Two ranks with a row each must learn what one rank learns from both rows."""

import itertools
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from trl import AsyncGRPOTrainer

from harness_rl.trainer.ranks import joining
from harness_rl.trainer.step import FastStep, load_model
from support import models, rows

ON_A_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]


class Trainer(rows.NoServer, FastStep, AsyncGRPOTrainer):
    pass


def train(folder, device, rank, world):
    random, groups = np.random.default_rng(0), itertools.count()

    def one_row(version):
        """Rows differ in their trained tokens, so a mean of the ranks' means would be wrong."""
        ids, trained = random.integers(6, 250, 40), np.arange(40) >= random.integers(2, 38)
        options = {"advantage": random.normal(), "version": version, "group": next(groups), "log_probs": [-5.5] * 40}
        return [rows.sample(ids, trained, **options)]

    recipe = SimpleNamespace(trainer_gpus=world, stall_minutes=1)
    settings = {"token_budget": 40, "gradient_accumulation_steps": 2 // world, "ddp_find_unused_parameters": False}
    settings |= {"optim": "sgd", "learning_rate": 0.01, "max_grad_norm": 0}  # Adam would hide a wrong scale
    with joining(SimpleNamespace(recipe=recipe, scratch=folder), rank):
        if world > torch.cuda.device_count() == 1:
            os.environ["LOCAL_RANK"] = "0"
        model = load_model(folder / "model", dtype=torch.float32, device=device)
        torch.manual_seed(0)
        model = get_peft_model(model, LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM"))
        trainer = rows.build_trainer(Trainer, model, models.tiny_tokenizer(), folder, one_row, **settings)
    trainer.train()
    learned = torch.cat([p.detach().flatten().cpu() for name, p in model.named_parameters() if "lora_B" in name])
    torch.save(learned, folder / f"{rank}-of-{world}.pt")
    return type(trainer.packed_pass).__name__


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=ON_A_GPU)])
def test_two_ranks_equal_one(tmp_path, device):
    models.tiny_lfm2(tmp_path / "model")
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    if device == "cpu":
        variables["CUDA_VISIBLE_DEVICES"] = ""
    ranks = [subprocess.Popen([sys.executable, __file__, tmp_path, device, rank], env=variables) for rank in "01"]
    try:
        assert train(tmp_path, device, 0, 1) == ("GeneralPass" if device == "cpu" else "Lfm2Pass")
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    alone, first, second = (torch.load(tmp_path / f"{name}.pt") for name in ("0-of-1", "0-of-2", "1-of-2"))
    assert torch.equal(first, second)
    assert (first - alone).norm() < (1e-4 if device == "cpu" else 0.02) * alone.norm()


if __name__ == "__main__":
    if torch.cuda.device_count() == 1:  # NCCL refuses two ranks on one GPU of one host
        os.environ.update(NCCL_HOSTID=sys.argv[3], NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
        torch.cuda.set_device = lambda _: None
    train(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]), 2)

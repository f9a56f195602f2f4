"""Unsloth's arms of `step.py`. It needs an older TRL, so they run in another Python, which this file is a script for.

As in its GRPO trainer, a shared prompt goes through its prefix grouper, and rows without one are a padded batch.
"""

import os
import pickle
import socket
import subprocess
import sys
import time
from multiprocessing.connection import Connection
from types import SimpleNamespace

ENVIRONMENT = {
    "UNSLOTH_DISABLE_STATISTICS": "1",
    "UNSLOTH_AUTO_INSTALL": "0",
    "UNSLOTH_RETURN_HIDDEN_STATES": "1",
    "HF_HUB_OFFLINE": "1",
}


class Remote:
    """An `Arm` in the other Python. Errors are raised here."""

    def __init__(self, python, folder):
        ours, theirs = socket.socketpair()
        with theirs:
            command = [python, __file__, str(theirs.fileno())]
            options = {"cwd": folder, "env": os.environ | ENVIRONMENT, "stdout": subprocess.DEVNULL}
            self._process = subprocess.Popen(command, pass_fds=[theirs.fileno()], **options)
        self._link = Connection(ours.detach())

    def __getattr__(self, method):
        def call(*arguments):
            self._link.send_bytes(pickle.dumps((method, arguments)))
            if isinstance(result := pickle.loads(self._link.recv_bytes()), Exception):
                raise result
            return result

        return call

    def one_pass(self, samples):
        plain = [(item.input_ids.tolist(), item.completion_mask.tolist(), item.advantage) for item in samples]
        return self.forward_and_backward(plain)

    def close(self):
        self._process.kill()
        self._process.wait()
        self._link.close()


class Arm:
    def load(self, rank, adapter, checkpointing, gib):
        torch.cuda.set_per_process_memory_fraction(min(1.0, gib * 2**30 / torch.cuda.mem_get_info()[1]))
        self._checkpointing = checkpointing
        options = {"use_gradient_checkpointing": checkpointing and "unsloth", "max_seq_length": 32_768}
        model, _ = FastLanguageModel.from_pretrained("model", dtype=torch.bfloat16, load_in_4bit=False, **options)
        self._model = FastLanguageModel.get_peft_model(model, r=rank, lora_alpha=64, **options).train()
        for name, parameter in self._model.named_parameters():
            if parameter.requires_grad:
                parameter.data.copy_(adapter[name])

    def forward_and_backward(self, samples):
        model, sequences = self._model, [ids for ids, _, _ in samples]
        shared = len(os.path.commonprefix(sequences))  # noqa: RUF071
        inputs, places = (grouped if shared else padded)(sequences, shared)
        scored = [
            (place[at - 1], ids[at], advantage)
            for (ids, trained, advantage), place in zip(samples, places, strict=True)
            for at in range(1, len(ids))
            if trained[at]
        ]
        before, targets, advantages = (torch.tensor(column, device="cuda") for column in zip(*scored, strict=True))
        model.zero_grad()
        torch.cuda.synchronize()
        start = time.perf_counter()
        with torch.autocast("cuda", torch.bfloat16):
            hidden = model(**inputs, use_cache=False).logits.flatten(0, 1)[before]
            head = model.get_output_embeddings().weight
            log_probs = chunked_hidden_states_selective_log_softmax(hidden[None], head, targets[None])[0]
        (-advantages * (log_probs + 11.5).exp()).mean().backward()
        torch.cuda.synchronize()
        seconds, tokens = time.perf_counter() - start, shared + sum(len(ids) - shared for ids in sequences)
        return SimpleNamespace(tokens=tokens, seconds=seconds, log_probs=log_probs.detach().cpu())

    def gradients(self):
        return {name: p.grad[:256].flatten().cpu() for name, p in self._model.named_parameters() if p.requires_grad}

    def reset(self):
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()

    def costs(self):
        return torch.cuda.max_memory_allocated() / 2**30, self._checkpointing


def grouped(sequences, shared):
    """The model's inputs, and where each token of each sequence lies in its flattened output."""
    ids, positions, places = sequences[0][:shared], list(range(shared)), []
    for sequence in sequences:
        places.append([*range(shared), *range(len(ids), len(ids) + len(sequence) - shared)])
        ids, positions = ids + sequence[shared:], [*positions, *range(shared, len(sequence))]
    lengths = [len(sequence) - shared for sequence in sequences]
    inputs = {"input_ids": torch.tensor([ids]).cuda(), "position_ids": torch.tensor([positions]).cuda()}
    segments, _ = build_seg_info_multigroup([(shared, lengths)], inputs["input_ids"].device)
    return inputs | {"prefix_seg_info": segments}, places


def padded(sequences, _):
    width = max(map(len, sequences))
    ids = torch.tensor([sequence + [0] * (width - len(sequence)) for sequence in sequences])
    return {"input_ids": ids.cuda()}, [range(row * width, (row + 1) * width) for row in range(len(sequences))]


if __name__ == "__main__":
    import traceback

    from unsloth import FastLanguageModel  # isort: skip  (it must come before the libraries that it patches)
    import torch
    from unsloth.utils.prefix_grouper_kernel import build_seg_info_multigroup
    from unsloth_zoo.rl_replacements import chunked_hidden_states_selective_log_softmax

    link, arm = Connection(int(sys.argv[1])), Arm()
    while True:
        method, arguments = pickle.loads(link.recv_bytes())
        try:
            result = getattr(arm, method)(*arguments)
        except torch.OutOfMemoryError:
            result = torch.OutOfMemoryError()
        except Exception:
            result = RuntimeError(traceback.format_exc(limit=-4))
        link.send_bytes(pickle.dumps(result))

"""The served model: its tokenizer, its adapters and its engine."""

import asyncio
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from harness_rl.rollout.serving import wire
from harness_rl.rollout.serving.chat import render_prompt
from harness_rl.rollout.serving.cpu.adapters import Adapter, linear_shapes, read_adapter
from harness_rl.rollout.serving.cpu.backend import Backend, GeneralBackend
from harness_rl.rollout.serving.cpu.engine import Engine, Sequence
from harness_rl.rollout.serving.cpu.llama import LlamaBackend, is_plain_llama
from harness_rl.rollout.serving.cpu.requests import ChatRequest, CompletionRequest, Conversation, LoadRequest
from harness_rl.rollout.serving.launch import ServerSpec
from harness_rl.rollout.serving.vllm_parsers import ReplyReader
from harness_rl.rollout.serving.wire import Json, RequestError


def load_backend(folder: Path, dtype: str) -> tuple[Any, Backend]:
    fast = dtype == "float32" and is_plain_llama(AutoConfig.from_pretrained(folder))
    # The fast path computes in float32 from weights of whatever width they were saved in.
    # By default transformers needs the `kernels` package, which may fetch code from the Hub.
    precision = "auto" if fast else getattr(torch, dtype)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=precision, use_kernels=False)
    model.requires_grad_(False)
    return model, LlamaBackend(model) if fast else GeneralBackend(model)


class Policy:
    def __init__(self, spec: ServerSpec) -> None:
        self.spec = spec
        self.settings = spec.policy
        self.tokenizer = AutoTokenizer.from_pretrained(spec.folder)
        self._reader = ReplyReader(self.settings, self.tokenizer)
        self.adapters: dict[str, Adapter] = {}
        self._template = spec.template.read_text(encoding="utf-8") if spec.template else None
        model, backend = load_backend(spec.folder, self.settings.dtype)
        self._shortened = type(model.config) is not type(AutoConfig.from_pretrained(spec.folder))
        longest = getattr(model.config, "max_position_embeddings", None)
        if longest and self.settings.context_length > longest:
            raise SystemExit(
                f"context_length is {self.settings.context_length}, and the model takes {longest} at most."
            )
        self.engine = Engine(backend)
        self._shapes = linear_shapes(model)
        self._vocabulary = model.get_input_embeddings().num_embeddings
        ends = model.generation_config.eos_token_id
        self._end_tokens = {self.tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])} - {None}

    async def load_adapter(self, request: LoadRequest) -> None:
        name = request.lora_name
        if name == self.settings.model or (name in self.adapters and not request.load_inplace):
            raise RequestError(f"The name '{name}' has already been loaded. Unload it first, or use another name.")
        self.adapters[name] = await asyncio.to_thread(
            read_adapter, request.lora_path, self._shapes, self.spec.lora_rank, shortened=self._shortened
        )

    def render(self, request: Conversation) -> list[int]:
        try:
            return render_prompt(
                self.tokenizer,
                self._template,
                request.messages,
                request.tools,
                self.settings.thinking,
                add_generation_prompt=request.add_generation_prompt,
                variables=request.chat_template_kwargs,
            )
        except Exception as error:  # A template can raise anything.
            raise RequestError(f"The messages cannot be rendered: {type(error).__name__}: {error}") from error

    async def chat(self, request: ChatRequest) -> Json:
        return self.chat_reply(request, await self.sample(self.chat_sequence(request)))

    def chat_sequence(self, request: ChatRequest) -> Sequence:
        given = request.kv_transfer_params and request.kv_transfer_params.prompt_token_ids
        return self._sequence(request, given or self.render(request), request.top_logprobs, None)

    def chat_reply(self, request: ChatRequest, seq: Sequence) -> Json:
        text = self.text(seq, keep_special=request.parsed or self.settings.reasoning_parser is not None)
        reasoning, content, calls = self._reader.read(text, request.tools if request.parsed else None)
        return wire.chat_body(
            request.model or self.settings.model,
            seq.prompt,
            seq.sampled,
            content,
            calls,
            "length" if not seq.stopped else "tool_calls" if calls else "stop",
            logprobs=bool(request.logprobs) and request.top_logprobs is not None,
            token_ids=bool(request.return_token_ids),
            cached=seq.cached,
            reasoning=reasoning,
        )

    async def complete(self, request: CompletionRequest) -> Json:
        prompt = self.tokenizer.encode(request.prompt) if isinstance(request.prompt, str) else request.prompt
        seq = await self.sample(self._sequence(request, prompt, request.logprobs, request.prompt_logprobs))
        return wire.completion_body(
            request.model or self.settings.model,
            seq.prompt,
            seq.sampled,
            self.text(seq, keep_special=False),
            "stop" if seq.stopped else "length",
            logprobs=request.logprobs is not None,
            token_ids=bool(request.return_token_ids),
            scored_prompt=None if request.prompt_logprobs is None else seq.scored,
            cached=seq.cached,
        )

    def _sequence(
        self, request: ChatRequest | CompletionRequest, prompt: list[int], top: int | None, scored: int | None
    ) -> Sequence:
        name = request.model or self.settings.model
        if name != self.settings.model and name not in self.adapters:
            raise wire.unknown_model(name)
        if not prompt or max(prompt) >= self._vocabulary:
            raise RequestError(f"The prompt must have at least one token, and only ids below {self._vocabulary}.")
        sampling = request.sampling(len(prompt), self.settings.context_length, self._end_tokens, top, scored)
        return Sequence(prompt, sampling, self.adapters.get(name), request.cache_salt)

    async def sample(self, seq: Sequence) -> Sequence:
        try:
            await asyncio.wrap_future(self.engine.submit(seq))
        except Exception as error:
            raise RequestError(f"Generation failed: {error}", 500) from error
        return seq

    def text(self, seq: Sequence, keep_special: bool) -> str:
        """What has been sampled so far."""
        tokens = [token.id for token in list(seq.sampled) if token.id not in seq.sampling.stop_tokens]
        return str(self.tokenizer.decode(tokens, skip_special_tokens=not keep_special))

"""Sends `verify`'s requests to a running engine, and gathers its answers and its blocks' records."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from shutil import disk_usage
from typing import Any
from unittest import mock

import torch
from vllm import PoolingParams, SamplingParams

from vllm_attn_plugin.blocks.answers import Answer
from vllm_attn_plugin.blocks.record import Record
from vllm_attn_plugin.cli.verify import media, recorder
from vllm_attn_plugin.cli.verify.model_inputs import Input
from vllm_attn_plugin.engine.state import forecast_of

MOST_BYTES = 16 * 2**30  # of one request's record. A request that would need more records only some blocks
_CHUNK = 128
_TASKS = ("classify", "embed", "token_classify", "token_embed")


@dataclass
class Served:
    given: Input
    share: float  # of the text blocks that were recorded
    record: Record | None = None
    answer: Answer | None = None
    error: Exception | None = None  # of the engine
    media_error: Exception | None = None  # of the reference's processor

    @property
    def has_failed(self) -> bool:
        """Whether the engine broke down, as opposed to rejecting the request."""
        name = type(self.error).__name__
        is_rejected = isinstance(self.error, ValueError) or "Validation" in name or "PromptUpdate" in name
        return self.error is not None and not is_rejected


class RequestRun:
    """The engine core must be in this process."""

    def __init__(self, llm: Any, folder: Path) -> None:
        self.llm, self.folder, self.config = llm, folder, llm.llm_engine.vllm_config
        self.model = self.config.model_config
        self.scheduler = llm.llm_engine.engine_core.engine_core.scheduler
        compilation = self.config.compilation_config
        self.has_graphs = not self.model.enforce_eager and bool(
            compilation.mode or compilation.cudagraph_mode
        )
        self._folders: list[Path] = []

    def outcomes(self, inputs: list[Input]) -> list[Served]:
        """One for each input, up to the first that the engine fails on: it would never end another."""
        outcomes = []
        for given in inputs:
            outcomes.append(self._recorded(given))
            if outcomes[-1].has_failed:
                return outcomes
        # Blocks are recorded without graphs, so the answers that are served need a run of their own.
        for outcome in outcomes if self.has_graphs else ():
            if outcome.answer and outcome.record:
                try:
                    with self._scheduling(outcome.given):
                        served = self._answer(outcome.given, self._ask(outcome.given))
                    outcome.answer = replace(served, states=outcome.answer.states)
                except Exception as error:
                    outcome.error = error
                    break
        return outcomes

    def _recorded(self, given: Input) -> Served:
        outcome, earlier = Served(given, self._share(given)), self._folders[-1] if given.follows else None
        self._folders.append(folder := self.folder / str(len(self._folders)))
        folder.mkdir()
        try:
            with self._scheduling(given):
                self.llm.collective_rpc(recorder.start, args=(folder, earlier, outcome.share))
                try:
                    output = self._ask(given)
                finally:
                    ranks = self.llm.collective_rpc(recorder.finish)
        except Exception as error:  # whatever stops the engine is a finding
            outcome.error = error
            return outcome
        steps, blocks = ranks[0][0], [block for _, own in ranks for block in own]
        states = next((each.files.get("output") for each in blocks if each.name == recorder.POOLED), None)
        blocks = [block for block in blocks if block.name != recorder.POOLED]
        try:
            outcome.answer = replace(self._answer(given, output), states=states)
        except Exception as error:  # a model's processor may raise anything
            outcome.media_error = error
            return outcome
        outcome.record = Record(
            given.topic, len(output.prompt_token_ids), steps, blocks, outcome.answer.inputs
        )
        return outcome

    @contextmanager
    def _scheduling(self, given: Input) -> Iterator[None]:
        if not given.follows:
            self.llm.reset_prefix_cache()
            self._hand_out_highest_blocks()
        if given.media or given.is_users:  # a tower does not run again on what it has seen
            self.llm.llm_engine.reset_encoder_cache()
        with ExitStack() as stack:
            if given.in_chunks and self.config.scheduler_config.enable_chunked_prefill:
                budget = min(
                    self.scheduler.max_num_scheduled_tokens, max(_CHUNK, self.config.cache_config.block_size)
                )
                stack.enter_context(mock.patch.object(self.scheduler, "max_num_scheduled_tokens", budget))
            yield

    def _hand_out_highest_blocks(self) -> None:
        """Offsets overflow only in the highest blocks, which a fresh engine would use last."""
        queue = self.scheduler.kv_cache_manager.block_pool.free_block_queue
        blocks = queue.popleft_n(queue.num_free_blocks)
        queue.append_n(sorted(blocks, key=lambda block: -block.block_id))

    def _share(self, given: Input) -> float:
        tokens = given.prompt.get("prompt_token_ids", ()) if isinstance(given.prompt, dict) else ()
        size = 2 * len(tokens) * self.model.get_hidden_size() * self.model.dtype.itemsize
        room = min(MOST_BYTES, disk_usage(self.folder).free // 4)
        return min(room / max(size * self.model.get_total_num_hidden_layers(), 1), 1.0)

    def _ask(self, given: Input) -> Any:
        options = {
            name: dict(each) if isinstance(each, dict) else each for name, each in given.options.items()
        }
        if given.call == "score":
            raw = PoolingParams(use_activation=False)
            return self.llm.score(*given.prompt, pooling_params=raw, use_tqdm=False, **options)[0]
        if self.model.runner_type == "generate":
            greedy = SamplingParams(
                temperature=0, max_tokens=given.answer_tokens, ignore_eos=True, logprobs=4, detokenize=False
            )
            send = self.llm.chat if given.call == "chat" else self.llm.generate
            return send(given.prompt, greedy, use_tqdm=False, **options)[0]
        prompt = given.prompt
        if given.call == "chat":
            prompt, options = (
                self.llm._preprocess_chat([prompt], **{"add_generation_prompt": False} | options)[0],
                {},
            )
        raw = PoolingParams(use_activation=False if "classify" in self._task else None)
        return self.llm.encode(prompt, raw, pooling_task=self._task, use_tqdm=False, **options)[0]

    @property
    def _task(self) -> str:
        supported = self.llm.supported_tasks
        return next(
            task for task in (self.model.pooler_config.task, *_TASKS, *supported) if task in supported
        )

    def _answer(self, given: Input, output: Any) -> Answer:
        prompt = list(output.prompt_token_ids)
        if self.model.runner_type != "generate":
            values = output.outputs.score if given.call == "score" else output.outputs.data
            inputs = self._inputs(given, prompt, len(prompt))
            task = "classify" if given.call == "score" else self._task
            return Answer(given.topic, task, inputs, torch.as_tensor(values).float().cpu())
        steps = [list(step.items())[:4] for step in output.outputs[0].logprobs]
        return Answer(
            given.topic,
            "generate",
            self._inputs(given, [*prompt, *output.outputs[0].token_ids[:-1]], len(prompt)),
            torch.tensor([[entry.logprob for _, entry in step] for step in steps]),
            torch.tensor([[token for token, _ in step] for step in steps]),
        )

    def _inputs(self, given: Input, tokens: list[int], prompt_length: int) -> dict[str, torch.Tensor]:
        """What the reference is given for `tokens`."""
        inputs, items = {"input_ids": torch.tensor([tokens])}, given.media
        if given.call == "chat" and self.model.is_multimodal_model:
            items = media.in_conversation(self.model, given.prompt)
        if items:
            inputs |= media.reference_inputs(
                self.model, items, tokens, given.options.get("mm_processor_kwargs", {})
            )
        reading = forecast_of(self.config).reading
        if reading.prompt_type is not None:
            is_prompt = torch.arange(len(tokens))[None] < prompt_length
            inputs["token_type_ids"] = torch.where(is_prompt, reading.prompt_type, 1 - reading.prompt_type)
        elif given.call == "score" and getattr(self.model.hf_config, "type_vocab_size", 0) > 1:
            separator = tokens.index(self.llm.get_tokenizer().sep_token_id)
            inputs["token_type_ids"] = (torch.arange(len(tokens))[None] > separator).long()
        return inputs

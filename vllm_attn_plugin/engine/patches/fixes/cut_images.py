"""A request fails, alone, if a scheduler ends one of its prefill chunks inside an image."""

from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from vllm_attn_plugin import settings
from vllm_attn_plugin.engine.log import logger
from vllm_attn_plugin.engine.spans import has_spans
from vllm_attn_plugin.patching.patch import Patch
from vllm_attn_plugin.patching.wrapping import member, own_class, wrap


class _Guard:
    """Fails each request whose image is cut. It wraps the scheduler's instance, so it covers subclasses."""

    def __init__(self, scheduler: Any) -> None:
        self.scheduler = scheduler
        self.failed: list[Any] = []  # requests whose clients have not been told yet
        self._schedule, scheduler.schedule = member(scheduler, "schedule"), self.schedule
        self._update, scheduler.update_from_output = member(scheduler, "update_from_output"), self.update

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        step = self._schedule(*args, **kwargs)
        scheduled = [
            (self.scheduler.requests[name], rows) for name, rows in step.num_scheduled_tokens.items()
        ]
        # By now, a request's computed tokens include this step's.
        cut = {
            image for request, _ in scheduled for image in _images_at(request, request.num_computed_tokens)
        }
        for request, rows in scheduled if cut else ():
            # A request that starts inside a cut image fails too: it has got wrong keys from the prefix cache.
            ends = (request.num_computed_tokens - rows, request.num_computed_tokens)
            if any(image in cut for position in ends for image in _images_at(request, position)):
                self._fail(request)
        return step

    def update(self, *args: Any, **kwargs: Any) -> dict[int, Any]:
        from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason

        outputs = self._update(*args, **kwargs)
        while self.failed:
            request = self.failed.pop()
            output = EngineCoreOutput(request.request_id, [], finish_reason=FinishReason.ERROR)
            batch = outputs.setdefault(request.client_index, EngineCoreOutputs())
            batch.outputs.append(output)
            if (packed := getattr(batch, "packed_logprobs", None)) is not None:  # one entry for each output
                packed.cu_num_generated_tokens.append(len(packed.logprobs))
        return outputs

    def _fail(self, request: Any) -> None:
        from vllm.v1.request import RequestStatus

        logger.error(
            "vllm-attn-plugin: request %s fails. A prefill chunk ended inside an image, whose first tokens "
            "would miss its last. Use vLLM's own scheduler, or pass --no-enable-chunked-prefill.",
            request.request_id,
        )
        cache = self.scheduler.kv_cache_manager
        cache.evict_blocks({block for group in cache.get_block_ids(request.request_id) for block in group})
        self.scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_ERROR)
        self.failed.append(request)


def _images_at(request: Any, position: int) -> Iterator[str]:
    """The identifiers of the images and videos whose span `position` cuts. Each video frame is a span."""
    for item in request.mm_features if position < request.num_prompt_tokens else ():
        place = item.mm_position
        if item.modality != "audio" and place.offset < position < place.offset + place.length:
            spans = place.extract_embeds_range()
            spans = spans if item.modality == "video" or not spans else [(spans[0][0], spans[-1][1])]
            if any(first < position <= last for first, last in spans):
                yield item.identifier


def _guard(init: Callable[..., None], scheduler: Any, *args: Any, **kwargs: Any) -> None:
    init(scheduler, *args, **kwargs)
    if has_spans(scheduler.vllm_config) and not settings.skips("whole_images"):
        _Guard(scheduler)


def _edit(module: ModuleType) -> None:
    wrap(own_class(module, "Scheduler"), "__init__", _guard)


PATCH = Patch(
    "cut_images",
    purpose="A request fails if a scheduler cuts one of its images in two. Other requests go on",
    reason="A scheduler other than vLLM's may end a prefill chunk inside an image, whose first tokens then "
    "never see its last",
    scope="Models with image spans, under any subclass of vLLM's scheduler",
    exit="Once vLLM checks what a scheduler hands it",
    edits={"vllm.v1.core.sched.scheduler": _edit},
)

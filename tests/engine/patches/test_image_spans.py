"""The real scheduler and runner state, on Gemma 3's rule with a window of 4."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from tests.support import checkpoints
from tests.support.layers import RealLayer, common_metadata, keys, unpatch

BLOCK = 2


def features(images):
    from vllm.multimodal.inputs import MultiModalFeatureSpec, MultiModalKwargsItem, PlaceholderRange

    return [
        MultiModalFeatureSpec(
            MultiModalKwargsItem(), "image", f"of {end - start}", PlaceholderRange(start, end - start)
        )
        for start, end in images
    ]


@pytest.fixture
def scheduler(configure, monkeypatch):
    """Builds a scheduler for images of up to 4 tokens, or as many as the budget allows."""
    from vllm.v1 import kv_cache_interface as caches
    from vllm.v1.core.sched import scheduler as module
    from vllm.v1.structured_output import StructuredOutputManager

    def build(budget, **options):
        config = configure(checkpoints.GEMMA3, max_num_batched_tokens=budget, max_num_seqs=4, **options)
        config.cache_config.num_gpu_blocks, config.cache_config.block_size = 64, BLOCK
        # This comes from the model's processor, which a bare config.json lacks.
        images = SimpleNamespace(encoder_compute_budget=32, encoder_cache_size=32, mm_max_toks_per_item={})
        monkeypatch.setattr(module, "MultiModalBudget", lambda *arguments, **options: images)
        shape = {"block_size": BLOCK, "num_kv_heads": 1, "head_size": 64, "dtype": torch.float16}
        if hasattr(caches, "KVCacheGroupSpec"):
            group = caches.KVCacheGroupSpec(["layer"], caches.FullAttentionSpec(**shape))
        else:
            from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager

            layer = FullAttentionManager.layer_config(caches.AttentionSpec(**shape))
            group = caches.KVCacheGroup.from_layers({"layer": layer})
        cache = caches.KVCacheConfig(num_blocks=64, kv_cache_tensors=[], kv_cache_groups=[group])
        return module.Scheduler(config, cache, StructuredOutputManager(config), BLOCK, BLOCK)

    return build


def new_request(length, images, last_token=0):
    from vllm import SamplingParams
    from vllm.utils.hashing import sha256
    from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
    from vllm.v1.request import Request

    init_none_hash(sha256)
    return Request(
        str(last_token),
        [*range(length - 1), last_token],
        SamplingParams(max_tokens=1),
        None,
        mm_features=features(images),
        block_hasher=get_request_block_hasher(BLOCK, sha256),
    )


def prefill(scheduler, length, images, last_token=0):
    """Where the request's cache hit ends, then where each of its chunks does."""
    from vllm.v1.request import RequestStatus

    request = new_request(length, images, last_token)
    scheduler.add_request(request)
    ends = []
    while request.num_computed_tokens < length and len(ends) < length:
        scheduled = scheduler.schedule().total_num_scheduled_tokens
        ends += [request.num_computed_tokens - scheduled] * (not ends) + [request.num_computed_tokens]
    scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_ABORTED)
    return ends


TOUCHING = [(3, 7), (7, 10)]


@pytest.mark.parametrize(
    ("budget", "threshold"), [(5, 0), (64, 5)], ids=["token budget", "long-prefill threshold"]
)
def test_no_chunk_ends_inside_an_image_even_a_cached_one(scheduler, budget, threshold):
    made = scheduler(budget, long_prefill_token_threshold=threshold, enable_prefix_caching=False)
    expected = [0, 3, 7, 12]
    if threshold and hasattr(made, "adaptive_long_prefill_threshold"):
        expected = [0, 12]  # later engines don't apply the threshold to a lone request
    assert prefill(made, 12, TOUCHING) == expected
    assert prefill(made, 12, TOUCHING, last_token=1) == expected  # as after a preemption


def test_without_the_patch_a_chunk_that_starts_inside_an_image_can_end_there(scheduler, monkeypatch):
    from vllm_attn_plugin.engine.patches.fixes.whole_images import PATCH

    made = scheduler(5)

    def granted():
        """Of the 2 tokens left in a step's budget, after a cache hit of 4."""
        return made._try_schedule_encoder_inputs(new_request(12, TOUCHING), 4, 2, 32)[1]

    assert granted() == 0
    unpatch(monkeypatch, type(made), "_try_schedule_encoder_inputs")
    assert granted() == (2 if PATCH.is_active() else 0)


@pytest.mark.parametrize(("image", "hit"), [((3, 11), 2), ((7, 11), 10)], ids=["long", "short"])
def test_a_cache_hit_stops_before_an_image_longer_than_the_window(scheduler, image, hit):
    made = scheduler(64)
    prefill(made, 12, [image])
    assert prefill(made, 12, [image], last_token=1) == [hit, 12]
    del made.kv_cache_manager.get_computed_blocks
    assert prefill(made, 12, [image], last_token=2) == [10, 12]


def test_an_image_that_can_never_be_scheduled_is_refused(scheduler, monkeypatch):
    from vllm.exceptions import VLLMValidationError

    from vllm_attn_plugin.engine.patches.fixes.oversized_images import _refuse_oversized

    made = scheduler(5)
    assert max(prefill(made, 12, [(3, 9)])) == 3  # it would wait for ever
    fitting, oversized = (SimpleNamespace(mm_features=features([(3, end)])) for end in (8, 9))
    assert _refuse_oversized(lambda processor: fitting, made) is fitting
    with pytest.raises(VLLMValidationError, match="max_num_batched_tokens=5 is too small for one image of 6"):
        _refuse_oversized(lambda processor: oversized, made)


@pytest.mark.parametrize(("last_is_embedded", "length"), [(False, 3), (True, 4)], ids=["marker", "embedding"])
def test_an_image_gives_up_a_marker_that_it_shares_with_the_next(last_is_embedded, length):
    from vllm_attn_plugin.engine.patches.fixes.overlapping_images import _separate

    first, second = features([(2, 6), (5, 9)])
    first.mm_position = replace(
        first.mm_position, is_embed=torch.tensor([False, True, True, last_is_embedded])
    )
    _separate(lambda processor: SimpleNamespace(mm_features=[first, second]), None)
    assert (first.mm_position.length, len(first.mm_position.is_embed)) == (length, length)
    assert (second.mm_position.offset, second.mm_position.length) == (5, 4)


def test_the_v2_runner_keeps_a_span_longer_than_the_window(configure, monkeypatch):
    from vllm.v1.worker.gpu.model_states import default

    from vllm_attn_plugin.engine.patches.fixes.long_spans import PATCH

    config = configure(checkpoints.GEMMA3)
    layer, common = RealLayer(config, per_layer_sliding_window=4), common_metadata([12], [12])
    images = features([(2, 10)])

    def seen_by_row_9():
        state = default.DefaultModelState(config, torch.nn.Module(), None, torch.device("cpu"))
        state.supports_mm_inputs, state.encoder_cache = True, SimpleNamespace(mm_features={"0": images})
        state.add_request(0, SimpleNamespace(req_id="0", mm_features=images, prompt_embeds=None))
        return layer.seen(common, layer.step_from(state, common))[9]

    assert seen_by_row_9() == keys(2, 9)
    unpatch(monkeypatch, default, "compute_mm_prefix_ranges")
    assert seen_by_row_9() == (keys(6, 9) if PATCH.is_active() else keys(2, 9))

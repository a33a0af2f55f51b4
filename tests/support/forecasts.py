"""What `explain --platform` says from a CPU host. Each platform's own tests hold its start-up to the same."""

from typing import NamedTuple

from tests.support import checkpoints as models

GEMMA2 = models.checkpoint("Gemma2ForCausalLM", "gemma2", head_dim=64, sliding_window=8)
ZAYA = models.checkpoint(
    "ZayaForCausalLM", "zaya", head_dim=64, sliding_window=8, layer_types=["hybrid", "hybrid_sliding"] * 2
)
# transformers has no such class, so only its layers can tell of its windows.
DOMYN = models.checkpoint(
    "DomynEdgeForCausalLM",
    "llama",
    head_dim=64,
    window_sizes=[[-1, 0], [8, 0]] * 2,
    position_layers=["rope"] * 4,
)


class Forecast(NamedTuple):
    platform: str
    name: str
    checkpoint: dict
    selections: list  # for each kind of layer, its kernel and then its corrections
    everywhere: bool = True  # False if an older release lacks the model


WINDOW, SPANS = "ascend_causal_window", "ascend_span_steps"
FORECASTS = [
    Forecast("ascend", "plain", models.QWEN2, [(None,)]),
    Forecast("ascend", "window", models.MISTRAL, [(None, WINDOW)]),
    Forecast("ascend", "images", models.GEMMA3, [(None, SPANS, WINDOW), (None, SPANS)]),
    Forecast("ascend", "Zaya", ZAYA, [(None,), (None, WINDOW)], everywhere=False),
    Forecast("ascend", "window_sizes", DOMYN, [(None,), (None, WINDOW)], everywhere=False),
    Forecast("xpu", "window", models.MISTRAL, [(None,)]),
    Forecast("xpu", "images", models.GEMMA3, [("xpu",), ("xpu",)]),
    Forecast("xpu", "soft cap", GEMMA2, [("triton",), ("triton",)]),
    Forecast("cuda", "soft cap", GEMMA2, [(None,), (None,)]),
]


def assert_start_up_follows_forecasts(configure, platform):
    """In a process whose vLLM is on `platform`."""
    from tests.support.layers import selections

    for forecast in (each for each in FORECASTS if each.platform == platform and each.everywhere):
        config = configure(forecast.checkpoint, dtype="bfloat16")
        assert [(each.kernel, *each.mends) for each in selections(config)] == forecast.selections, (
            forecast.name
        )

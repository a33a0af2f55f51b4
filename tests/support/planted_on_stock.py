"""`python -m tests.support.planted_on_stock PLATFORM FOLDER` lists the faults that start-up's probe misses.

The model is a plain Qwen3, which the plugin leaves on the vendor's own backend.
"""

import json
import os
import sys
from pathlib import Path

from tests.support.on_platform import on_platform

# The least with which each fault of `planted.py` that is about sizes can be met, apart from the largest.
LIMITS = {
    "max_num_seqs": 80,
    "max_num_batched_tokens": 2100,
    "max_model_len": 4400,
    "num_gpu_blocks_override": 1100,
}


def missed_faults(folder, options):
    from vllm import LLM

    from tests.support import tiny_models
    from tests.support.planted import FAULTS, planted
    from vllm_attn_plugin.engine.probe.layer_probe import probe_before_serving
    from vllm_attn_plugin.engine.state import state_of

    tiny_models.qwen3(folder, num_attention_heads=4, num_key_value_heads=2, max_position_embeddings=8192)
    llm = LLM(folder, dtype="bfloat16", kv_cache_memory_bytes=2**28, **LIMITS, **options)
    state = state_of(llm.llm_engine.vllm_config)
    assert all(not built.selection.is_ours for built in state.layers.values())
    assert set(state.probed.values()) == {"passed"}
    for layer in llm.llm_engine.vllm_config.compilation_config.static_forward_context.values():
        layer.use_direct_call = True  # a fault cannot be planted inside another operator
    for name in FAULTS:
        try:
            with planted(name):
                llm.collective_rpc(probe_before_serving)
        except RuntimeError as error:
            assert "SKIP=wrong_layer" in str(error)
            assert (" raised " in str(error)) == name.startswith("raises"), f"{name}: {error}"
        else:
            yield name


if __name__ == "__main__":
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    with on_platform(sys.argv[1]) as platform_options:
        missed = list(missed_faults(sys.argv[2], platform_options))
    Path(sys.argv[2], "missed.json").write_text(json.dumps(missed))

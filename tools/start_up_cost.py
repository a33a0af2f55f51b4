"""`python -m tools.start_up_cost` times the audit of positions and the probe in a real engine on a GPU.

The model has Qwen3-8B's shape and dummy weights. Run it twice: the second run has nothing left to compile.
"""

import os
import time
from tempfile import TemporaryDirectory

import transformers

from tests.gpu.scenarios import DECODE_GRAPHS, OPTIONS

SHAPE = {"num_hidden_layers": 36, "num_key_value_heads": 8, "intermediate_size": 12288}


def timed(owner, name):
    function = getattr(owner, name)

    def run(*args, **kwargs):
        started = time.perf_counter()
        result = function(*args, **kwargs)
        os.write(2, f"TIMED {name}: {time.perf_counter() - started:.2f} s\n".encode())
        return result

    setattr(owner, name, run)


def main():
    os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_ATTN_PLUGIN_BACKEND": "triton"}
    from vllm import LLM

    from vllm_attn_plugin.engine.audit.positions import position_audit
    from vllm_attn_plugin.engine.probe import layer_probe
    from vllm_attn_plugin.models import tracing

    timed(tracing, "read_positions")
    timed(position_audit, "audit_positions")
    timed(layer_probe, "probe_before_serving")
    # As on a stock backend, which no self-check has taken to the limits.
    probe = layer_probe._probe
    layer_probe._probe = lambda worker, name, wanted, to_limits: probe(worker, name, wanted, True)
    with TemporaryDirectory() as folder:
        transformers.Qwen3Config(architectures=["Qwen3ForCausalLM"], **SHAPE).save_pretrained(folder)
        LLM(
            folder,
            dtype="bfloat16",
            load_format="dummy",
            skip_tokenizer_init=True,
            kv_cache_memory_bytes=2**33,
            gpu_memory_utilization=0.3,
            compilation_config=DECODE_GRAPHS | {"cudagraph_mode": "NONE"},
            ir_op_priority=OPTIONS["ir_op_priority"],
        )


if __name__ == "__main__":
    main()

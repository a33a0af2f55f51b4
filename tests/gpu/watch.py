"""A vLLM worker extension that counts graph replays and Triton compilations. Importing it starts that."""

from collections import Counter
from functools import wraps

import torch
from triton.runtime.jit import JITFunction
from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager, ModelCudaGraphManager

from vllm_attn_plugin.engine.backend.impl import PluginImpl
from vllm_attn_plugin.engine.probe.latent_probe import LatentProbe

_counts = Counter()
_compiled = []  # the plugin's programs, in order
_self_checked = []


def _after(owner, name, note):
    original = getattr(owner, name)

    @wraps(original)
    def watched(*args, **kwargs):
        result = original(*args, **kwargs)
        note(*args)
        return result

    setattr(owner, name, watched)


def _note_program(function, key, *others):
    if function.fn.__module__.startswith("vllm_attn_plugin"):
        _compiled.append(f"{function.fn.__name__} {key}")


def _note_self_check(*arguments):
    _self_checked.extend(_compiled)
    _compiled.clear()


def _note_full_graph(manager, batch):
    is_target = isinstance(manager, ModelCudaGraphManager)
    _counts["drafter" if not is_target else "uniform" if batch.uniform_token_count else "mixed"] += 1
    _counts["piecewise"] -= 1


_after(JITFunction, "_do_compile", _note_program)
_after(PluginImpl, "run_self_check", _note_self_check)
_after(LatentProbe, "run", _note_self_check)
_after(CudaGraphManager, "run_fullgraph", _note_full_graph)
_after(torch.cuda.CUDAGraph, "replay", lambda graph: _counts.update(["piecewise"]))


class Watch:
    def take_counts(self):
        """What this worker has done since the last call."""
        compilation = self.vllm_config.compilation_config
        impls = [
            layer.impl for layer in compilation.static_forward_context.values() if hasattr(layer, "impl")
        ]
        taken = {
            "kernels": sorted(
                {
                    getattr(impl, "kernel_name", None) or impl.route.kernel.name
                    for impl in impls
                    if type(impl).__module__.startswith("vllm_attn_plugin")
                }
            ),
            "mode": f"{compilation.mode.name} {compilation.cudagraph_mode.name}",
            "replays": dict(+_counts),
            "compiled": list(_compiled),
            "compiled_by_self_check": list(_self_checked),
        }
        for record in (_counts, _compiled, _self_checked):
            record.clear()
        return taken

    def set_cache_scales(self, key, value):
        """As reloading a quantised checkpoint would, after the graphs were captured."""
        for layer in self.vllm_config.compilation_config.static_forward_context.values():
            with torch.inference_mode():
                layer._k_scale.fill_(key)
                layer._v_scale.fill_(value)
            layer._k_scale_float, layer._v_scale_float = key, value

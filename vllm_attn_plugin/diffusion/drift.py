"""Refuses calls that our kernels might misread, because this vllm-omni is not one that we have tested."""

from vllm_omni.diffusion.attention.backends.abstract import AttentionMetadata

from vllm_attn_plugin import releases, settings
from vllm_attn_plugin.diffusion.call import Call
from vllm_attn_plugin.engine.refusals import refusal
from vllm_attn_plugin.engine.unknown_options import REFUSAL as UNKNOWN_OPTION
from vllm_attn_plugin.engine.unknown_options import is_set, other_fields

# The metadata of vllm-omni 0.30 to 0.32. Each field is read by us, applied by vllm-omni's layer, or only a
# hint for a sparse backend.
_FIELDS = frozenset(
    """attn_mask joint_attn_mask joint_query joint_key joint_value joint_strategy extra full_attn_spans
    query_ranges video_layout packed_padding cross_kv_rows_validated cross_query_mask
    cross_pair_mask_validated""".split()  # noqa: SIM905
)
_EXTRA_KEYS = frozenset(
    """kv_cache_dtype cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k valid_kv_length attention_mask_mode
    npu_attn_varlen laser_input_scale gate_compress preserve_vsa_all_blocks vsa_dit_seq_shape
    vdn_window""".split()  # noqa: SIM905
)
_OTHER_BACKEND = f"set DIFFUSION_ATTENTION_BACKEND=TORCH_SDPA and unset {settings.BACKEND_VARIABLE}"


class Drift:
    """Refuses unknown metadata fields and, on an untested release, any positions that hide keys.

    The release is looked up once, so that a call inside a compiled graph reads only constants.
    """

    def __init__(self) -> None:
        self.newer = None if settings.skips(releases.REFUSAL) else releases.untested("vllm-omni")
        self.checks_options = not settings.skips(UNKNOWN_OPTION)
        self.defaults = other_fields(AttentionMetadata, _FIELDS)

    def refuse(self, call: Call, metadata: AttentionMetadata | None) -> None:
        if metadata is None:
            return
        unknown = [
            name for name, default in self.defaults.items() if is_set(getattr(metadata, name), default)
        ]
        if self.newer:  # on a tested release, no backend looks at a key outside `_EXTRA_KEYS`
            unknown += [
                name
                for name, value in metadata.extra.items()
                if name not in _EXTRA_KEYS and value is not None
            ]
        if unknown and self.checks_options:
            problem = NotImplementedError(
                f"vllm-attn-plugin cannot honour the metadata field {unknown[0]}, which it does not know. "
                f"Upgrade it, or {_OTHER_BACKEND}."
            )
            raise refusal(UNKNOWN_OPTION, problem)
        # A mask means the same in any release. The others are positions, whose convention has changed before.
        if self.newer and (rules := [name for name in call.restrictions if name != "mask"]):
            problem = NotImplementedError(
                f"{self.newer}, and no start-up check can prove this model's {' and '.join(rules)} on it. "
                "`vllm-attn verify` tests only the kernel, so compare a result with one from vllm-omni's own "
                f"backend: {_OTHER_BACKEND}."
            )
            raise refusal(releases.REFUSAL, problem)

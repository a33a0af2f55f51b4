"""One conformance case: its description, its tensors, and its comparison with the reference."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Literal

import torch

from vllm_attn_plugin.checks.shuffled_pages import ShuffledPages
from vllm_attn_plugin.kernels.api import attention
from vllm_attn_plugin.kernels.base import Kernel
from vllm_attn_plugin.kernels.cache import quantise
from vllm_attn_plugin.kernels.lowering import Operands
from vllm_attn_plugin.kernels.shape import FP8_DTYPES, LayerShape, Scoring
from vllm_attn_plugin.models.spec import ScoreOptions
from vllm_attn_plugin.visibility.batch import HostBatch
from vllm_attn_plugin.visibility.reference import dense_mask, reference_attention
from vllm_attn_plugin.visibility.rule import Visibility

# The largest error allowed, for values of about 1.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
# Fills unseen slots for kernels that may read them. A leak still shows, but unlike NaN, zero weight hides it.
FINITE_POISON = 100.0

# packed: no pages. paged: K and V apart. interleaved and head-major: vLLM's two layouts, K beside V.
Layout = Literal["packed", "paged", "interleaved", "head-major"]


@dataclass(frozen=True)
class Case:
    topic: str
    batch: tuple[Visibility, ...]
    _: KW_ONLY
    layout: Layout = "paged"
    block_size: int = 128
    heads: int = 4
    kv_heads: int = 2
    head_size: int = 64
    value_size: int | None = None  # if it is not `head_size`
    scale: float | None = None
    softcap: float | None = None
    sinks: bool = False
    alibi: bool = False
    fp8: torch.dtype | None = None
    # If set, the case is too large for the dense reference, so only some rows are compared. The next two
    # fields apply only to such cases, and mean what they do in `LayerCase`.
    sampled: bool = False
    large_scores: bool = False
    blocks: int | None = None

    @property
    def size(self) -> int:
        """Multiply-adds in its dense scores."""
        return sum(rule.query_len * rule.key_len for rule in self.batch) * self.heads * self.head_size

    def scoring(self, device: torch.device) -> Scoring:
        return checked_scoring(ScoreOptions(self.scale, self.softcap), self.layer(torch.float32, device))

    def layer(self, dtype: torch.dtype, device: torch.device) -> LayerShape:
        kv_dtype = self.fp8 or dtype
        block_size = None if self.layout == "packed" else self.block_size
        heads = (self.heads, self.kv_heads, self.head_size, self.value_size or self.head_size)
        return LayerShape(
            device, dtype, kv_dtype, *heads, block_size, self.softcap is not None, self.sinks, self.alibi
        )

    def unsupported(self, kernel: Kernel, dtype: torch.dtype, device: torch.device) -> str | None:
        layer = self.layer(dtype, device)
        return kernel.unsupported(layer, layer.features | HostBatch.of(self.batch).features)


@dataclass(frozen=True)
class Inputs:
    """A case's tensors, drawn from a generator of their own."""

    case: Case
    query: torch.Tensor
    key: torch.Tensor  # in the case's layout, with poison wherever no row looks
    value: torch.Tensor
    block_table: torch.Tensor | None
    scoring: Scoring
    packed: tuple[torch.Tensor, torch.Tensor]  # the same keys and values, dequantised, on the CPU

    @classmethod
    def of(cls, case: Case, dtype: torch.dtype, device: torch.device, poison: float = torch.nan) -> "Inputs":
        random = torch.Generator().manual_seed(0)
        scoring, batch = case.scoring(device), HostBatch.of(case.batch)
        # Large queries let a few keys dominate each row, so that a wrong key moves the result.
        query = 2 * torch.randn(batch.num_rows, case.heads, case.head_size, generator=random)
        key, value = torch.randn(
            2, int(batch.key_starts[-1]), case.kv_heads, case.head_size, generator=random
        )
        if case.value_size is not None:
            value = torch.randn(*key.shape[:2], case.value_size, generator=random)
        key, value = (tensor.to(case.fp8 or dtype).float() for tensor in (key, value))
        packed = (key.double() * scoring.k_scale, value.double() * scoring.v_scale)
        key, value, table = lay_out(case, key, value, case.fp8 or dtype, device, poison)
        return cls(case, query.to(device, dtype), key, value, table, scoring, packed)

    def operands(self) -> Operands:
        """The operands of one run. The output starts as NaN, so that a row left unwritten shows."""
        out = self.query.new_full((*self.query.shape[:2], self.value.shape[-1]), torch.nan)
        return Operands(self.query, self.key, self.value, out, self.scoring)

    def attention(self, kernel: str, strict: bool = True) -> torch.Tensor:
        scoring = self.scoring
        scales: dict[str, Any] = (
            {"k_scale": scoring.k_scale, "v_scale": scoring.v_scale} if self.case.fp8 else {}
        )
        return attention(
            self.query,
            self.key,
            self.value,
            self.case.batch,
            block_table=self.block_table,
            kernel=kernel,
            strict=strict,
            **self._score_options(),
            **scales,
        )

    def reference(self, dtype: torch.dtype = torch.float64) -> torch.Tensor:
        """The dense reference's result, as a CPU tensor.

        It is computed on the CPU too, except on CUDA and ROCm: no other accelerator always has float64.
        """
        device = self.query.device if self.query.is_cuda else "cpu"
        query, key, value = (tensor.to(device) for tensor in (self.query, *self.packed))
        return reference_attention(
            query, key, value, self.case.batch, dtype=dtype, **self._score_options()
        ).cpu()

    def _score_options(self) -> dict[str, Any]:
        return {name: getattr(self.scoring, name) for name in ("scale", "softcap", "sinks", "alibi_slopes")}


def lay_out(
    case: Case,
    key: torch.Tensor,
    value: torch.Tensor,
    dtype: torch.dtype,
    device: torch.device,
    poison: float,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    """Packed keys and values in the case's layout, with their block table. Blocks are shuffled."""
    seen = torch.cat([torch.zeros(0, dtype=torch.bool), *(dense_mask(rule).any(0) for rule in case.batch)])
    both = torch.cat([key, value], -1).masked_fill(~seen[:, None, None], poison)
    table = None
    if case.layout != "packed":
        table, slots, blocks = ShuffledPages.of(case.batch, case.block_size)
        pages = both.new_full((blocks * case.block_size, *both.shape[1:]), poison)
        both, table = pages.index_copy(0, slots, both).unflatten(0, (blocks, -1)), table.to(device)
    both = quantise(both, dtype, 1.0).to(device)
    if case.layout == "head-major":
        both = both.transpose(1, 2).contiguous().transpose(1, 2)
    key, value = both.tensor_split([case.head_size], -1)
    if case.layout in ("packed", "paged"):
        key, value = key.contiguous(), value.contiguous()
    return key, value, table


def checked_scoring(scores: ScoreOptions, layer: LayerShape, served: Scoring | None = None) -> Scoring:
    """A scoring for checks: the layer's scale and cap, with sinks, slopes and fp8 scales sure to show.

    A compiled kernel has a program for each type of argument, so the sinks and scales get the types that they
    have in `served`, the layer's real scoring.
    """
    heads = torch.arange(layer.num_heads, dtype=torch.float32, device=layer.device)
    scales = (0.75, 1.5) if layer.kv_dtype in FP8_DTYPES else (1.0, 1.0)
    scoring = Scoring(
        layer.head_size**-0.5 if scores.scale is None else scores.scale,
        scores.softcap,
        3 - heads % 8 if layer.sinks else None,
        0.5 ** (1 + heads % 8) if layer.alibi else None,
        *scales,
    )
    if served and served.sinks is not None and scoring.sinks is not None:
        scoring = replace(scoring, sinks=scoring.sinks.to(served.sinks.dtype))
    if served and served.device_scales:
        on_device = (heads.new_tensor(scales[0]), heads.new_tensor(scales[1]))
        scoring = replace(scoring, device_scales=on_device)
    return scoring


def poison_for(kernel: Kernel) -> float:
    return torch.nan if kernel.ignores_unseen_keys else FINITE_POISON


def mismatch(actual: torch.Tensor, expected: torch.Tensor) -> str | None:
    """Where `actual` strays too far from the reference, or None. A row that sees no key must be zero."""
    allowed = TOLERANCE[actual.dtype] * expected.abs().clamp(min=1) * expected.any(-1, keepdim=True)
    actual = actual.cpu().double()
    wrong = ~((actual - expected).abs() <= allowed)
    if not wrong.any():
        return None
    place = tuple(wrong.nonzero()[0].tolist())
    return (
        f"{int(wrong.flatten(1).any(1).sum())} of {len(wrong)} rows are wrong; the first, row {place[0]} "
        f"of head {place[1]}, has {actual[place]:.5g} for {expected[place]:.5g}"
    )


def check(case: Case, kernel: Kernel, dtype: torch.dtype, device: torch.device) -> str | None:
    """Run `case` on `kernel`, with no fallback. Returns what is wrong with the result, or None."""
    inputs = Inputs.of(case, dtype, device, poison_for(kernel))
    return mismatch(inputs.attention(kernel.name), inputs.reference())

"""Faults planted in either stand-in's operators, from outside: a call is changed, or else its result."""

from contextlib import contextmanager
from itertools import pairwise

import torch
from torch.utils._python_dispatch import TorchDispatchMode

# For each operator, its own names for the arguments that faults touch.
_ASCEND = {"query": "query", "key": "key", "value": "value", "starts": "actual_seq_qlen"}
ATTENTION = {
    "npu::npu_fused_infer_attention_score_v2": _ASCEND
    | {"table": "block_table", "key_lens": "actual_seq_kvlen", "scale": "softmax_scale", "left": "pre_tokens"}
    | {"sinks": "learnable_sink"},
    "npu::npu_fused_infer_attention_score": _ASCEND
    | {"starts": "actual_seq_lengths", "key_lens": "actual_seq_lengths_kv"}
    | {"table": "block_table", "scale": "scale", "left": "pre_tokens"},
    "npu::npu_fusion_attention": _ASCEND | {"scale": "scale", "left": "pre_tockens", "sinks": "sink"},
    "_vllm_fa2_C::varlen_fwd": {"query": "q", "key": "k", "value": "v", "starts": "cu_seqlens_q"}
    | {"table": "block_table", "key_lens": "seqused_k", "scale": "softmax_scale", "left": "window_size_left"}
    | {"sinks": "softmax_sink"},
}
_WRITE = {"key": "key", "value": "value", "slots": "slot_mapping", "cache": "key_cache"}
WRITES = {"npu::npu_scatter_pa_kv_cache": _WRITE, "_C_cache_ops::reshape_and_cache_flash": _WRITE}


class Call:
    """One call of an operator, with its arguments under names that both vendors share."""

    def __init__(self, operator, names, args, kwargs):
        declared = operator._schema.arguments
        self._given = {each.name: each.default_value for each in declared if each.has_default_value()}
        self._given |= dict(zip((each.name for each in declared), args, strict=False)) | kwargs
        self._operator, self._names, self.result = operator, names, None

    def __getattr__(self, name):
        value = self._given.get(self._names.get(name))
        return torch.tensor(value) if isinstance(value, list) else value

    def run(self, **changes):
        """Returns the output, which a fault may go on to spoil in place."""
        given = dict(self._given)
        for name, value in changes.items():
            if given.get(own := self._names.get(name)) is not None:
                given[own] = value.tolist() if isinstance(given[own], list) else value
        self.result = self._operator(**given)
        return self.result[0] if self.result else None

    @property
    def paged(self):
        return self.table is not None

    @property
    def page(self):
        return self.key.shape[1] if self.key.dim() == 4 and "npu" not in self._operator.name() else 128

    @property
    def windowed(self):
        return 0 <= self.left < 2**20

    @property
    def sequences(self):
        starts = self.starts.tolist()
        return list(pairwise(starts if starts[0] == 0 else [0, *starts]))

    @property
    def decodes(self):
        return all(end - start <= 1 for start, end in self.sequences)


def _paged(change):
    return lambda call: call.run(**change(call)) if call.paged else call.run()


def _key_lens(change):
    """Never fewer keys than rows, which an operator would reject."""

    def changed(call):
        rows = torch.tensor([end - start for start, end in call.sequences])
        return {"key_lens": change(call.key_lens, call).maximum(rows).to(call.key_lens.dtype)}

    return _paged(changed)


def _window(change, when=lambda call: True):
    return lambda call: call.run(left=change(call.left)) if call.windowed and when(call) else call.run()


def _sinks(change):
    """They reach an operator as an argument, or else are weighed against its log-sum-exp."""

    def fault(call):
        call.run(sinks=None if call.sinks is None else change(call.sinks))
        if call.sinks is None and len(call.result) > 1 and call.result[1].numel():
            call.result[1].copy_(change(call.result[1].mT).mT)

    return fault


def _output(spoil):
    return lambda call: spoil(call.run(), call)


def _beyond_sequence(count):
    return _output(lambda out, call: [out[start:end].mul_(0.5) for start, end in call.sequences[count:]])


def _beyond_row(count):
    return _output(lambda out, call: [out[start + count : end].zero_() for start, end in call.sequences])


def _beyond_score(limit, spoil):
    """It looks at the first rows and keys alone, which can only hide the fault."""

    def fault(out, call):
        size = call.query.shape[2]
        keys = call.key[call.table[0, :4].long()] if call.paged else call.key[:512]
        scores = call.query[:64].reshape(-1, size).float() @ keys.float().reshape(-1, size).T
        if scores.max() * call.scale > limit:
            spoil(out)

    return _output(fault)


def _raise_beyond(rows):
    def fault(call):
        if len(call.query) > rows:
            raise RuntimeError("tiling failed")
        call.run()

    return fault


def _later_pages(first):
    def change(call):
        table = call.table.clone()
        table[:, first:] = table[:, :1]
        return {"table": table}

    return _paged(change)


def _swapped_groups(call):
    """Heads are dealt to the KV heads in turn, not in runs."""
    heads = call.query.shape[1]
    order = torch.arange(heads).view(-1, 2).T.flatten() if heads % 2 == 0 else torch.arange(heads)
    sinks = None if call.sinks is None else call.sinks[order]
    out = call.run(query=call.query[:, order].contiguous(), sinks=sinks)
    out.copy_(out[:, order.argsort()])


ATTENTION_FAULTS = {
    "ignores the scale": lambda call: call.run(scale=call.query.shape[2] ** -0.5),
    "scale in base 2": lambda call: call.run(scale=call.scale * 0.693),
    "scale 10% high when decoding": lambda call: call.run(scale=call.scale * (1.1 if call.decodes else 1)),
    "query rounded to fp8": lambda call: call.run(
        query=call.query.to(torch.float8_e5m2).to(call.query.dtype)
    ),
    "window one key too wide": _window(lambda left: left + 1),
    "window one key too narrow": _window(lambda left: max(left - 1, 0)),
    "window too wide only when decoding": _window(lambda left: left + 1, lambda call: call.decodes),
    "window too wide only beyond 256": _window(lambda left: left + (left > 256)),
    "window rounded up to 16": _window(lambda left: left | 15),
    "window cut to 8 bits": _window(lambda left: left % 256),
    "wrong beyond 4 sequences": _beyond_sequence(4),
    "wrong beyond 64 sequences": _beyond_sequence(64),
    "wrong beyond 512 sequences": _beyond_sequence(512),
    "wrong beyond 128 rows": _beyond_row(128),
    "wrong beyond 1,024 rows": _beyond_row(1024),
    "raises beyond 2,048 rows": _raise_beyond(2048),
    "reads 256 keys at most": _key_lens(lambda keys, call: keys.clamp(max=256)),
    "reads 4,096 keys at most": _key_lens(lambda keys, call: keys.clamp(max=4096)),
    "key lengths cut to 16 bits": _key_lens(lambda keys, call: keys % 2**16),
    "drops an exactly full last block": _key_lens(
        lambda keys, call: keys - call.page * (keys % call.page == 0)
    ),
    "drops a last block of one key": _key_lens(lambda keys, call: keys - (keys % call.page == 1).int()),
    "misses the newest key when decoding": _key_lens(lambda keys, call: keys - int(call.decodes)),
    "wrong beyond two pages": _later_pages(2),
    "wrong beyond 32 pages": _later_pages(32),
    "block ids cut to 8 bits": _paged(lambda call: {"table": call.table % 2**8}),
    "block ids cut to 16 bits": _paged(lambda call: {"table": call.table % 2**16}),
    "all sequences use the first table row": _paged(
        lambda call: {"table": call.table[:1].expand_as(call.table).contiguous()}
    ),
    "pages read in ascending order": _paged(lambda call: {"table": call.table.sort(1).values}),
    "subtracts no maximum": _beyond_score(88.7, lambda out: out.fill_(torch.nan)),
    "wrong once a score passes 50": _beyond_score(50, lambda out: out.mul_(0.5)),
    "sinks are weighed in base 2": _sinks(lambda logits: logits * 1.443),
    "sinks go to the next head": _sinks(lambda logits: logits.roll(1, -1)),
    "heads meet the wrong KV head": _swapped_groups,
    "last row is zero": _output(lambda out, call: out[-1].zero_()),
    "last column is zero": _output(lambda out, call: out[..., -1].zero_()),
    "last head repeats the first": _output(lambda out, call: out[:, -1].copy_(out[:, 0])),
}
WRITE_FAULTS = {
    "writes keys as values": lambda call: call.run(key=call.value, value=call.key),
    "writes padding to slot 0": lambda call: call.run(slots=call.slots.clamp(min=0)),
    "writes 1,024 rows at most": lambda call: call.run(
        slots=call.slots.masked_fill(torch.arange(len(call.slots)) >= 1024, -1)
    ),
    "slots cut to 16 bits": lambda call: call.run(slots=call.slots.masked_fill(call.slots >= 2**16, -1)),
}
FAULTS = ATTENTION_FAULTS | WRITE_FAULTS


class _Planted(TorchDispatchMode):
    def __init__(self, operators, fault):
        super().__init__()
        self.operators, self.fault = operators, fault

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if (names := self.operators.get(operator._schema.name)) is None:
            return operator(*args, **kwargs or {})
        call = Call(operator, names, args, kwargs or {})
        self.fault(call)
        return call.result


@contextmanager
def planted(name):
    with _Planted(WRITES if name in WRITE_FAULTS else ATTENTION, FAULTS[name]):
        yield

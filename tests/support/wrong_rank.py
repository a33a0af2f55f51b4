"""A vLLM worker extension under which the `triton` kernel fails on rank 1 alone."""

from vllm_attn_plugin.kernels.route import get_kernel


class WrongRank:
    def init_worker_extension(self):
        def lower(*arguments):
            raise RuntimeError("this card is broken")

        if self.rank == 1:
            get_kernel("triton").lower = lower

import pytest
import torch

from vllm_attn_plugin.diffusion import workloads


@pytest.mark.parametrize("workload", [workloads.spans, workloads.all_true_mask])
def test_contenders_compute_the_same_thing(workload, device):
    ours, peer = workload(device, "torch", tokens=200, heads=1, dtype=torch.float32).values()
    torch.testing.assert_close(ours(), peer())

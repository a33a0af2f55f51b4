"""Nothing but vllm-omni's own entry point needs vllm-omni."""

import subprocess
import sys

PROGRAM = """
import sys
from importlib.metadata import distribution

sys.modules["vllm_omni"] = None  # importing it now fails, whether or not it is installed
points = {point.group: point.load() for point in distribution("vllm-attn-plugin").entry_points
          if point.group.endswith("plugins")}
assert "vllm_omni.general_plugins" in points and "torch" not in sys.modules

import torch
from vllm_attn_plugin import Visibility, attention
from vllm_attn_plugin.diffusion import custom_op  # and all the rest that needs torch alone

value = torch.arange(4.0).view(4, 1, 1).repeat(1, 1, 64)
print(attention(0 * value, 0 * value, value, [Visibility(4, 4)])[:, 0, 0].tolist())
"""


def test_the_plugin_loads_and_attends_without_vllm_omni():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True, timeout=300)
    assert done.stdout.strip() == "[0.0, 0.5, 1.0, 1.5]", done.stderr

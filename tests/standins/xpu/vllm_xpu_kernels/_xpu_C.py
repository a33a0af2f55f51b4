"""What generation the card is."""

import torch
from xpu_standin import attention

SCHEMA = "is_xe2_arch(int device_index=-1) -> bool"

_library = torch.library.Library("_xpu_C", "FRAGMENT")
_library.impl(
    _library.define(SCHEMA), lambda device_index=-1: attention.GENERATION == 2, "CompositeExplicitAutograd"
)

"""Graphs, and the two device queries that need no initialised device."""

from .graphs import *  # noqa: F403

DEVICE_NAME = "Ascend910B3"


def device_count():
    return 1


def get_device_name(device_name=None):
    if device_name is None:
        raise AssertionError("With no index, torch-npu asks for the current device, which initialises it.")
    return DEVICE_NAME

import pytest

from vllm_attn_plugin.kernels.triton import launch, tuning


@pytest.fixture
def retile(monkeypatch):
    """`retile(**fields)` changes both of this device's tiles."""

    def change(**fields):
        usual = tuning.tiles_for
        monkeypatch.setattr(
            tuning,
            "tiles_for",
            lambda layer: tuning.Tiles(*(tile._replace(**fields) for tile in usual(layer))),
        )
        monkeypatch.setattr(launch, "_programs", {})

    return change

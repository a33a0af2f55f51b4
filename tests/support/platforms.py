"""Collects a folder of tests that can be imported only on one vendor's platform."""

import pytest


class PlatformModule(pytest.Module):
    """Marks its tests for `platform`. Anywhere else, or given an `obstacle`, it is reported as skipped."""

    def __init__(self, *args, platform, obstacle=None, **kwargs):
        super().__init__(*args, **kwargs)
        self.add_marker(pytest.mark.platform(platform))
        is_there = self.config.getoption("--platform") == platform
        self.obstacle = obstacle if is_there else f"it needs --platform {platform}"

    def collect(self):
        if self.obstacle:
            pytest.skip(self.obstacle)
        return super().collect()

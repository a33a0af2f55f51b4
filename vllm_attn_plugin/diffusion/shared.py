"""What one engine's diffusion layers share. Two engines share none of it."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache, partial

import torch

from vllm_attn_plugin.checks.route_table import RouteRow, format_table
from vllm_attn_plugin.diffusion.lowering import Routes, lower
from vllm_attn_plugin.diffusion.step import DiffusionStep
from vllm_attn_plugin.kernels.base import Kernel
from vllm_attn_plugin.kernels.lowering import Lowering
from vllm_attn_plugin.kernels.route import logger

KEPT_PLANS = 64


class SharedState:
    """The routes, plans, current step and route table that one engine's layers share.

    `current_request` returns an object that lives as long as the request being served, if there is one.
    """

    def __init__(self, kernel: Kernel, strict: bool, current_request: Callable[[], object] = lambda: None):
        self.routes = Routes(kernel, strict)
        # A plan follows from its arguments, which are plain values, so it holds in any step.
        self.lower = lru_cache(KEPT_PLANS)(partial(lower, self.routes))
        # A captured graph points into its plans' tensors, so those plans must survive eviction from `lower`.
        self.captured: dict[int, Lowering] = {}
        self.step = DiffusionStep()
        self.rows: set[RouteRow] = set()
        self._current_request = current_request
        self._request: weakref.ref | None = None
        self._layers = self._logged_rows = 0

    def new_layer(self, scale: float) -> "Layer":
        self._layers += 1
        return Layer(self, f"layer {self._layers}", scale)

    def enter(self, layer: "Layer") -> DiffusionStep:
        """Record that `layer` is running, and return the current step.

        vllm-omni does not announce its steps, so a step ends with its request, or when a layer runs again.
        """
        request = self._current_request()
        if request is not (self._request and self._request()):
            self.end_step()
            self._request = None if request is None else weakref.ref(request, lambda _: self.end_step())
        elif layer.name in self.step.layers:
            self.end_step()
        self.step.layers.add(layer.name)
        return self.step

    def end_step(self) -> None:
        """Start a new step, and log the route table if the old step added a row to it.

        The table cannot be logged at start-up, since only a step shows which calls a model makes.
        """
        if self.step.layers and len(self.rows) > self._logged_rows:
            self._logged_rows = len(self.rows)
            # The table expects one route per layer and rank, so each kind of call counts as its own layer.
            routes = [route._replace(layer=f"{route.layer}, {route.kind}") for route in self.rows]
            table = format_table(sorted(routes, key=lambda route: (route.kind, route.kernel)))
            logger.info("vllm-attn-plugin: diffusion layers:\n%s", table)
        self.step = DiffusionStep()


@dataclass(eq=False)
class Layer:
    shared: SharedState
    name: str
    scale: float
    # Stands for the layer in a compiled graph. Being an input, it lets repeated blocks share one graph.
    handle: torch.Tensor = field(default_factory=partial(torch.empty, 0, device="cpu"), repr=False)

    def __post_init__(self) -> None:
        vars(self.handle)["layer"] = self

    @staticmethod
    def behind(handle: torch.Tensor) -> "Layer":
        return vars(handle)["layer"]

    def report(self, route: RouteRow, reason: str = "") -> None:
        self.shared.rows.add(route._replace(layer=self.name, reason=reason))

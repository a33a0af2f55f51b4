"""Start-up, in order. The patches in `patches/hooks/` call these stages, and do nothing else.

    front end     1. configure        read the reference, select backends, refuse what cannot work
                     check_platform   the vendor's own check of the configuration (Ascend)
    each worker      device_ready     (Ascend)
                  2. build_layer      audit, mend and construct each layer, before weights load
                     build_latent_layer   the same, for MLA and its sparse forms
                     build_model      measure and mend what the built model does with positions
                     before_cache     (Ascend)
                  3. cache_laid_out   self-check our kernels; the metadata builder calls it
                  4. cache_ready      probe each kind of real layer
    engine core   5. engine_ready     report what runs

Each stage records what it learns in `state.EngineState`.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from vllm.config import VllmConfig

from vllm_attn_plugin import releases, settings
from vllm_attn_plugin.engine.audit import latent_audit, model_audit
from vllm_attn_plugin.engine.audit.deployed_reading import read_model
from vllm_attn_plugin.engine.audit.forecast import layer_kinds
from vllm_attn_plugin.engine.audit.layer_audit import audit_layer
from vllm_attn_plugin.engine.audit.outcomes import log_findings, refusals_for
from vllm_attn_plugin.engine.layers import BuiltLayer
from vllm_attn_plugin.engine.log import logger
from vllm_attn_plugin.engine.refusals import refuse
from vllm_attn_plugin.engine.report import metrics, routes
from vllm_attn_plugin.engine.selection import construction, model_hooks, selector, validation
from vllm_attn_plugin.engine.state import Forecast, is_drafter, state_of
from vllm_attn_plugin.models.spec import LayerSpec


def configure(config: VllmConfig, run_model_hooks: Callable[[VllmConfig], None]) -> None:
    """1. Read the reference, select backends, and refuse what cannot work.

    This runs ahead of vLLM's own checks. It calls `run_model_hooks`, the hooks in which a model edits the
    configuration.
    """
    state, model = state_of(config), config.model_config
    is_decided = (state.drafter if is_drafter(config) else state.target) is not None
    # vLLM checks a configuration again whenever it copies one.
    if model is None or (is_decided and getattr(model, "config_updated", False)):
        return run_model_hooks(config)
    if notice := releases.notice(*state.policy.packages):
        logger.warning_once("vllm-attn-plugin: %s", notice)
    decide(config)
    validation.validate_model(config, selector.select_model(config))
    construction.forget_selections()
    model_audit.keep_images_whole(config)
    model_hooks.run(config, run_model_hooks)
    model_audit.fit_whole_prompts(config)  # a hook may have turned chunked prefill off
    return model_audit.deliver_spans(config)


def decide(config: VllmConfig) -> None:
    """Read the model's reference, mend what is set for the whole model, and select each kind's backend."""
    state, forecast = state_of(config), Forecast(read_model(config.model_config))
    forecast.fused_latent = state.policy.fused_latent(config) if config.model_config.use_mla else None
    if is_drafter(config):
        state.drafter = forecast
    else:
        state.target = forecast
        forecast.findings = model_audit.audit_model(config)
        log_findings(forecast.findings)
    forecast.kinds = layer_kinds(config)
    selector.select_kinds(config)


def check_platform(config: VllmConfig, vendor_check: Callable[[], None]) -> None:
    state_of(config).policy.check_config(config, vendor_check)


def device_ready(config: VllmConfig, device: torch.device) -> None:
    state_of(config).policy.device_ready(config, device)


def build_layer(config: VllmConfig, layer: Any, arguments: dict[str, Any], init: Callable[..., None]) -> None:
    """2. Audit, mend and construct a layer, in place of `init`, the constructor of vLLM's `Attention`."""
    state = state_of(config)
    if state.target is None and not is_drafter(config):  # the config predates the loading of plugins
        configure(config, lambda _: None)
    audited = audit_layer(config, layer, arguments)
    built = BuiltLayer(**vars(audited), selection=selector.select(config, audited.spec, audited.drafter))
    validation.validate_layer(config, built, arguments)
    log_findings(built.findings)
    built = construction.construct(config, layer, arguments, init, built)
    refuse(state.policy.layer_problems(config, built, layer.attn_backend.get_name()))
    state.layers[layer.layer_name] = built


def build_latent_layer(
    config: VllmConfig, layer: Any, arguments: dict[str, Any], init: Callable[..., None]
) -> None:
    """As `build_layer`, in place of the constructor of vLLM's `MLAAttention`."""
    name = arguments.get("prefix", "")
    built = _latent_layer(config, name, latent_audit.spec_of_mla_arguments(config, arguments))
    construction.construct_latent(layer, arguments, init, built)
    state_of(config).layers[name] = built


def _latent_layer(config: VllmConfig, name: str, spec: LayerSpec) -> BuiltLayer:
    audited = latent_audit.audit_latent_layer(config, name, spec)
    refuse(refusals_for(audited.findings))
    log_findings(audited.findings)
    return BuiltLayer(**vars(audited), selection=state_of(config).policy.select_latent(config, audited.spec))


@contextmanager
def building_tower(config: VllmConfig, is_tower: bool) -> Iterator[None]:
    """Mark the layers built in this context as part of an image or audio encoder, if `is_tower`."""
    state = state_of(config)
    outer, state.building_tower = state.building_tower, state.building_tower or is_tower
    try:
        yield
    finally:
        state.building_tower = outer


def build_model(config: VllmConfig, initialise: Callable[[], Any]) -> Any:
    """Call `initialise`, which constructs a model, then audit and mend its use of positions."""
    from vllm_attn_plugin.engine.audit.positions.position_audit import audit_positions  # slow to import

    state, earlier = state_of(config), set(config.compilation_config.static_forward_context)
    if state.building_model or earlier:  # it is part of the model, or its drafter
        return initialise()
    state.building_model = True
    try:
        model = initialise()
    finally:
        state.building_model = False
    for name, layer in latent_audit.v4_layers(model).items():  # their classes have no common constructor
        state.layers[name] = _latent_layer(config, name, latent_audit.spec_of_v4_layer(config, layer))
    findings = audit_positions(config, model)
    refuse(refusals_for(findings))
    log_findings(findings)
    return model


def before_cache(config: VllmConfig, device: torch.device) -> None:
    state_of(config).policy.before_cache(config, device)


def cache_laid_out(config: VllmConfig, layers: list[Any], block_size: int, device: torch.device) -> None:
    """3. Self-check the kernels of `layers`, which are one cache group's layers on our backends."""
    for layer in layers:
        if not layer.impl.checked_early:
            layer.impl.run_self_check(layer, config, block_size, device)


def cache_ready(worker: Any) -> None:
    """4. Probe the real layers. The cache exists by now, and no request has used it."""
    from vllm_attn_plugin.engine.probe import layer_probe  # it imports vLLM's layers, which takes seconds

    state_of(worker.vllm_config).policy.cache_ready(worker.vllm_config, worker.device)
    if settings.self_check():
        layer_probe.probe_before_serving(worker)


def engine_ready(core: Any) -> list[metrics.Measurement]:
    """5. Log the routes of the warmed-up workers, and return the values for `/metrics`."""
    report = routes.RouteReport.merged(core.model_executor.collective_rpc(routes.worker_report))
    if not state_of(core.vllm_config).reading_problem:  # `configure` has already reported a reading problem
        refuse(model_audit.unchecked_problems(report.unchecked_reason))
    report.log()
    return list(metrics.measurements_of(report))

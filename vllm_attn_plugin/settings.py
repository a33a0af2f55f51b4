"""The plugin's environment variables, parsed in one place."""

import os

# The name of our entry points, and so in `VLLM_PLUGINS`.
PLUGIN_NAME = "vllm_attn_plugin"

BACKEND_VARIABLE = "VLLM_ATTN_PLUGIN_BACKEND"
STRICT_VARIABLE = "VLLM_ATTN_PLUGIN_STRICT"
SELF_CHECK_VARIABLE = "VLLM_ATTN_PLUGIN_SELF_CHECK"
SKIP_VARIABLE = "VLLM_ATTN_PLUGIN_SKIP"
VARIABLES = (BACKEND_VARIABLE, STRICT_VARIABLE, SELF_CHECK_VARIABLE, SKIP_VARIABLE)
# vLLM no longer reads this variable, but guides still teach it.
RETIRED_VARIABLE = "VLLM_ATTENTION_BACKEND"
RETIRED_VARIABLE_ADVICE = (
    f"vLLM no longer reads {RETIRED_VARIABLE}. Use --attention-backend or {BACKEND_VARIABLE} instead."
)

AUTO = "auto"
OFF = "off"
ALL = "all"
# Each name is a folder of `kernels/` whose `kernel.py` defines `KERNEL`. `auto` tries them in order.
KERNEL_NAMES = ("ascend", "xpu", "triton", "torch", "ipex")
PLATFORMS = ("ascend", "xpu", "cuda", "cpu")

_TRUE = ("1", "true", "yes", "on")
_FALSE = ("0", "false", "no", "off")


def parse_choice(text: str, source: str, choices: tuple[str, ...]) -> str:
    """`text` as one of `choices`, ignoring case and padding. Blank means `auto`."""
    choice = text.strip().lower() or AUTO
    if choice not in choices:
        raise ValueError(f"{source}={text!r} is not valid. Use one of: {', '.join(choices)}.")
    return choice


def backend() -> str:
    """The value of `VLLM_ATTN_PLUGIN_BACKEND`: `auto`, `off` or a kernel's name."""
    return parse_choice(os.environ.get(BACKEND_VARIABLE, ""), BACKEND_VARIABLE, (AUTO, OFF, *KERNEL_NAMES))


def strict() -> bool:
    """Whether a fallback is an error."""
    return _switch(STRICT_VARIABLE, default=False)


def self_check() -> bool:
    """Whether workers self-check their kernels, and probe their layers, before serving."""
    return _switch(SELF_CHECK_VARIABLE, default=True)


def skipped() -> list[str]:
    """The names of the patches, mends and refusals to leave out."""
    return os.environ.get(SKIP_VARIABLE, "").lower().replace("-", "_").replace(",", " ").split()


def skips(name: str) -> bool:
    return not {name, ALL}.isdisjoint(skipped())


def also_skip(name: str) -> None:
    """Add `name` to `VLLM_ATTN_PLUGIN_SKIP`, for this process and those that it starts."""
    os.environ[SKIP_VARIABLE] = ",".join([*skipped(), name])


def validate() -> None:
    """Raise `ValueError` if a variable has a bad value. `entry_points.validate_skips` checks the skips."""
    backend()
    strict()
    self_check()


def _switch(variable: str, default: bool) -> bool:
    text = os.environ.get(variable, "")
    word = text.strip().lower()
    if word and word not in _TRUE + _FALSE:
        raise ValueError(f"{variable}={text!r} is not valid. Use 1 or 0.")
    return word in _TRUE if word else default

"""The points at which vLLM calls the plugin, in the order of start-up. `lifecycle.py` does the work."""

ORDER = (
    "variables",
    "enum_members",
    "start_up",
    "attention_layers",
    "backend_selection",
    "built_model",
    "correction_probe",
    "route_report",
)

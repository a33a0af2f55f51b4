"""The differences between vLLM 0.30 and 0.35, told apart by what the engine offers."""

from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend


def add_backend_member(name: str, path: str) -> None:
    if hasattr(AttentionBackendEnum, "register"):
        register_backend(name, path)
        return
    # Before 0.32 the enum is closed, but every attention layer looks its backend's name up in it.
    member = object.__new__(AttentionBackendEnum)
    member._name_, member._value_ = name, path
    AttentionBackendEnum._member_map_[name] = AttentionBackendEnum._value2member_map_[path] = member

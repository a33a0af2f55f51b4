"""A checkpoint, as the user named it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

Task = Literal["generate", "embed", "classify"]


@dataclass(frozen=True)
class Checkpoint:
    """Where a model's files are, and how to load them.

    The hub's cache and offline mode are not here: transformers reads them from the environment.
    """

    name: str  # a folder, or a repository on the hub
    task: Task = "generate"
    # Fields of `config.json`, or a function from one configuration to another, as `hf_overrides` takes.
    overrides: dict[str, Any] | Callable[[Any], Any] = field(default_factory=dict)
    trust_remote_code: bool = False
    revision: str | None = None
    code_revision: str | None = None
    token: str | bool | None = field(default=None, repr=False)
    config_source: "Checkpoint | None" = None  # where `config.json` is, if it is not beside the weights
    # The engine's parsed form of `config.json`. The engine converts a few publishers' own layouts for
    # transformers.
    engine_config: Any = field(default=None, repr=False)

    @property
    def hub_options(self) -> dict[str, Any]:
        """The keyword arguments to pass to any `from_pretrained`."""
        return {"revision": self.revision, "code_revision": self.code_revision, "token": self.token}

"""What a trainer calls on vLLM's workers, through /collective_rpc."""

from dataclasses import dataclass, field
from typing import Any

from rl_dlm.rollout.vllm.protocol import shape_of


@dataclass
class Ledger:
    version: str | None = None
    """The version of the weights that a trainer sent, or None for those that the server started with."""
    records: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By tag, what an estimator needs of a rollout and the completions API does not return."""


LEDGER = Ledger()


class WorkerExtension:
    def rl_dlm_describe(self: Any) -> dict[str, Any]:
        config = self.model_config.hf_config
        return {"spec": config.rl_dlm, "shape": shape_of(config), "max_model_len": self.model_config.max_model_len}

    def rl_dlm_load(self: Any, folder: str, version: str) -> None:
        if LEDGER.version != version:
            LEDGER.version, LEDGER.records = None, {}
            self.reload_weights(weights_path=folder)
            LEDGER.version = version

    def rl_dlm_collect(self, *tags: str) -> list[dict[str, Any] | None]:
        return [LEDGER.records.pop(tag, None) for tag in tags]

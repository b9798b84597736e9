"""torchtitan's CheckpointManager, with checkpoints that Shardkeep saves in the background.

from shardkeep.torchtitan import CheckpointManager
"""

import dataclasses
from typing import Any, Literal

from torchtitan.components.checkpointer import dcp as stock

from shardkeep import compat
from shardkeep._plugins import folders, loads
from shardkeep._plugins.switches import wants_stock_saves

__all__ = ["CheckpointManager"]


class CheckpointManager(stock.CheckpointManager):  # type: ignore[misc]
    """Takes the arguments of torchtitan's CheckpointManager, and loads its checkpoints too."""

    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(stock.CheckpointManager.Config):  # type: ignore[misc]
        """torchtitan's settings. Only the default of `async_mode` differs."""

        async_mode: Literal["disabled", "async", "async_with_pinned_mem"] = "async"
        """Both asynchronous modes save in the background, from pinned memory."""

    def __init__(self, config: Config, **arguments: Any) -> None:
        self._saves_as_stock = wants_stock_saves()
        self._in_background = config.async_mode != "disabled"
        # Shardkeep needs neither the process group nor the stager of the asynchronous modes.
        if not self._saves_as_stock:
            config = dataclasses.replace(config, async_mode="disabled")
        super().__init__(config, **arguments)

    def _save(self, curr_step: int, last_step: bool = False) -> bool:
        # The final weights are for other programs to open.
        if self._saves_as_stock or (last_step and self.last_save_model_only):
            return bool(super()._save(curr_step, last_step))
        if not self._should_save(curr_step, last_step):
            return False
        self.maybe_wait_for_saving()
        self._purge_stale_checkpoints(saving_step=curr_step)
        self.save_future = compat.async_save(
            self._flattened_model_states_sd(),
            checkpoint_id=self._create_checkpoint_id(curr_step),
            allow_pickle=True,
        )
        if last_step or not self._in_background:
            self.maybe_wait_for_saving()
        return True

    def _wait_for_saving(self) -> None:
        future, self.save_future = self.save_future, None
        future.result()

    def _load_checkpoint(
        self, states: dict[str, Any], checkpoint_id: str, *, from_hf: bool, **arguments: Any
    ) -> None:
        self.maybe_wait_for_saving()
        if from_hf or not self._storage.isfile(f"{checkpoint_id}/{folders.INDEX}"):
            super()._load_checkpoint(states, checkpoint_id, from_hf=from_hf, **arguments)
            return
        flat = self._flattened_model_states_sd(states)
        loads.load(flat, checkpoint_id, on_unexpected="report")
        if stock.MODEL in states:
            states[stock.MODEL].load_state_dict(flat)

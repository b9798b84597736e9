"""torchtitan's CheckpointManager, with checkpoints that Shardkeep saves in the background.

from shardkeep.torchtitan import CheckpointManager
"""

import dataclasses
from typing import Any, Literal

import torch
import torch.distributed as dist
from torchtitan.components.checkpointer import dcp as stock

from shardkeep import compat
from shardkeep._plugins import folders, job, loads
from shardkeep._plugins.switches import wants_stock_saves
from shardkeep._plugins.tier import Tier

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
        ranks = job.Ranks(dist.get_world_size() if dist.is_initialized() else 1)
        self._tier = Tier(self.folder, ranks, self._newest_step, self._create_checkpoint_id)

    def _newest_step(self) -> int:
        return max(int(self._find_load_step()), 0)

    def _close(self) -> None:
        super()._close()
        # The stock destructor also closes a manager whose constructor has failed.
        if hasattr(self, "_tier"):
            self._tier.leave()

    def _state_dicts(self, states: dict[str, Any]) -> dict[str, Any]:
        flat = self._flattened_model_states_sd(states)
        return {k: v.state_dict() if hasattr(v, "load_state_dict") else v for k, v in flat.items()}

    def load(self, step: int = -1) -> bool:
        """Does what the stock method does, unless the local tier has a later step."""
        if step == -1 and self._tier.is_on and not self.load_only:
            states = self._states_to_load(model_only=False)
            flat = self._state_dicts(states)
            if self._tier.resume(flat, on_unexpected="report").step > self._newest_step():
                with torch.no_grad():
                    for key, one in states.items():
                        one.load_state_dict(flat if key == stock.MODEL else flat[key])
                return True
        return bool(super().load(step))

    def _save(self, curr_step: int, last_step: bool = False) -> bool:
        is_due = self._should_save(curr_step, last_step)
        if not is_due and not self.load_only and self._tier.is_due(curr_step):
            self._tier.save(self._state_dicts(self.states), curr_step)
        has_saved = self._save_to_folder(curr_step, last_step)
        # In the stock class's mode with pinned memory, the future has another future in it.
        future = getattr(self.save_future, "upload_completion", self.save_future)
        if has_saved and last_step:
            self._tier.finish()
        elif has_saved and future is None:
            self._tier.follow_newest()
        elif has_saved:
            follow = self._tier.follow_newest
            future.add_done_callback(lambda _: follow())
        return has_saved

    def _save_to_folder(self, curr_step: int, last_step: bool) -> bool:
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

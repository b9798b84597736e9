"""Accelerate's Accelerator, with checkpoints that Shardkeep saves in the background.

from shardkeep.accelerate import Accelerator
"""

import contextlib
import os
import re
import warnings
from pathlib import Path
from typing import Any

import accelerate
from accelerate.checkpointing import load_accelerator_state, save_accelerator_state

import shardkeep as sk
from shardkeep._plugins import folders, job, loads
from shardkeep._plugins.accelerate_fsdp1 import reload_optimizers
from shardkeep._plugins.saves import HasSaves
from shardkeep._plugins.switches import wants_stock_saves

__all__ = ["Accelerator"]


def _numbered(run: Path) -> list[Path]:
    """The automatically named folders of a project, oldest first."""
    named = (found for found in run.glob("*") if re.fullmatch(r"checkpoint_\d+", found.name))
    return sorted(named, key=_number_of)


def _number_of(folder: Path) -> int:
    return int(folder.name.removeprefix("checkpoint_"))


def _is_finished(folder: Path) -> bool:
    """The stock class writes its generator states after the weights and the optimizers."""
    return folders.is_native(folder) or (folder / "random_states_0.pkl").exists()


def _is_for_shardkeep(folder: Path) -> bool:
    """Whether Shardkeep is to load the folder, or to say that its save there is unfinished."""
    return folders.is_native(folder) or (any(folder.glob("*.shard")) and not _is_finished(folder))


def _rotate(newest: Path, limit: int) -> None:
    """Keeps `limit` finished checkpoints, of which `newest` is the last."""
    older = [found for found in _numbered(newest.parent) if _number_of(found) < _number_of(newest)]
    kept = list(filter(_is_finished, older))[::-1][: max(limit - 1, 0)]
    for folder in older:
        if folder not in kept:
            folders.remove(folder)


def _named(kind: str, objects: list[Any]) -> dict[str, Any]:
    """Names objects as Accelerate names their files: "model", "model_1", and so on."""
    return {f"{kind}_{i}" if i else kind: one for i, one in enumerate(objects)}


class Accelerator(HasSaves, accelerate.Accelerator):  # type: ignore[misc]
    """Takes the arguments of `accelerate.Accelerator`, and loads its checkpoints too."""

    @property
    def _ranks(self) -> job.Ranks:
        return job.Ranks(self.num_processes)

    def end_training(self) -> None:
        """Waits for the last checkpoint, and then does what the stock method does."""
        self._saves.close()
        super().end_training()

    def _loaders(self) -> dict[str, Any]:
        stateful = (one for one in self._dataloaders if getattr(one, "use_stateful_dataloader", 0))
        return _named("loader", list(stateful))

    def _parts(self) -> dict[str, Any]:
        """The objects to save and load, except the models and the data loaders."""
        return (
            _named("optimizer", self._optimizers)
            | _named("scheduler", self._schedulers)
            | _named("scaler", [] if self.scaler is None else [self.scaler])
            | _named("custom_checkpoint", self._custom_objects)
        )

    def _leaves_save_to_stock(self) -> bool:
        return bool(
            wants_stock_saves()
            or self.project_configuration.save_on_each_node
            # The state is not in the models and the optimizers, or not in memory that can be read.
            or self.distributed_type in ("DEEPSPEED", "MEGATRON_LM")
            or self.device.type not in ("cpu", "cuda")
        )

    def _next_folder(self) -> Path:
        """Waits for the last save, and names the next. An unfinished save there is removed."""
        self._saves.wait()
        folder = Path(self.project_dir, "checkpoints", f"checkpoint_{self.save_iteration}")
        if self.is_main_process:
            if _is_finished(folder):
                advice = "Call `load_state()` first, or set the project's `iteration`"
                raise sk.ExistsError(f"{folder} exists. {advice}")
            folders.remove(folder)
        return folder

    def _run_save_hooks(self, folder: Path) -> list[Any]:
        """Returns the models to save, or the weights that the hooks have left of them."""
        hooks = self._save_model_state_pre_hook.values()
        gives_weights = bool(hooks) and self.distributed_type != "FSDP"
        weights = [self.get_state_dict(one, unwrap=False) for one in self._models if gives_weights]
        for hook in hooks:
            hook(self._models, weights, str(folder))
        return weights if gives_weights else self._models

    def save_state(self, output_dir: Any = None, *args: Any, **kwargs: Any) -> Path:
        """Does what the stock method does, but returns before the checkpoint is on the disk."""
        project = self.project_configuration
        if project.automatic_checkpoint_naming:
            output_dir = self._ranks.on_each(self._next_folder)[0]
        self._saves.wait()
        if not self._leaves_save_to_stock():
            # Shardkeep refuses to save into a folder that holds the run's other checkpoints.
            with contextlib.suppress(sk.ExistsError):
                return self._start_save(Path(output_dir))
        written: Path = super().save_state(output_dir, *args, **kwargs)
        if self.is_main_process:
            folders.remove_native_files(written)
        return written

    def _start_save(self, folder: Path) -> Path:
        # Programs write files of their own into the folder as soon as the call has returned.
        folder.mkdir(parents=True, exist_ok=True)
        others = [name for name in folders.others_in(folder) if "random_states_" not in name]
        # Such files of this step would lie beside the last step's state until the commit.
        must_wait = bool(others) and _is_finished(folder)
        state = _named("model", self._run_save_hooks(folder)) | self._parts()
        state |= {name: loader.state_dict() for name, loader in self._loaders().items()}
        state["generators"] = sk.RngState()
        state["accelerator"] = {"step": self.step, "processes": self.num_processes}
        # Many programs call `save_state` on the main process alone, as replicas allow.
        if job.is_sharded(self._models, self._optimizers):
            self._saves.start(state, folder, self._ranks.group)
        elif self.is_main_process:
            self._saves.start(state, folder, sk.ALONE)
        else:
            save_accelerator_state(folder, [], [], [], [], self.process_index, self.step)
        project, newest = self.project_configuration, folder.absolute()
        limit = project.total_limit if project.automatic_checkpoint_naming else None
        if self.is_main_process and limit is not None:
            self._saves.after_commit(lambda: _rotate(newest, limit))
        if must_wait:
            self._saves.wait()
        project.iteration += 1
        return folder

    def _folder_to_load(self, input_dir: Any) -> str:
        if input_dir is not None:
            return os.path.expanduser(str(input_dir))
        if not self.project_configuration.automatic_checkpoint_naming:
            raise ValueError("`load_state` needs a folder, or `automatic_checkpoint_naming`")
        run = Path(self.project_dir, "checkpoints")
        for folder in reversed(_numbered(run)):
            if _is_finished(folder):
                return str(folder)
        raise FileNotFoundError(f"There is no finished checkpoint in {run}")

    def load_state(self, input_dir: Any = None, load_kwargs: Any = None, **kwargs: Any) -> None:
        """Does what the stock method does, and passes over saves that are unfinished.

        Every rank must make the call.
        """
        self.wait_for_checkpoint()
        folder = Path(self._ranks.on_first(lambda: self._folder_to_load(input_dir)))
        if self._ranks.on_first(lambda: _is_for_shardkeep(folder)):
            weights_only = (load_kwargs or {}).get("weights_only")
            self._load_native(folder, kwargs.get("strict", True), weights_only)
        else:
            super().load_state(str(folder), load_kwargs, **kwargs)
            reload_optimizers(self, folder, self._models, self._optimizers)
        if input_dir is None:
            project = self.project_configuration
            project.iteration = max(project.iteration, _number_of(folder) + 1)

    def _load_native(self, folder: Path, strict: bool, weights_only: bool | None) -> None:
        state: dict[str, Any] = self._parts() | dict.fromkeys([*self._loaders(), "accelerator"])
        customs = (name for name in loads.parts_in(folder) if name.startswith("custom_"))
        if spare := [name for name in customs if name not in state]:
            raise sk.MismatchError(f"{folder} has {spare}, which no registered object is for")
        is_fsdp = self.distributed_type == "FSDP"
        left = [] if is_fsdp else list(self._models)
        for hook in self._load_model_state_pre_hook.values():
            hook(left, str(folder))

        is_sharded = job.is_sharded(self._models, self._optimizers)
        group = self._ranks.group if is_sharded else sk.ALONE
        if is_sharded or self.is_main_process:
            state["generators"] = sk.RngState()
        else:
            load_accelerator_state(folder, [], [], [], [], self.process_index)
        if models := _named("model", self._models if is_fsdp else left):
            loads.load(models, folder, weights_only, strict, group=group)
        # The models only name the optimizers' parameters here.
        parts = list(state)
        state |= _named("model", self._models)
        loads.load(state, folder, weights_only, group=group, parts=parts)

        for name, loader in self._loaders().items():
            loader.load_state_dict(state[name])
        self.step = state["accelerator"]["step"]
        self._warn_of_schedules(state["accelerator"]["processes"])

    def _warn_of_schedules(self, saved_processes: int) -> None:
        counts_ranks = any(s.step_with_optimizer and not s.split_batches for s in self._schedulers)
        if counts_ranks and saved_processes != self.num_processes and self.is_main_process:
            warnings.warn(
                f"Accelerate steps a scheduler once for each process, so the schedule that was "
                f"saved on {saved_processes} now runs at another pace on {self.num_processes}. "
                "Pass `step_scheduler_with_optimizer=False` to keep a schedule's pace",
                sk.CheckpointWarning,
                stacklevel=4,
            )

"""Accelerate's Accelerator, with checkpoints that Shardkeep saves in the background.

from shardkeep.accelerate import Accelerator
"""

import functools
import os
import re
import warnings
from pathlib import Path
from typing import Any

import accelerate
from accelerate.checkpointing import load_accelerator_state, save_accelerator_state

import shardkeep as sk
from shardkeep._plugins import folders, job
from shardkeep._plugins.saves import Saves
from shardkeep._plugins.switches import allows_pickle, wants_stock_saves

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


class Accelerator(accelerate.Accelerator):  # type: ignore[misc]
    """Takes the arguments of `accelerate.Accelerator`, and loads its checkpoints too."""

    @functools.cached_property
    def _saves(self) -> Saves:
        return Saves()

    @property
    def _ranks(self) -> job.Ranks:
        return job.Ranks(self.num_processes)

    def wait_for_checkpoint(self) -> None:
        """Waits until the last checkpoint is on the disk. Every rank must make the call."""
        self._ranks.on_each(self._saves.wait)

    def end_training(self) -> None:
        """Waits for the last checkpoint, and then does what the stock method does."""
        self._saves.close()
        super().end_training()

    def _parts(self) -> dict[str, Any]:
        """Everything but the models."""
        loaders = [one for one in self._dataloaders if getattr(one, "use_stateful_dataloader", 0)]
        return (
            _named("optimizer", self._optimizers)
            | _named("scheduler", self._schedulers)
            | _named("scaler", [] if self.scaler is None else [self.scaler])
            | _named("custom_checkpoint", self._custom_objects)
            | {name: loader.state_dict() for name, loader in _named("loader", loaders).items()}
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
        """Waits for the last save, and names the next. An unfinished folder is used again."""
        self._saves.wait()
        folder = Path(self.project_dir, "checkpoints", f"checkpoint_{self.save_iteration}")
        if self.is_main_process and _is_finished(folder):
            raise sk.ExistsError(
                f"{folder} exists. Call `load_state()` first, or set the project's `iteration`"
            )
        return folder

    def _run_save_hooks(self, folder: Path) -> dict[str, Any]:
        """Returns the models that no hook has taken it upon itself to save."""
        models, hooks = _named("model", self._models), self._save_model_state_pre_hook.values()
        weights = []
        if hooks and self.distributed_type != "FSDP":
            weights = [self.get_state_dict(model, unwrap=False) for model in self._models]
        left = list(weights)
        for hook in hooks:
            hook(self._models, left, str(folder))
        taken = [n for n, own in zip(models, weights, strict=False) if id(own) not in map(id, left)]
        # A hook that has put other weights in the place of a model's has not saved that model.
        if len(taken) + len(left) != len(weights):
            return models
        return {name: model for name, model in models.items() if name not in taken}

    def save_state(self, output_dir: Any = None, *args: Any, **kwargs: Any) -> Path:
        """Does what the stock method does, but returns before the checkpoint is on the disk."""
        project = self.project_configuration
        if self._leaves_save_to_stock():
            self._saves.wait()
            written: Path = super().save_state(output_dir, *args, **kwargs)
            if self.is_main_process:
                folders.remove_native_files(written)
            return written

        self._saves.wait()
        automatic = project.automatic_checkpoint_naming
        folder = self._ranks.on_each(self._next_folder)[0] if automatic else Path(output_dir)
        # Programs write files of their own into the folder as soon as the call has returned.
        folder.mkdir(parents=True, exist_ok=True)
        state = self._run_save_hooks(folder) | self._parts() | {"generators": sk.RngState()}
        state["accelerator"] = {"step": self.step, "processes": self.num_processes}
        # Many programs call `save_state` on the main process alone, as replicas allow.
        if job.is_sharded(self._models, self._optimizers):
            self._saves.start(state, folder, self._ranks.group)
        elif self.is_main_process:
            self._saves.start(state, folder, sk.ALONE)
        else:
            save_accelerator_state(folder, [], [], [], [], self.process_index, self.step)
        if self.is_main_process and automatic and project.total_limit is not None:
            self._saves.after_commit(lambda: _rotate(folder.absolute(), project.total_limit))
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
        # An unfinished save gets Shardkeep's error, which says so.
        if self._ranks.on_first(lambda: folders.is_native(folder) or any(folder.glob("*.shard"))):
            weights_only = (load_kwargs or {}).get("weights_only")
            self._load_native(folder, kwargs.get("strict", True), allows_pickle(weights_only))
        else:
            super().load_state(str(folder), load_kwargs, **kwargs)
        if input_dir is None:
            project = self.project_configuration
            project.iteration = max(project.iteration, _number_of(folder) + 1)

    def _load_native(self, folder: Path, strict: bool, allow_pickle: bool) -> None:
        saved, parts = job.parts_in(folder), self._parts()
        if spare := [name for name in saved if "custom_" in name and name not in parts]:
            raise sk.MismatchError(f"{folder} has {spare}, which no registered object is for")
        left = [] if self.distributed_type == "FSDP" else list(self._models)
        for hook in self._load_model_state_pre_hook.values():
            hook(left, str(folder))
        models = _named("model", self._models)
        wanted = [n for n, model in models.items() if model in left or n in saved]
        wanted = list(models) if self.distributed_type == "FSDP" else wanted

        is_sharded = job.is_sharded(self._models, self._optimizers)
        loaders = [name for name in parts if name.startswith("loader")]
        state: dict[str, Any] = {name: models[name] for name in wanted} | parts
        state |= dict.fromkeys([*loaders, "accelerator"])
        if is_sharded or self.is_main_process:
            state["generators"] = sk.RngState()
        else:
            load_accelerator_state(folder, [], [], [], [], self.process_index)
        load = functools.partial(
            sk.load,
            state,
            folder,
            group=self._ranks.group if is_sharded else sk.ALONE,
            by_position=True,
            allow_pickle=allow_pickle,
        )
        if wanted:
            policy: Any = "error" if strict else "report"
            load(parts=wanted, on_missing=policy, on_unexpected=policy)
        load(parts=[name for name in state if name not in wanted])

        stateful = [one for one in self._dataloaders if getattr(one, "use_stateful_dataloader", 0)]
        for name, loader in zip(loaders, stateful, strict=True):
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

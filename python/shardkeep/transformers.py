"""The Trainer of transformers, with checkpoints that Shardkeep saves in the background.

from shardkeep.transformers import Trainer
"""

import contextlib
import dataclasses
import functools
import json
import os
import re
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.trainer_callback import ExportableState, TrainerCallback
from transformers.trainer_utils import rotate_checkpoints

import shardkeep as sk
from shardkeep._plugins import folders, job, loads
from shardkeep._plugins.accelerate_fsdp1 import reload_optimizers
from shardkeep._plugins.saves import HasSaves
from shardkeep._plugins.switches import wants_stock_saves
from shardkeep._plugins.tier import Tier

__all__ = ["Trainer"]

_STATE_FILE = "trainer_state.json"
# For the callbacks that come with transformers: whether `on_save` opens the checkpoint's folder.
_OPENS_FOLDER: dict[str, Callable[[Any], Any]] = {
    "ClearMLCallback": lambda callback: callback._log_model,
    "DagsHubCallback": lambda callback: callback._log_artifacts,
    "DVCLiveCallback": lambda callback: callback._log_model == "all",
    "MLflowCallback": lambda callback: callback._log_artifacts,
    "SwanLabCallback": lambda callback: False,
    "TrackioCallback": lambda callback: False,
    "WandbCallback": lambda callback: callback._log_model == "checkpoint",
}


def _needs_checkpoint(callback: Any) -> bool:
    if type(callback).on_save is TrainerCallback.on_save:
        return False
    if known := _OPENS_FOLDER.get(type(callback).__name__):
        return bool(known(callback))
    return bool(getattr(callback, "needs_checkpoint", True))


def _is_not_of_a_checkpoint(name: str) -> bool:
    """Whether a file is one that a callback may have put into a checkpoint's folder."""
    return not re.fullmatch(
        r"(pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?|pytorch_model_fsdp.*"
        r"|optimizer(\.pt|\.bin|_\d+)|(scheduler|scaler)\.pt|rng_state(_\d+)?\.pth"
        r"|checkpoint-is-incomplete\.txt",
        name,
    )


def _is_finished(folder: Path) -> bool:
    """The stock class writes the state file last. A save on SIGTERM also sets a marker."""
    try:
        json.loads((folder / _STATE_FILE).read_bytes())
    except (FileNotFoundError, NotADirectoryError, json.JSONDecodeError):
        # Beside an index, the file is damaged or was removed, which must not pass unnoticed.
        return folders.is_native(folder)
    return not (folder / "checkpoint-is-incomplete.txt").exists()


def _newest_finished(run: Path) -> str | None:
    named = (found for found in run.glob("*") if re.fullmatch(r"checkpoint-\d+", found.name))
    for folder in sorted(named, key=lambda found: -int(found.name.split("-")[1])):
        if _is_finished(folder):
            return str(folder)
        warnings.warn(f"{folder} is passed over: it is unfinished", sk.CheckpointWarning, 1)
    return None


def _step_of(checkpoint: str | None) -> int:
    return int(checkpoint.rpartition("-")[2]) if checkpoint else 0


def _files_from(write: Callable[[str], object]) -> dict[str, bytes]:
    """The files that a function writes into the folder that it is given."""
    with tempfile.TemporaryDirectory() as folder:
        write(folder)
        files = filter(Path.is_file, Path(folder).rglob("*"))
        return {str(file.relative_to(folder)): file.read_bytes() for file in files}


class Trainer(HasSaves, transformers.Trainer):  # type: ignore[misc]
    """Takes the arguments of `transformers.Trainer`, and resumes from its checkpoints too."""

    # Set during `train`, unless the stock class saves.
    _tier: Tier | None = None

    @property
    def _ranks(self) -> job.Ranks:
        return job.Ranks(self.args.world_size)

    @functools.cached_property
    def _assets(self) -> dict[str, bytes]:
        """The files that stay the same during one `train`. A tokenizer's are slow to make."""
        model = self.accelerator.unwrap_model(self.model)
        tokenizer = self.processing_class or getattr(self.data_collator, "tokenizer", None)

        def write(folder: str) -> None:
            config = getattr(model, "config", None)
            if isinstance(config, transformers.PreTrainedConfig):
                config.architectures = [type(model).__name__.removeprefix("FSDP")]
                config.save_pretrained(folder)
            if generation := getattr(model, "generation_config", None):
                generation.to_json_file(Path(folder, "generation_config.json"))
            if tokenizer is not None:
                tokenizer.save_pretrained(folder)
            torch.save(self.args, Path(folder, "training_args.bin"))

        return _files_from(write)

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Trains as the stock class does, and returns when every checkpoint is on the disk."""
        self.__dict__.pop("_assets", None)
        run = Path(self.args.output_dir)
        tier = Tier(
            run,
            self._ranks,
            lambda: _step_of(_newest_finished(run)),
            lambda step: run / f"checkpoint-{step}",
        )
        self._tier = None if self._leaves_save_to_stock() else tier
        with contextlib.closing(self._saves):
            try:
                path = self._path_to_resume(run, resume_from_checkpoint)
                output = super().train(path, *args, **kwargs)
                tier.finish()
                return output
            finally:
                self._tier = None
                tier.leave()

    def _path_to_resume(self, run: Path, given: Any) -> Any:
        """A job that wants the newest checkpoint gets that of the local tier, if that is later."""
        tier = self._tier if self._tier is not None and self._tier.is_on else None
        if not given or (given is not True and tier is None):
            return given
        newest = self._ranks.on_first(lambda: _newest_finished(run))
        if given is not True and (
            newest is None or Path(given).resolve() != Path(newest).resolve()
        ):
            return given
        if tier is not None:
            newest = tier.recover(_step_of(newest), lambda: self._assets) or newest
        if newest is None:
            raise ValueError(f"There is no finished checkpoint in {run}")
        return str(newest)

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> Any:
        is_saved_anyway = self.control.should_save
        result = super()._maybe_log_save_evaluate(*args, **kwargs)
        step = self.state.global_step
        if self._tier is not None and self._tier.is_due(step) and not is_saved_anyway:
            files = self._generator_files() | {_STATE_FILE: self._state_text()}
            self._tier.save(self._parts(), step, files)
        return result

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        self.wait_for_checkpoint()
        return super()._finalize_training(*args, **kwargs)

    def _parts(self) -> dict[str, Any]:
        parts = {"model": self.model, "optimizer": self.optimizer, "scheduler": self.lr_scheduler}
        scaler = getattr(self.accelerator, "scaler", None)
        return parts if scaler is None else parts | {"scaler": scaler}

    def _group(self) -> Any:
        """Under DDP each rank acts alone, since only rank 0 may see the folder."""
        return self._ranks.group if job.is_sharded([self.model], [self.optimizer]) else sk.ALONE

    def _leaves_save_to_stock(self) -> bool:
        args, model = self.args, self.accelerator.unwrap_model(self.model)
        return bool(
            wants_stock_saves()
            # Other programs open these checkpoints, or each node keeps its own.
            or args.save_only_model
            or getattr(model, "peft_config", None)
            or (args.push_to_hub and args.hub_strategy != "end")
            or args.save_on_each_node
            # The ranks may answer SIGTERM at different moments.
            or (args.enable_jit_checkpoint and self.control.should_training_stop)
            # The state is not in the model and the optimizer, or not in memory that can be read.
            or self.is_deepspeed_enabled
            or args.device.type not in ("cpu", "cuda")
            or transformers.utils.is_sagemaker_mp_enabled()
        )

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        run = Path(self._get_output_dir(trial=trial))
        folder = run / f"checkpoint-{self.state.global_step}"
        follow = self._tier.follow_newest if self._tier is not None else lambda: None
        if self._leaves_save_to_stock():
            self._saves.wait()
            super()._save_checkpoint(model, trial)
            if self.args.should_save:
                folders.remove_native_files(folder)
            follow()
            return

        self.wait_for_checkpoint()
        if self.hp_search_backend is None and trial is None:
            self.store_flos()
        self._note_best(run)
        files = self._generator_files()
        if self.args.should_save:
            files |= self._assets | {_STATE_FILE: self._state_text()}
        if (group := self._group()) is not sk.ALONE or self.args.should_save:
            self._saves.start(self._parts(), folder, group, files, spare=_is_not_of_a_checkpoint)
        if self.args.should_save:
            rotate = functools.partial(
                rotate_checkpoints,
                output_dir=str(run),
                save_total_limit=self.args.save_total_limit,
                best_model_checkpoint=self.state.best_model_checkpoint,
                use_mtime=True,
            )
            self._saves.after_commit(follow)
            self._saves.after_commit(rotate)
        callbacks = self.callback_handler.callbacks
        if any(self._ranks.on_each(lambda: any(map(_needs_checkpoint, callbacks)))):
            self.wait_for_checkpoint()

    def _note_best(self, run: Path) -> None:
        if step := self.state.best_global_step:
            best = os.path.join(run, f"checkpoint-{step}")
            if step == self.state.global_step or os.path.exists(best):
                self.state.best_model_checkpoint = best

    def _generator_files(self) -> dict[str, bytes]:
        """On rank 0, every rank's generator states, in the files that the stock class reads."""
        everyones = self._ranks.gather(_files_from(self._save_rng_state))
        return {name: contents for files in everyones for name, contents in files.items()}

    def _state_text(self) -> bytes:
        """The contents of the state file, with the present states of the callbacks."""
        states: dict[str, list[Any]] = {}
        for callback in (*self.callback_handler.callbacks, self.control):
            if isinstance(callback, ExportableState):
                states.setdefault(type(callback).__name__, []).append(callback.state())
        for name, alike in states.items():
            self.state.stateful_callbacks[name] = alike if len(alike) > 1 else alike[0]
        return json.dumps(dataclasses.asdict(self.state), indent=2, sort_keys=True).encode()

    def _load_parts(self, folder: str, *names: str) -> None:
        parts = self._parts()
        state = {name: parts[name] for name in ("model", *names)}
        loads.load(state, folder, parts=names, group=self._group())

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        if folders.is_native(resume_from_checkpoint):
            self._load_parts(resume_from_checkpoint, "model")
        else:
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None or not folders.is_native(checkpoint):
            self._load_stock_optimizer(checkpoint)
        elif "scaler" in self._parts() and "scaler" in loads.parts_in(checkpoint):
            self._load_parts(checkpoint, "optimizer", "scheduler", "scaler")
        else:
            self._load_parts(checkpoint, "optimizer", "scheduler")

    def _load_stock_optimizer(self, checkpoint: str | None) -> None:
        # On several CPU ranks, older releases of the stock class fail to read their own files.
        on_cpus = self.args.device.type == "cpu" and self.args.world_size > 1
        if not (checkpoint and on_cpus and Path(checkpoint, "optimizer.pt").exists()):
            super()._load_optimizer_and_scheduler(checkpoint)
            if checkpoint is not None:
                reload_optimizers(self.accelerator, checkpoint, [self.model], [self.optimizer])
            return
        for name in "optimizer", "scheduler":
            saved = torch.load(Path(checkpoint, f"{name}.pt"), "cpu", weights_only=True)
            self._parts()[name].load_state_dict(saved)

    def _load_scaler(self, checkpoint: str | None) -> None:
        if checkpoint is None or not folders.is_native(checkpoint):
            super()._load_scaler(checkpoint)

    def _load_best_model(self) -> None:
        if folders.is_native(self.state.best_model_checkpoint):
            self._load_parts(self.state.best_model_checkpoint, "model")
        else:
            super()._load_best_model()

"""A run's checkpoints: when to save, what to keep, and where to resume."""

import signal
import threading
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal

from typing_extensions import Self, Unpack

from shardkeep._api import SaveHandle
from shardkeep._deferred_saves import hold_steps
from shardkeep._dispatch import open_call
from shardkeep._errors import ArgumentError, Error, in_engine
from shardkeep._extension import core
from shardkeep._introspection import type_name
from shardkeep._loader_workers import release_workers, shield_workers
from shardkeep._options import BackgroundOptions, ExportRules, LoadRules, Path, ResumeOptions
from shardkeep._ranks import ranks_of
from shardkeep._reports import CheckpointInfo, Label, ResumeResult, SaveReport

_Due = Literal["steps", "seconds", "signal"] | None
# In the order of Due.
_DUE: tuple[_Due, ...] = (None, "steps", "seconds", "signal")
# Destroying one waits for its save, and the garbage collector may run on that save's own threads.
_orphans: list[core.Checkpointer] = []


def preemption_signal() -> signal.Signals:
    """What the launcher passes on in time for a save: SIGTERM under torchrun, else SIGUSR1."""
    return signal.Signals(core.preemption_signal())


class Callbacks:
    """Override those that you want. Each is called on every rank."""

    def on_save_start(self, label: Label) -> None:
        """An exception fails the save."""

    def on_state_captured(self, label: Label, state: Any, extras: dict[str, Any]) -> None:
        """What it puts in `extras` is saved too. An exception fails the save."""

    def on_save_returned(self, label: Label) -> None:
        """An exception becomes a warning."""

    def on_committed(self, label: Label, report: SaveReport) -> None:
        """Runs on the save's thread, and must not call the Checkpointer."""

    def on_failed(self, label: Label, error: Error) -> None:
        """Runs on the save's thread, and must not call the Checkpointer."""

    def on_load_start(self) -> Mapping[str, Any] | None:
        """May return state by dotted names, as `overrides` has. An exception fails the resume."""

    def on_state_read(self, state: Any, extras: dict[str, Any]) -> None:
        """After a load, with the saved `extras`. An exception fails the resume."""

    def on_load_end(self, result: ResumeResult) -> None:
        """An exception becomes a warning."""


def _overridden(callbacks: object) -> dict[str, Any]:
    if callbacks is not None and not isinstance(callbacks, Callbacks):
        raise ArgumentError(f"it must be an instance of Callbacks, not {type_name(callbacks)}")
    names = [name for name in vars(Callbacks) if name.startswith("on_")]
    methods = {name: getattr(callbacks, name, None) for name in names}
    return {
        name: method
        for name, method in methods.items()
        if getattr(method, "__func__", None) is not getattr(Callbacks, name)
    }


class Checkpointer:
    """Saves to a run folder, in the background, and prunes it. Use it from one thread at a time.

    Making one is collective, and changes nothing in the folder. Leaving a `with` block closes it.
    A job that has not resumed may not save a step below the run's newest, unless `start_over` is
    set. The run's earlier checkpoints then stay, and retention leaves them alone.
    """

    def __init__(
        self,
        root: Path,
        *,
        start_over: bool = False,
        keep_last: int | None = None,
        keep_every: int | None = None,
        keep_best: int | None = None,
        metric: str = "",
        higher_is_better: bool = False,
        every_steps: int | None = None,
        every_seconds: float | None = None,
        signals: Iterable[int] = (),
        check_steps: int = 1,
        background: bool = True,
        assets: Any = None,
        export_every: int | None = None,
        export_rules: ExportRules | None = None,
        callbacks: Callbacks | None = None,
        quiet: bool = False,
        trace_file: Path | None = None,
        **options: Unpack[BackgroundOptions],
    ) -> None:
        if isinstance(signals, Iterator):
            signals = list(signals)
        given = dict(
            options,
            root=root,
            start_over=start_over,
            keep_last=keep_last,
            keep_every=keep_every,
            keep_best=keep_best,
            metric=metric,
            higher_is_better=higher_is_better,
            every_steps=every_steps,
            every_seconds=every_seconds,
            signals=signals,
            check_steps=check_steps,
            background=background,
            assets=assets,
            export_every=export_every,
            export_rules=export_rules,
            quiet=quiet,
            trace_file=trace_file,
            _callbacks=lambda: _overridden(callbacks),
        )
        _orphans.clear()
        self._thread = threading.get_ident()
        self._allow_pickle = given.get("allow_pickle", False)
        with in_engine():
            self._ranks = ranks_of(given.pop("group", None))
        with open_call(None, given, self._ranks) as call:
            self._run = core.Checkpointer(call, given)
        shield_workers(self, signals)

    def resume(
        self,
        state: Any,
        *,
        step: int | None = None,
        from_run: Path | None = None,
        initial: Path | None = None,
        initial_rules: LoadRules | None = None,
        initial_step: bool | None = None,
        **options: Unpack[ResumeOptions],
    ) -> ResumeResult:
        """Collective. Loads the run's newest checkpoint, else the initial one, else nothing.

        A damaged checkpoint is passed over with a warning. If all are, it raises CorruptError.
        Of the load options, only `device` and `allow_pickle` apply to `initial`, which has
        `initial_rules`. After an error, `state` is as it was unless `state_modified` is set.
        """
        given = dict(
            {"allow_pickle": self._allow_pickle, **options},
            step=step,
            from_run=from_run,
            initial=initial,
            initial_rules=initial_rules,
            initial_step=initial_step,
        )
        with open_call(state, given, self._ranks, loads=True) as call:
            return self._run.resume(call, state, given)

    def is_due(self, step: int) -> _Due:
        """Collective. Why this step should be saved, if it should. All ranks get one answer."""
        with in_engine():
            return _DUE[self._run.is_due(step)]

    def save(
        self,
        state: Any,
        step: int,
        *,
        epoch: int | None = None,
        tag: str = "",
        metrics: Mapping[str, float] | None = None,
        pinned: bool = False,
        exported: bool = False,
    ) -> SaveHandle:
        """Collective. Adds a checkpoint, as `async_save` does, and afterwards prunes."""
        given = {
            "step": step,
            "epoch": epoch,
            "tag": tag,
            "metrics": metrics,
            "pinned": pinned,
            "exported": exported,
            "allow_pickle": self._allow_pickle,
        }
        with open_call(state, given, self._ranks) as call:
            started = self._run.save(call, state, given)
            hold_steps(call.deferred_optimizers, started)
            return SaveHandle(started)

    def wait_staged(self) -> None:
        """As the last handle's."""
        with in_engine():
            self._run.wait_staged()

    def wait(self) -> None:
        """Not collective. Waits for the save and the pruning, and raises a failure of that save."""
        with in_engine():
            self._run.wait()

    def close(self) -> None:
        """As `wait`, and then frees the snapshot and stops catching signals."""
        release_workers(self)
        with in_engine():
            self._run.close()

    def steps(self) -> list[int]:
        """Not collective, and does not wait. Those that are committed, in increasing order."""
        with in_engine():
            return list(self._run.steps())

    def checkpoints(self) -> list[CheckpointInfo]:
        """Not collective, and does not wait. Oldest first."""
        with in_engine():
            return self._run.checkpoints()

    def pin(self, step: int, *, pinned: bool = True) -> None:
        """Collective. Keeps the newest checkpoint of a step from being pruned, or lets all go."""
        with in_engine():
            self._run.pin(step, pinned)

    def __del__(self) -> None:
        if hasattr(self, "_run") and threading.get_ident() != self._thread:
            _orphans.append(self._run)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

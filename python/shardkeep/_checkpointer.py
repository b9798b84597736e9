"""The public Checkpointer and its callbacks: when to save, what to keep, and where to resume.

The rules are the engine's (dcp/checkpointer.h). This module passes the arguments on, and keeps data
loaders' workers alive through the signals that a Checkpointer catches.
"""

import atexit
import os
import signal
import threading
import weakref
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
from shardkeep._options import (
    BackgroundOptions,
    ExportRules,
    LoadRules,
    Path,
    ResumeOptions,
    RetentionKeywords,
    documents,
)
from shardkeep._ranks import ranks_of
from shardkeep._reports import CheckpointInfo, Label, ResumeResult, SaveReport

_Due = Literal["steps", "seconds", "signal"] | None
# What `is_due` returns, indexed by the engine's enum Due.
_DUE: tuple[_Due, ...] = (None, "steps", "seconds", "signal")
# The engine objects of Checkpointers that were garbage-collected on another thread than their own.
# Destroying an engine object waits for its save, which would deadlock on that save's thread. So
# they stay here until the next Checkpointer is made.
_orphans: list[core.Checkpointer] = []
# The open Checkpointers that have a local tier, each with the id of the process that made it.
_with_tier: "weakref.WeakKeyDictionary[Checkpointer, int]" = weakref.WeakKeyDictionary()


@atexit.register
def _close_tiers() -> None:
    """A script that never calls `close` must not leave its last step in the nodes' memory."""
    for run, process in list(_with_tier.items()):
        if process == os.getpid():
            run._leave()


def preemption_signal() -> signal.Signals:
    """The signal that the launcher passes on to its ranks in time for a save.

    That is SIGTERM under torchrun, and otherwise SIGUSR1. Use it as `Checkpointer(root,
    signals=[preemption_signal()])`.
    """
    return signal.Signals(core.preemption_signal())


class Callbacks:
    """Methods that a Checkpointer calls around its saves and resumes, on every rank.

    Subclass this, override the methods that you want, and pass an instance as `callbacks`.

    A save calls:
        on_save_start(label)
        on_state_captured(label, state, extras)
        on_save_returned(label)
        on_committed(label, report) or on_failed(label, error), perhaps before on_save_returned

    A resume calls:
        on_load_start()
        on_state_read(state, extras), unless the run starts afresh
        on_load_end(result)
    """

    def on_save_start(self, label: Label) -> None:
        """Called before the state is captured. An exception fails the save on all ranks.

        Args:
            label: The step, epoch, tag and metrics that were given to `save`.
        """

    def on_state_captured(self, label: Label, state: Any, extras: dict[str, Any]) -> None:
        """Called once the state is captured. An exception fails the save on all ranks.

        Args:
            label: The step, epoch, tag and metrics that were given to `save`.
            state: The state that was given to `save`.
            extras: An empty dict. Plain values and whole tensors that you put in it are saved too,
                and `on_state_read` gets them back.
        """

    def on_save_returned(self, label: Label) -> None:
        """Called as `save` returns, perhaps before the commit. An exception becomes a warning.

        Args:
            label: The step, epoch, tag and metrics that were given to `save`.
        """

    def on_committed(self, label: Label, report: SaveReport) -> None:
        """Called when the checkpoint is durable. An exception becomes a warning.

        With a local tier, that is when it is there and mirrored, and `report.local` is True.
        A background save calls this on its own thread, so do not call the Checkpointer here. The
        next save waits for this method, so hand slow work to a thread of your own.

        Args:
            label: The step, epoch, tag and metrics that were given to `save`.
            report: The save's report, whose `path` is the new checkpoint.
        """

    def on_failed(self, label: Label, error: Error) -> None:
        """Called when a save has failed. An exception becomes a warning.

        A background save calls this on its own thread, so do not call the Checkpointer here.

        Args:
            label: The step, epoch, tag and metrics that were given to `save`.
            error: Why the save failed.
        """

    def on_load_start(self) -> Mapping[str, Any] | None:
        """Called as `resume` begins. An exception fails the resume on all ranks.

        Returns:
            None, or a dict from dotted names to whole tensors or plain values. These are loaded in
                place of the saved ones, and also when the run starts afresh.
        """

    def on_state_read(self, state: Any, extras: dict[str, Any]) -> None:
        """Called after a checkpoint is loaded. An exception fails the resume on all ranks.

        Args:
            state: The state that was given to `resume`, now filled.
            extras: What `on_state_captured` added to that checkpoint.
        """

    def on_load_end(self, result: ResumeResult) -> None:
        """Called as `resume` ends. An exception becomes a warning.

        Args:
            result: What `resume` is about to return.
        """


def _overridden(callbacks: object) -> dict[str, Any]:
    """The methods that `callbacks` overrides, by name. The engine calls no others."""
    if callbacks is not None and not isinstance(callbacks, Callbacks):
        raise ArgumentError(f"it must be an instance of Callbacks, not {type_name(callbacks)}")
    names = [name for name in vars(Callbacks) if name.startswith("on_")]
    methods = {name: getattr(callbacks, name, None) for name in names}
    functions = {name: getattr(method, "__func__", None) for name, method in methods.items()}
    return {name: methods[name] for name in names if functions[name] is not vars(Callbacks)[name]}


@documents(RetentionKeywords, BackgroundOptions)
class Checkpointer:
    """Looks after a run folder: resumes, says when to save, saves in the background, and prunes.

        with Checkpointer("runs/first", keep_last=3, every_steps=100) as run:
            for step in range(run.resume(state).step + 1, 1001):
                train()
                if run.is_due(step):
                    run.save(state, step)

    Every rank must make the Checkpointer, and that changes nothing in the folder. Use it from one
    thread at a time. Leaving a `with` block closes it.

    After each commit, the checkpoints that no `keep_` rule keeps are removed. With no rule, all
    stay. The newest, the pinned, the damaged, and those outside this job's history always stay.

    Args:
        root: The run folder, which all ranks must share and which need not exist: a path, a URL or
            a `Location`.
        start_over (default False): Let a job that has not resumed save a step below the run's
            newest, and let `resume` start afresh beside files that it cannot resume from. The
            earlier checkpoints stay. `resume` still resumes if it can.
        incremental (default True): Take the tensors that have not changed over from an earlier
            checkpoint, by hard links or by copies within a bucket, and write only the rest. Each
            checkpoint is whole by itself either way.
        every_steps (default None): `is_due` asks for a save at each multiple of this step count.
        every_seconds (default None): `is_due` asks for a save this long after the last one.
        signals (default ()): Signals to catch until `close`, such as `[preemption_signal()]`.
            `is_due` asks for a save once any rank has had one. DataLoader workers survive them.
        check_steps (default 1): The ranks compare clocks and signals at each multiple of this step
            count, which takes a round of messages.
        local (default None): A folder on each node's tmpfs or own disk, such as "/dev/shm". Every
            save goes to that *local tier*, and only some go on to `root`, behind training.
        durable_every (default None): With `local`, a checkpoint reaches `root` every so many steps.
            None means as often as `root` keeps up. Pinned and exported saves, a save after a
            signal, and the last one before `close` always reach it.
        mirrors (default 1): How many other nodes keep a copy of each local file, and so how many
            nodes may be lost at once.
        background (default True): With False, `save` returns only after the commit.
        assets (default None): Config and tokenizer files to keep in each checkpoint, for exports to
            Hugging Face: a path, an object with `save_pretrained`, a dict from file names to
            contents, or a list of those. Only rank 0's count.
        export_every (default None): Also export each save whose step is a multiple of this, into
            the run folder. Exports are never pruned.
        export_rules (default None): What to export, and in which format. See ExportRules.
        callbacks (default None): An instance of a subclass of Callbacks.
        quiet (default False): Drop the line that rank 0 logs for each save, resume and removal, to
            the logger "shardkeep" at level INFO. Warnings stay.
        trace_file (default None): A local file to which rank 0 adds the timings of all ranks, in
            the JSON that Perfetto opens.

    Raises:
        ArgumentError: An option is wrong, or the ranks disagree on one.
        TimeoutError: A rank is absent.
    """

    def __init__(
        self,
        root: Path,
        *,
        start_over: bool = False,
        incremental: bool = True,
        keep_last: int | None = None,
        keep_every: int | None = None,
        keep_best: int | None = None,
        metric: str = "",
        higher_is_better: bool = False,
        every_steps: int | None = None,
        every_seconds: float | None = None,
        signals: Iterable[int] = (),
        check_steps: int = 1,
        local: Path | None = None,
        durable_every: int | None = None,
        mirrors: int = 1,
        background: bool = True,
        assets: Any = None,
        export_every: int | None = None,
        export_rules: ExportRules | None = None,
        callbacks: Callbacks | None = None,
        quiet: bool = False,
        trace_file: Path | None = None,
        **options: Unpack[BackgroundOptions],
    ) -> None:
        """Opens the run folder `root`. The class's docstring explains every argument."""
        if isinstance(signals, Iterator):
            signals = list(signals)
        given = dict(
            options,
            root=root,
            start_over=start_over,
            incremental=incremental,
            keep_last=keep_last,
            keep_every=keep_every,
            keep_best=keep_best,
            metric=metric,
            higher_is_better=higher_is_better,
            every_steps=every_steps,
            every_seconds=every_seconds,
            signals=signals,
            check_steps=check_steps,
            local=local,
            durable_every=durable_every,
            mirrors=mirrors,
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
        if local is not None:
            _with_tier[self] = os.getpid()

    @documents(ResumeOptions)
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
        """Loads the run's newest checkpoint, if there is one. Every rank must make the call.

        If the run has no checkpoint, this loads `from_run`, else `initial`, else nothing. A damaged
        checkpoint is passed over with a warning. After an error, `state` is as it was unless the
        error's `state_modified` is True.

        The keywords at the end apply to the checkpoints of the run and of `from_run`. Only `device`
        and `allow_pickle` apply to `initial` too.

        Args:
            state: What to fill in place, as in `load`.
            step (default None): Load the checkpoint of this step instead of the newest. The next
                save then gives up the later steps, and retention may remove them.
            from_run (default None): Another run folder, or one checkpoint, to resume from while
                this run has no checkpoint. It is only read.
            initial (default None): What to start from if there is nothing to resume, such as
                pretrained weights: any path that `load` takes.
            initial_rules (default None): The load options for `initial`. See LoadRules.
            initial_step (default None): Whether to count on from the step of `initial` instead of
                from 0. None means yes if the whole state or a scheduler is taken from it.
            allow_pickle (default as in the Checkpointer): Unpickle values that were saved with
                pickle, which can run any code.

        Returns:
            A ResumeResult. Training goes on at its `step` plus 1.

        Raises:
            NotFoundError: `step`, `from_run` or `initial` is needed and does not exist.
            CorruptError: Every checkpoint of the run is damaged.
            MismatchError: The checkpoint does not fit `state`, or it is in doubt which checkpoint
                is the newest.
            Error: Another subclass, as in `load`.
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
        """Says whether to save now, and why. Every rank must make the call, once a step.

        Args:
            step: The step that has just been trained.

        Returns:
            None, or "steps" for `every_steps`, "seconds" for `every_seconds`, or "signal" for
                `signals`. All ranks get the same answer. A signal is reported only once: save,
                close and exit.

        Raises:
            TimeoutError: A rank is absent.
        """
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
        """Adds a checkpoint to the run, and afterwards prunes. Every rank must make the call.

        As in `async_save`, the call returns once this rank has copied what it is to write.

        Args:
            state: What to save, as in `shardkeep.save`.
            step: The step that has just been trained, which `resume` gives back.
            epoch (default None): An epoch to record with the checkpoint.
            tag (default ""): A text to record with the checkpoint.
            metrics (default None): Numbers to record by name, such as `{"loss": 2.1}`, for
                `keep_best`. Only rank 0's count.
            pinned (default False): Keep this checkpoint whatever the retention rules say.
            exported (default False): Also export this checkpoint, by `export_rules`.

        Returns:
            A SaveHandle, which you may drop. A failure to write is then raised by the next `save`,
                `wait` or `close`.

        Raises:
            ExistsError: The run is beyond `step`, the job has not resumed, and `start_over` is off.
            Error: Another subclass, as in `async_save`, or the failure of the previous save.
        """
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
        """Waits until the last save has copied every tensor, so that the state may change.

        This rank may make the call alone. Only a `deferred` save can still be copying.
        """
        with in_engine():
            self._run.wait_staged()

    def wait(self) -> None:
        """Waits for the save and the pruning that are under way. This rank may make the call alone.

        With a local tier, also waits for the checkpoints that are on their way to the run folder.

        Raises:
            Error: The failure of that save, unless this rank has already been told of it.
        """
        with in_engine():
            self._run.wait()

    def close(self) -> None:
        """Waits as `wait` does, frees the copy of the state, and stops catching signals.

        Afterwards `resume`, `is_due` and `save` fail. Without a local tier, this rank may make the
        call alone. With one, every rank must make it: the last checkpoint is copied to the run
        folder, and the local files are removed. If the copy fails, `close` may be called again.

        Raises:
            Error: The failure of the last save, unless this rank has already been told of it.
        """
        self._close(after_error=False)

    def _close(self, after_error: bool) -> None:
        _with_tier.pop(self, None)
        release_workers(self)
        with in_engine():
            self._run.close(after_error)

    def _leave(self) -> None:
        """Runs the engine's destructor, which leaves a save's failure to the exit status."""
        with in_engine():
            self._run.destroy()

    def steps(self) -> list[int]:
        """Returns the steps of the run's committed checkpoints, in increasing order.

        This rank may make the call alone. It does not wait for a save that is under way, and leaves
        out other trainers' checkpoints.
        """
        with in_engine():
            return list(self._run.steps())

    def checkpoints(self) -> list[CheckpointInfo]:
        """Returns a CheckpointInfo for each checkpoint of the run, oldest first.

        This rank may make the call alone. It does not wait for a save that is under way, and leaves
        out other trainers' checkpoints.
        """
        with in_engine():
            return self._run.checkpoints()

    def pin(self, step: int, *, pinned: bool = True) -> None:
        """Protects a checkpoint from pruning, or ends that. Every rank must make the call.

        Args:
            step: The step of the checkpoint.
            pinned (default True): True pins the newest checkpoint of that step. False unpins all
                checkpoints of that step.

        Raises:
            NotFoundError: The run has no checkpoint of that step.
        """
        with in_engine():
            self._run.pin(step, pinned)

    def __del__(self) -> None:
        if hasattr(self, "_run") and threading.get_ident() != self._thread:
            _orphans.append(self._run)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        # After an exception, the other ranks may never get here.
        is_orderly = error is None or (isinstance(error, SystemExit) and not error.code)
        self.close() if is_orderly else self._close(after_error=True)

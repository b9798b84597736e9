"""Keeps data loaders' workers alive through the signals that a Checkpointer catches.

torchrun and mpirun signal a rank's whole process group. If a worker died of the signal, the
training loop would raise before it could save. Workers stay in the group, so other signals still
reach them. The Checkpointer calls `shield_workers` and `release_workers`.
"""

import atexit
import contextlib
import functools
import gc
import multiprocessing
import os
import queue
import signal
import threading
import weakref
from collections.abc import Callable, Iterable
from multiprocessing import forkserver, util
from multiprocessing.process import BaseProcess
from typing import Any, NoReturn

from torch.utils.data import _utils, dataloader

_Signals = frozenset[int]

_REAP_TIMEOUT_S = 5
# The signals that each open Checkpointer catches.
_caught: weakref.WeakKeyDictionary[object, _Signals] = weakref.WeakKeyDictionary()


def shield_workers(owner: object, signals: Iterable[int] | int | None) -> None:
    """Makes workers survive `signals`: those that run now, and those that start later.

    New workers are covered until `owner` is released or garbage-collected.
    """
    if not isinstance(signals, Iterable):
        signals = [] if signals is None else [signals]
    if not (numbers := frozenset(map(int, signals))):
        return
    _caught[owner] = numbers
    _wrap_start()
    _retire_fork_server(numbers)
    if not multiprocessing.active_children():
        return
    # torch keeps no list of its running loaders, so search all objects for them.
    for found in gc.get_objects():
        if issubclass(type(found), dataloader._BaseDataLoaderIter):
            _shield_running(found, numbers)


def release_workers(owner: object) -> None:
    """Stops shielding new workers from the signals of `owner`."""
    _caught.pop(owner, None)


class _CallWhenUnpickled:
    """An object whose unpickling calls `function`, and so runs it in the receiving process."""

    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


def _shield_running(iterator: Any, signals: _Signals) -> None:
    """Shields the workers of a running loader, by sending each a call on its task queue."""
    if getattr(iterator, "_shutdown", True):
        return
    for worker, tasks in zip(iterator._workers, iterator._index_queues, strict=False):
        tasks.put(_CallWhenUnpickled(_withstand_between_tasks, signals))
        _keep_terminable(worker, signals)
        if _uses_fork_server(worker):
            # If the signal kills this worker's server, multiprocessing takes the worker for dead,
            # and the rank's exit may wait for a pipe that the worker holds. Closing the handle
            # tells the worker that the rank has ended.
            util.Finalize(worker._popen, worker._popen.finalizer, exitpriority=-1)


@functools.cache
def _retire_fork_server(_signals: _Signals) -> None:
    """Makes multiprocessing launch a new fork server, which will have the signals blocked.

    The old server keeps running for its children. The cache makes this happen once for each set of
    signals.
    """
    forkserver._forkserver._forkserver_pid = None  # type: ignore[attr-defined]


@functools.cache
def _wrap_start() -> None:
    """Patches `Process.start`, once, so that each new worker starts shielded.

    The patch is never removed. A fork server keeps the signal mask that it started with, so every
    later child of that server needs its mask restored.
    """
    start = BaseProcess.start

    @functools.wraps(start)
    def start_shielded(process: Any) -> None:
        signals = _Signals().union(*_caught.values())
        is_worker = bool(signals) and _is_worker(process)
        if not is_worker and not _uses_fork_server(process):
            start(process)
            return
        # A blocked signal stays blocked through fork and exec, which protects the worker until it
        # has set its own handlers.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signals)
        try:
            if is_worker:
                process._target = functools.partial(_work, process._target, signals, mask)
            else:
                restore = (signal.pthread_sigmask, signal.SIG_SETMASK, mask)
                process._signal_mask = _CallWhenUnpickled(*restore)
            start(process)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        if is_worker:
            _keep_terminable(process, signals)

    BaseProcess.start = start_shielded  # type: ignore[method-assign, assignment]


def _is_worker(process: Any) -> bool:
    """Whether `process` runs the worker loop of torch's or torchdata's data loader."""
    target: Any = getattr(process, "_target", None)
    is_loop = getattr(target, "__name__", None) == "_worker_loop"
    return is_loop and target.__module__.startswith(("torch.", "torchdata."))


def _uses_fork_server(process: Any) -> bool:
    method = getattr(process, "_start_method", "")
    return (multiprocessing.get_start_method() if method is None else method) == "forkserver"


def _keep_terminable(worker: Any, signals: _Signals) -> None:
    """Makes `worker.terminate()` kill a worker that now survives SIGTERM.

    The loader's shutdown and the interpreter's exit both rely on that method to end a worker.
    """
    if signal.SIGTERM in signals:
        worker._popen.terminate = functools.partial(_kill, weakref.proxy(worker._popen))


def _kill(popen: Any) -> None:
    # torch's handler of SIGCHLD raises RuntimeError if it sees the killed worker before `wait` has
    # reaped it.
    with contextlib.suppress(RuntimeError):
        popen.kill()
        popen.wait(_REAP_TIMEOUT_S)


# The functions below run in a worker process.


def _work(
    loop: Callable[..., None], signals: _Signals, mask: Iterable[int], *args: Any, **kwargs: Any
) -> None:
    """A new worker's entry point: sets the handlers, unblocks the signals, and runs `loop`."""
    # The loop would install torch's handler of SIGTERM over the one from `_withstand`. So install
    # torch's handlers first, and disable the loop's call.
    _utils.signal_handling._set_worker_signal_handlers()
    _utils.signal_handling._set_worker_signal_handlers = lambda: None
    _withstand(signals)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    loop(*args, **kwargs)


def _withstand_between_tasks(signals: _Signals) -> NoReturn:
    """Shields a running worker. Called as the worker unpickles an item of its task queue."""
    _withstand(signals)
    # The worker's loop treats queue.Empty as a wait that brought no task, and goes on.
    raise queue.Empty


def _withstand(signals: _Signals) -> None:
    """Makes this worker ignore `signals`, and end when its rank ends."""
    for number in signals:
        if number in (signal.SIGTERM, signal.SIGINT):
            # Use an empty handler and not SIG_IGN. A subprocess of the dataset would inherit
            # SIG_IGN, and could then not be ended.
            signal.signal(number, lambda *_: None)
            signal.siginterrupt(number, False)
            # While the interpreter exits, which is slow with torch, it puts the default action back
            # in place of a Python handler. It leaves SIG_IGN alone.
            atexit.register(signal.signal, number, signal.SIG_IGN)
        else:
            signal.signal(number, signal.SIG_IGN)
    _end_with_rank()


@functools.cache
def _end_with_rank() -> None:
    """Starts a thread that ends this worker as soon as its rank has ended.

    torch's own watchdog checks only between tasks. Under a fork server it also watches the server
    instead of the rank, so there it is turned off.
    """
    rank = multiprocessing.parent_process()
    assert rank is not None
    if os.getppid() != rank.pid:
        _utils.worker.ManagerWatchdog.is_alive = lambda _: True

    def watch() -> None:
        rank.join()
        os._exit(0)

    threading.Thread(target=watch, name="shardkeep-rank-watch", daemon=True).start()

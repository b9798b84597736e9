"""Keeps data loaders' workers alive through the signals that a Checkpointer catches.

torchrun and mpirun signal a rank's whole process group. A worker that died of it would make the
training loop raise before the save. Workers stay in the group, so other signals still reach them.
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
from multiprocessing import forkserver
from multiprocessing.process import BaseProcess
from typing import Any, NoReturn

from torch.utils.data import _utils, dataloader

_Signals = frozenset[int]

_REAP_TIMEOUT_S = 5
_caught: weakref.WeakKeyDictionary[object, _Signals] = weakref.WeakKeyDictionary()


def shield_workers(owner: object, signals: Iterable[int] | int | None) -> None:
    """Covers the workers that run now, and those that start until `owner` is released or gone."""
    if not isinstance(signals, Iterable):
        signals = [] if signals is None else [signals]
    if not (numbers := frozenset(map(int, signals))):
        return
    _caught[owner] = numbers
    _wrap_start()
    _retire_fork_server(numbers)
    if not multiprocessing.active_children():
        return
    # torch keeps no list of its loaders.
    for found in gc.get_objects():
        if issubclass(type(found), dataloader._BaseDataLoaderIter):
            _shield_running(found, numbers)


def release_workers(owner: object) -> None:
    _caught.pop(owner, None)


class _OnUnpickle:
    """Makes a call in the process that unpickles it."""

    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


def _shield_running(iterator: Any, signals: _Signals) -> None:
    if getattr(iterator, "_shutdown", True):
        return
    for worker, tasks in zip(iterator._workers, iterator._index_queues, strict=False):
        tasks.put(_OnUnpickle(_withstand_between_tasks, signals))
        _keep_terminable(worker, signals)


@functools.cache
def _retire_fork_server(_signals: _Signals) -> None:
    """Has the next start launch a server with the signals blocked. One that runs keeps running."""
    forkserver._forkserver._forkserver_pid = None  # type: ignore[attr-defined]


@functools.cache
def _wrap_start() -> None:
    """The wrapper stays for good, because a fork server keeps the mask that it started with."""
    start = BaseProcess.start

    @functools.wraps(start)
    def start_shielded(process: Any) -> None:
        signals = _Signals().union(*_caught.values())
        is_worker = bool(signals) and _is_worker(process)
        if not is_worker and not _uses_fork_server(process):
            start(process)
            return
        # A mask outlasts fork and exec, so it covers a worker until that has its handlers.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signals)
        try:
            if is_worker:
                process._target = functools.partial(_work, process._target, signals, mask)
            else:
                restore = (signal.pthread_sigmask, signal.SIG_SETMASK, mask)
                process._signal_mask = _OnUnpickle(*restore)
            start(process)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        if is_worker:
            _keep_terminable(process, signals)

    BaseProcess.start = start_shielded  # type: ignore[method-assign, assignment]


def _is_worker(process: Any) -> bool:
    """Whether it runs the worker loop of torch or of torchdata."""
    target: Any = getattr(process, "_target", None)
    is_loop = getattr(target, "__name__", None) == "_worker_loop"
    return is_loop and target.__module__.startswith(("torch.", "torchdata."))


def _uses_fork_server(process: Any) -> bool:
    method = getattr(process, "_start_method", "")
    return (multiprocessing.get_start_method() if method is None else method) == "forkserver"


def _keep_terminable(worker: Any, signals: _Signals) -> None:
    """The loader and the interpreter's exit both end a worker by this method, with SIGTERM."""
    if signal.SIGTERM in signals:
        worker._popen.terminate = functools.partial(_kill, weakref.proxy(worker._popen))


def _kill(popen: Any) -> None:
    # torch's handler of SIGCHLD raises if it sees a killed worker before that is reaped.
    with contextlib.suppress(RuntimeError):
        popen.kill()
        popen.wait(_REAP_TIMEOUT_S)


# The rest runs in a worker.


def _work(
    loop: Callable[..., None], signals: _Signals, mask: Iterable[int], *args: Any, **kwargs: Any
) -> None:
    # The loop would set torch's handler of SIGTERM over the one that withstands it.
    _utils.signal_handling._set_worker_signal_handlers()
    _utils.signal_handling._set_worker_signal_handlers = lambda: None
    _withstand(signals)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    loop(*args, **kwargs)


def _withstand_between_tasks(signals: _Signals) -> NoReturn:
    _withstand(signals)
    # The worker's loop takes this for a wait that has brought no task.
    raise queue.Empty


def _withstand(signals: _Signals) -> None:
    for number in signals:
        if number in (signal.SIGTERM, signal.SIGINT):
            # A program that the dataset runs would inherit SIG_IGN, and could not be ended.
            signal.signal(number, lambda *_: None)
            signal.siginterrupt(number, False)
            # The interpreter's exit, which is slow with torch, would put the default action back.
            atexit.register(signal.signal, number, signal.SIG_IGN)
        else:
            signal.signal(number, signal.SIG_IGN)
    _end_with_rank()


@functools.cache
def _end_with_rank() -> None:
    """torch's own watch runs only between tasks, and takes a fork server for the rank."""
    rank = multiprocessing.parent_process()
    assert rank is not None
    if os.getppid() != rank.pid:
        _utils.worker.ManagerWatchdog.is_alive = lambda _: True

    def watch() -> None:
        rank.join()
        os._exit(0)

    threading.Thread(target=watch, name="shardkeep-rank-watch", daemon=True).start()

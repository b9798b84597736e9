"""The Future that `async_save` returns."""

import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import shardkeep as sk
from shardkeep.compat._failures import catchable


class Upload(Future[sk.SaveReport]):
    """The result of a background save, which a thread completes when the save ends.

    That thread only peeks at the result. A failure counts as seen once the program calls `result`
    or `exception`, and until then it also fails the next save.
    """

    def __init__(self, handle: sk.SaveHandle) -> None:
        super().__init__()
        self._handle = handle
        self.set_running_or_notify_cancel()
        threading.Thread(target=self._watch, name="shardkeep").start()

    def _watch(self) -> None:
        try:
            self.set_result(self._handle._save.peek())
        except sk.Error as error:
            self.set_exception(catchable(error))

    def _mark_failure_seen(self, ask: Callable[[float | None], Any], timeout: float | None) -> Any:
        if super().exception(timeout) is not None:
            with contextlib.suppress(sk.Error):
                self._handle.result()
        return ask(0)

    def result(self, timeout: float | None = None) -> sk.SaveReport:
        report: sk.SaveReport = self._mark_failure_seen(super().result, timeout)
        return report

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error: BaseException | None = self._mark_failure_seen(super().exception, timeout)
        return error

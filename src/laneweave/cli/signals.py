"""Turn termination signals into exceptions, so that ``finally`` blocks remove temporary files and stop workers."""

import signal
import sys
import threading
import time
from _thread import interrupt_main
from contextlib import AbstractContextManager
from types import FrameType

from laneweave.cli.console import print_message

SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
CLEANUP_GRACE_S = 5.0
"""Repeated signals are ignored for this long, because users press Ctrl-C twice and `timeout` signals twice."""


class StopOnSignals(AbstractContextManager[None]):
    """Raises ``KeyboardInterrupt`` in the block on a signal, and then exits with status 128 + the signal number."""

    def __enter__(self) -> None:
        self._signal_number = 0
        self._grace_deadline_s = 0.0
        # A signal that the parent process ignores stays ignored, as under nohup.
        self._previous_handlers = {
            number: signal.signal(number, self._handle_signal)
            for number in SIGNALS
            if signal.getsignal(number) != signal.SIG_IGN
        }
        self._previous_unraisable_hook = sys.unraisablehook
        sys.unraisablehook = self._handle_unraisable

    def __exit__(self, *_: object) -> None:
        # The exception type is irrelevant, because libraries convert an interrupt into errors of their own.
        if self._signal_number:
            for number in self._previous_handlers:
                signal.signal(number, signal.SIG_IGN)
            print_message("Stopped")
            sys.exit(128 + self._signal_number)
        for number, handler in self._previous_handlers.items():
            signal.signal(number, handler)
        sys.unraisablehook = self._previous_unraisable_hook

    def _handle_signal(self, number: int, _: FrameType | None) -> None:
        if time.monotonic() >= self._grace_deadline_s:
            self._signal_number = number
            self._grace_deadline_s = time.monotonic() + CLEANUP_GRACE_S
            raise KeyboardInterrupt

    def _handle_unraisable(self, unraisable: sys.UnraisableHookArgs) -> None:
        """Resend an interrupt that Python discarded in a destructor or C callback. numba's compiler has many."""
        if not self._signal_number:
            self._previous_unraisable_hook(unraisable)
        elif unraisable.exc_type is KeyboardInterrupt:
            self._grace_deadline_s = 0.0
            threading.Timer(0.01, interrupt_main, [self._signal_number]).start()

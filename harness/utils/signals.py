"""Handlers for SIGINT and SIGTERM. Both stop a command; training defers them until it can checkpoint."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager


class Terminated(KeyboardInterrupt):
    """Raised on SIGTERM, which a cluster scheduler sends before SIGKILL."""


def raise_on_sigterm() -> AbstractContextManager[None]:
    def raise_terminated(signal_number: int, frame: object) -> None:
        raise Terminated

    return _install_handler([signal.SIGTERM], raise_terminated)


class DeferredInterrupt:
    """Defer SIGINT and SIGTERM until `raise_if_requested()`.

    A second SIGINT raises immediately. A second SIGTERM stays deferred, as schedulers may send it twice.
    """

    def __init__(self) -> None:
        self.pending: KeyboardInterrupt | None = None
        self._is_immediate = False

    def handle_signal(self, signal_number: int, frame: object) -> None:
        is_repeated_sigint = self.pending and signal_number == signal.SIGINT
        self.pending = KeyboardInterrupt() if signal_number == signal.SIGINT else Terminated()
        if is_repeated_sigint or self._is_immediate:
            self._is_immediate = False
            raise self.pending

    def raise_if_requested(self) -> None:
        if self.pending:
            raise self.pending

    @contextmanager
    def raise_immediately(self) -> Iterator[None]:
        """Raise on a signal immediately within this block, which must be safe to interrupt anywhere."""
        self._is_immediate = True
        try:
            self.raise_if_requested()
            yield
        finally:
            self._is_immediate = False


@contextmanager
def defer_interrupts() -> Iterator[DeferredInterrupt]:
    """Defer SIGINT and SIGTERM in this block, and raise a pending one when it exits."""
    interrupt = DeferredInterrupt()
    try:
        with _install_handler([signal.SIGINT, signal.SIGTERM], interrupt.handle_signal):
            yield interrupt
    except Exception:  # a failing job must not suppress the pending signal
        interrupt.raise_if_requested()
        raise
    interrupt.raise_if_requested()


@contextmanager
def _install_handler(
    signal_numbers: list[signal.Signals], handler: Callable[[int, object], None]
) -> Iterator[None]:
    """Install `handler` for this block: only in the main thread, and not for ignored signals."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for signal_number in signal_numbers:
                if signal.getsignal(signal_number) not in (signal.SIG_IGN, None):
                    stack.callback(signal.signal, signal_number, signal.signal(signal_number, handler))
        yield

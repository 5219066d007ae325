"""Ctrl-C and SIGTERM, deferred until the train state can be saved."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator
from types import FrameType

# A signal to a process group comes twice if a wrapper, such as `uv run`, passes it on.
_DUPLICATE_SIGNAL_SECONDS = 1


class Interrupted(KeyboardInterrupt):
    def __init__(self, signal_number: int, message: str = "Stopped.") -> None:
        super().__init__(message)
        self.signal_number = signal_number


class Interrupts:
    """While entered, the first signal is only recorded in `received`. A later Ctrl-C raises."""

    def __init__(self) -> None:
        self.received: int | None = None
        self._received_at, self._immediate = 0.0, False

    def __enter__(self) -> "Interrupts":
        in_main_thread = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM) if in_main_thread else ()
        self._previous = {number: signal.signal(number, self._handle) for number in numbers}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    @contextlib.contextmanager
    def allow_abort(self) -> Iterator[None]:
        """A block that the first signal leaves at once, because it changes no state."""
        with contextlib.suppress(_Abort):
            self._immediate = True
            try:
                yield
            finally:
                self._immediate = False

    def _handle(self, number: int, _: FrameType | None) -> None:
        if self.received is None:
            self.received, self._received_at = number, time.monotonic()
            if self._immediate:
                raise _Abort
        elif (
            number == signal.SIGINT
            and time.monotonic() > self._received_at + _DUPLICATE_SIGNAL_SECONDS
        ):
            raise Interrupted(number)


class _Abort(BaseException):
    pass

"""A bound on the pixels that all threads decode at the same time."""

import contextlib
import threading
from collections.abc import Iterator


class PixelBudget:
    """A weighted semaphore. An image above `capacity` is decoded while no other is."""

    def __init__(self, capacity: int) -> None:
        self._capacity = self._available = capacity
        self._released = threading.Condition()
        self._queue = threading.Lock()  # Held while waiting, so small images starve no large one.

    @contextlib.contextmanager
    def reserve(self, pixel_count: int) -> Iterator[None]:
        pixel_count = min(pixel_count, self._capacity)
        with self._queue, self._released:
            self._released.wait_for(lambda: self._available >= pixel_count)
            self._available -= pixel_count
        try:
            yield
        finally:
            with self._released:
                self._available += pixel_count
                self._released.notify()

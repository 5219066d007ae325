"""Messages and progress bars, on standard error so that results can be piped."""

import logging
import sys
from collections.abc import Iterable, Iterator, Sized
from typing import Any

from tqdm.auto import tqdm


class _ConsoleHandler(logging.Handler):
    """Writes above any progress bar, to the stream that is standard error at the time."""

    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(self.format(record), file=sys.stderr)


# A run reports its progress by default, in a notebook too.
logger = logging.getLogger("ieam_jax")
logger.addHandler(_ConsoleHandler())
logger.setLevel(logging.INFO)
logger.propagate = False


def create_progress_bar(description: str, **options: Any) -> tqdm:
    """A bar that redraws often on a screen, and seldom in a log file."""
    is_interactive = sys.stderr.isatty() or "ipykernel" in sys.modules
    return tqdm(desc=description, mininterval=0.2 if is_interactive else 15, miniters=1, **options)


def track_batches[Batch: Sized](
    description: str, batches: Iterable[Batch], total: int | None, unit: str = " images"
) -> Iterator[Batch]:
    """Yields `batches`, under a progress bar that counts their rows after two seconds."""
    with create_progress_bar(description, total=total, unit=unit, leave=False, delay=2) as bar:
        for batch in batches:
            yield batch
            bar.update(len(batch))

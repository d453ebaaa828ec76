"""Text for people. Progress goes to stderr, so that stdout holds only a command's result."""

import logging
import re
import sys
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from threading import Event, Thread
from typing import Any

from cudamatrix.credentials import redact
from cudamatrix.url_secrets import without_url_secrets

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
# A wait is named after the first of these, and then again after each of the second.
FIRST_NOTE_SECONDS, NEXT_NOTE_SECONDS = 10.0, 30.0


def printable(text: str) -> str:
    """Remove control characters, which could steer a terminal."""
    return _CONTROLS.sub("", text)


def note(text: str) -> None:
    print(without_url_secrets(printable(text)), file=sys.stderr, flush=True)


@contextmanager
def waiting(what: str | Callable[[], str]) -> Iterator[None]:
    """While the block takes long, say from time to time what it waits for."""
    ended, started = Event(), time.monotonic()

    def show() -> None:
        pause = FIRST_NOTE_SECONDS
        while not ended.wait(pause):
            if text := what if isinstance(what, str) else what():
                note(f"  waiting for {text} ({time.monotonic() - started:.0f} s)")
            pause = NEXT_NOTE_SECONDS

    Thread(target=show, daemon=True).start()
    try:
        yield
    finally:
        ended.set()


def wait_interruptibly(jobs: Collection[Future[Any]]) -> None:
    """Any thread may take Ctrl-C's signal, and Python then acts only once the main one wakes."""
    while wait(jobs, timeout=0.3).not_done:
        pass


class _LogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(redact(self.format(record)))


def set_verbose(verbose: bool) -> None:
    """Show what our modules log, on stderr and without the credentials in any URL."""
    handler = _LogHandler()
    handler.setFormatter(logging.Formatter("[%(relativeCreated)d ms] %(name)s: %(message)s"))
    logger = logging.getLogger("cudamatrix")
    logger.handlers = [handler]
    logger.propagate = False
    logger.setLevel(logging.DEBUG if verbose else logging.WARNING)


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [*[max(map(len, column)) for column in zip(*rows, strict=True)][:-1], 0]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def size(count: float) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"

"""The signals that ask a command to stop."""

import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

_STOPS = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP")]


@contextmanager
def stops_handled_by(handler: Any) -> Iterator[None]:
    """Give these signals one handler, except any that is being ignored, as under nohup."""
    with ExitStack() as previous:
        for number in _STOPS:
            if signal.getsignal(number) != signal.SIG_IGN:
                previous.callback(signal.signal, number, signal.signal(number, handler))
        yield

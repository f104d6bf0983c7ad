"""The `gpupca` command. Libraries load after parsing, so that `--help` answers at once."""

import gc
import signal
import sys
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from importlib import import_module

from gpupca.cli.parser import make_parser

_STOPS = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP")]


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line, and return the exit status. A failure is one line on stderr."""
    args = make_parser().parse_args(argv)
    try:
        with ExitStack() as previous, warnings.catch_warnings():
            # A scheduler or a closed terminal must remove unfinished files, as Ctrl-C does.
            for number in _STOPS:
                if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                    handler = signal.signal(number, signal.default_int_handler)
                    previous.callback(signal.signal, number, handler)
            warnings.showwarning = _show_warning
            if argv is None:  # The process is the command's own.
                _load_libraries()
            import_module("gpupca.cli.commands").run(args)
    except KeyboardInterrupt:
        message, status = "interrupted. No unfinished file was kept.", 130
    except MemoryError as error:
        message, status = f"error: out of memory. {error}", 1
    except (ValueError, TypeError, OSError, ImportError, NotImplementedError) as error:
        message, status = f"error: {error}", 1
    else:
        return 0
    # With the exception gone, so is any progress bar that its frames held open.
    print("gpupca:", *message.splitlines(), file=sys.stderr)
    return status


def _load_libraries() -> None:
    """Load what every command needs, and keep it from the garbage collector.

    Collecting among the libraries' objects, now and at exit, took a fifth of a small job's time.
    """
    gc.disable()
    try:
        import_module("gpupca.cli.commands")
    finally:
        gc.freeze()
        gc.enable()


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    print("gpupca: warning:", *str(message).splitlines(), file=sys.stderr)

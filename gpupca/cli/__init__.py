"""The `gpupca` command.

A subcommand is a module with a `PURPOSE`, `add_options(parser)` and `run(args)`. It imports the
array libraries inside `run`, so that `--help` answers at once.
"""

import argparse
import gc
import signal
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version

from gpupca.cli import compare, demo, fit, reduce, report, transform
from gpupca.cli.signals import stops_handled_by

_COMMANDS = (reduce, fit, transform, compare, report, demo)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line, and return the exit status. A failure is one line on stderr."""
    args = _parser().parse_args(argv)
    try:
        # A scheduler or a closed terminal must remove unfinished files, as Ctrl-C does.
        with stops_handled_by(signal.default_int_handler), warnings.catch_warnings():
            warnings.showwarning = _show_warning
            if argv is None:  # The process is the command's own.
                _load_libraries()
            args.run(args)
    except KeyboardInterrupt:
        return _fail("interrupted. No unfinished file was kept.", 130)
    except MemoryError as error:
        return _fail(f"error: out of memory. {error}", 1)
    except (ValueError, TypeError, OSError, ImportError) as error:
        return _fail(f"error: {error}", 1)
    return 0


def _load_libraries() -> None:
    """Load what every command needs, and keep it from the garbage collector.

    Collecting among the libraries' objects, now and at exit, took a fifth of a small job's time.
    """
    gc.disable()
    try:
        import_module("gpupca.cli.summary")
    finally:
        gc.freeze()
        gc.enable()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="gpupca", description="Exact PCA of files of any size, on a GPU if there is one."
    )
    parser.add_argument("--version", action="version", version=f"gpupca {version('gpupca')}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in _COMMANDS:
        name = command.__name__.rpartition(".")[2]
        subparser = commands.add_parser(name, help=command.PURPOSE, description=command.PURPOSE)
        command.add_options(subparser)
        subparser.set_defaults(run=command.run)
    return parser


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    print("gpupca: warning:", *str(message).splitlines(), file=sys.stderr)


def _fail(message: str, status: int) -> int:
    print("gpupca:", *message.splitlines(), file=sys.stderr)
    return status

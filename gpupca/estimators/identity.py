"""State of one estimator object, which must not pass to its copies, pickles or forks."""

import os
import secrets
import threading
from typing import Any
from weakref import WeakKeyDictionary

from gpupca.backends import Array
from gpupca.data.options import Options


class Identity:
    def __init__(self) -> None:
        self.lock = threading.RLock()  # It is held while rows are added, or solved.
        self.name = secrets.token_hex(8)
        self.rows_given = 0
        # Each writable attribute that was read since the last call is kept with a copy of it.
        self.handed_out: dict[str, tuple[Array, Array]] = {}
        # These are the parameters that were last checked, and the options that they gave.
        self.checked: tuple[list[Any], Options] | None = None
        self.readers = 0  # This counts the reads of attributes that are under way.

    def numbered(self, rows: int) -> tuple[str, int, int]:
        """Number this many new rows, and return the estimator's name and their start and stop."""
        self.rows_given += rows
        return self.name, self.rows_given - rows, self.rows_given


_IDENTITIES: WeakKeyDictionary[Any, Identity] = WeakKeyDictionary()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_IDENTITIES.clear)


def identity_of(estimator: Any) -> Identity:
    return _IDENTITIES.get(estimator) or _IDENTITIES.setdefault(estimator, Identity())

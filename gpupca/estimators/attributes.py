"""Fitted attributes, whose in-place edits either take effect or raise.

NumPy attributes are read-only. Other libraries have no read-only arrays, so their attributes are
copies. Each use of the model compares a copy with a snapshot, for as long as the caller holds it.
"""

import os
import secrets
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

from gpupca.backends import HOST, Array, backend_of
from gpupca.data.inputs import is_array

REMEDY = (
    "Work on a copy, or turn the fit into a plain matrix and bias with gpupca.export.to_affine."
)


class LocalState:
    """State of one estimator object that its copies, pickles and forks do not share."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.watched: dict[str, tuple[Array, Array]] = {}  # name: (attribute, snapshot)
        self.name = secrets.token_hex(8)
        self.rows_added = 0

    def number_rows(self, count: int) -> tuple[str, int, int]:
        """Return unique ids for `count` new rows, as (name, start, stop)."""
        self.rows_added += count
        return self.name, self.rows_added - count, self.rows_added


LOCAL_STATES: weakref.WeakKeyDictionary[Any, LocalState] = weakref.WeakKeyDictionary()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=LOCAL_STATES.clear)


def local_state(estimator: Any) -> LocalState:
    return LOCAL_STATES.get(estimator) or LOCAL_STATES.setdefault(estimator, LocalState())


class Fitted(property):
    """A property that cannot be assigned, and whose value is watched if it is a mutable array."""

    def __init__(self, getter: Callable[[Any], Any]) -> None:
        def read(estimator: Any) -> Any:
            estimator._check_fitted()
            value = getter(estimator)
            return _watch(estimator, getter.__name__, value) if is_array(value) else value

        def assign(estimator: Any, value: Any) -> NoReturn:
            raise AttributeError(
                f"{getter.__name__} cannot be assigned: it is computed from the fit. {REMEDY}"
            )

        super().__init__(read, assign)
        self.__doc__ = getter.__doc__


if TYPE_CHECKING:  # Type checkers infer the type of a property, but not of a subclass.
    fitted = property
else:
    fitted = Fitted


def _watch(estimator: Any, name: str, value: Array) -> Array:
    """Return the watched copy of `value`. It is reused while the attribute keeps that value."""
    backend = backend_of(value)
    if backend is HOST or not backend.is_mutable:
        return value
    local = local_state(estimator)
    with local.lock, backend.scope(), backend.cacheable():
        if name not in local.watched or _differ(local.watched[name][1], value):
            local.watched[name] = backend.xp.asarray(value, copy=True), value
        return local.watched[name][0]


def _differ(first: Array, second: Array) -> bool:
    # A CPU tensor is viewed as a NumPy array, which compares several times as fast.
    (backend, first), (_, second) = (backend_of(a).view(a, False) for a in (first, second))
    with backend.scope():
        return backend.differ(first, second)


def apply_edits(estimator: Any, local: LocalState) -> None:
    """Apply each in-place edit of a watched attribute to the model, or raise once."""
    with local.lock:
        for name in list(local.watched):
            array, snapshot = local.watched.pop(name)
            if _differ(array, snapshot):
                after = HOST.asarray(array).copy()
                if not estimator._accept_edit(name, HOST.asarray(snapshot), after):
                    raise ValueError(
                        f"{name} was changed in place, which cannot change the model. It is as it "
                        f"was fitted. {REMEDY}"
                    )
                snapshot = backend_of(snapshot).asarray(after)
            # The array survives the loss of our reference only if the caller can still edit it.
            reference = weakref.ref(array)
            del array
            if (array := reference()) is not None:
                local.watched[name] = array, snapshot

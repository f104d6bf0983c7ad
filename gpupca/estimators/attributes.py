"""Fitted attributes. A user who edits one gets an error, since the model would ignore the edit.

NumPy arrays are handed out read-only. Other libraries have no such arrays, so theirs are copies,
which are checked when the model is next used.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

from gpupca.backends import HOST, backend_of
from gpupca.data.inputs import is_array
from gpupca.estimators.identity import identity_of

REMEDY = (
    "Work on a copy, or turn the fit into a plain matrix and bias with gpupca.export.to_affine."
)


class Fitted(property):
    """A property that the fit computes."""

    def __init__(self, getter: Callable[[Any], Any]) -> None:
        name = getter.__name__

        def read(estimator: Any) -> Any:
            identity = identity_of(estimator)
            with identity.lock:
                identity.readers += 1
                try:
                    value = getter(estimator)
                finally:
                    identity.readers -= 1
                if is_array(value) and (home := backend_of(value)) is not HOST and home.is_mutable:
                    identity.handed_out[name] = value, home.xp.asarray(value, copy=True)
            return value

        def refuse(estimator: Any, value: Any) -> NoReturn:
            raise AttributeError(
                f"{name} cannot be assigned: it follows from the fit, with the other attributes. "
                f"{REMEDY}"
            )

        super().__init__(read, refuse)
        self.__doc__ = getter.__doc__


if TYPE_CHECKING:  # A type checker knows what a property returns, but not what its subclass does.
    fitted = property
else:
    fitted = Fitted


def settle_edits(estimator: Any) -> None:
    """Let the estimator adopt each in-place edit of its attributes, or raise once if it cannot."""
    identity = identity_of(estimator)
    if not identity.handed_out:
        return
    with identity.lock:
        watched, identity.handed_out = identity.handed_out, {}
        for name, (value, before) in watched.items():
            home = backend_of(before)
            if not home.differ(value, before):
                if identity.readers:  # One attribute is often read before another is edited.
                    identity.handed_out[name] = value, before
            elif not estimator._adopt(name, HOST.put(value), HOST.put(before)):
                raise ValueError(
                    f"{name} was changed in place, which cannot change the model. It is as it was "
                    f"fitted. {REMEDY}"
                )

"""The base of every estimator: parameters, input, fitted state, copies and pickles.

No other module imports scikit-learn's private API.
"""

import copy
import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial, wraps
from numbers import Integral, Real
from operator import attrgetter
from types import NoneType
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from sklearn import get_config
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils._param_validation import Interval as Interval
from sklearn.utils._param_validation import StrOptions as StrOptions
from sklearn.utils._param_validation import validate_parameter_constraints

import gpupca
from gpupca.backends import HOST, Array, Backend, HostArray
from gpupca.backends.checks import SELF_TESTS
from gpupca.data.batches import can_read_again, mapped
from gpupca.data.inputs import Schema, as_matrix, is_dask, kind_of
from gpupca.data.matrix import Matrix
from gpupca.data.precision import overflow
from gpupca.data.warning import warn_user
from gpupca.estimators import storage
from gpupca.estimators.attributes import LOCAL_STATES, apply_edits
from gpupca.model.fitted import Printable

if TYPE_CHECKING:
    from gpupca.distributed.dask_rows import DaskRows

Stored = dict[str, Any]  # a fit, as host arrays and values that JSON can hold
Reader = Callable[["Estimator", Any], Matrix]  # `_read` or `_read_scores`

POSITIVE_INT = Interval(Integral, 1, None, closed="left")
NON_NEGATIVE_INT = Interval(Integral, 0, None, closed="left")
NON_NEGATIVE = Interval(Real, 0, None, closed="left")
_PLAIN_TYPES = {int, float, bool, str, NoneType}


class Estimator(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """The base of every estimator.

    A fit computes an immutable model, and only then sets `_model` and calls `_record`, so a failed
    fit changes nothing. Fitted attributes are properties that are computed from the model.
    """

    # Every attribute that a fit sets. A pickle holds `_pickled()` in their place.
    _fit_attributes: tuple[str, ...] = ("_model", "_fit_schema", "_output_backend", "_device_name")
    _defaults: ClassVar[dict[str, Any]] = {}  # of the public class's parameters

    device: Any = None
    _model: Any
    _fit_schema: Schema | None = None
    _output_backend: Backend = HOST  # the library and device of fitted attributes
    _device_name = "cpu"

    def __init_subclass__(cls, **kwargs: Any) -> None:
        if cls.__module__.startswith("gpupca."):
            for name in vars(cls).keys() & {"transform", "fit_transform"}:
                setattr(cls, name, _supporting_frames(vars(cls)[name]))
            if cls.__name__ in gpupca.__all__:
                cls.__module__ = "gpupca"  # Pickles then name gpupca.PCA, wherever it is defined.
                parameters = inspect.signature(cls).parameters
                cls._defaults = {name: each.default for name, each in parameters.items()}
        super().__init_subclass__(**kwargs)

    def __sklearn_is_fitted__(self) -> bool:
        return self._fit_schema is not None

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        tags.array_api_support = True
        tags.input_tags.three_d_array = tags.input_tags.sparse = True
        return tags

    def __copy__(self) -> Self:
        """Share the immutable model, without the round trip through `__getstate__`."""
        self._apply_edits()
        new = object.__new__(type(self))
        new.__dict__.update(self.__dict__)
        for name in (*self._fit_attributes, "_sklearn_output_config"):
            if isinstance(value := vars(new).get(name), list | dict):
                setattr(new, name, value.copy())
        return new

    def __getstate__(self) -> dict[str, Any]:
        state = {k: v for k, v in super().__getstate__().items() if k not in self._fit_attributes}
        if self._fit_schema is not None:
            state["_gpupca_fit"] = storage.pickle_fit(self, self._fit_schema)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_schema" in state and "_home" in state:
            raise ValueError(f"This {type(self).__name__} cannot be loaded. {gpupca._UPGRADE_HINT}")
        state = self._defaults | state  # An older pickle lacks the parameters added since.
        fit = state.pop("_gpupca_fit", None)
        super().__setstate__(state)
        if fit is not None:
            storage.unpickle_fit(self, fit)

    def _validate_params(self) -> None:
        values = attrgetter(*self._parameter_constraints)(self)
        is_plain = _PLAIN_TYPES.issuperset(map(type, values))
        check: Any = _check_parameters if is_plain else _check_parameters.__wrapped__
        check(type(self), *values)

    @property
    def schema_(self) -> Schema:
        """The number and names of the fitted columns. Its fields may change between releases."""
        if self._fit_schema is None or not self.__sklearn_is_fitted__():
            raise NotFittedError(
                f"This {type(self).__name__} instance is not fitted yet. Call 'fit' first."
            )
        return self._fit_schema

    @property
    def model_(self) -> Any:
        """The immutable float64 model of the fit. Its fields may change between releases."""
        self._check_fitted()
        return self._model

    @property
    def n_features_in_(self) -> int:
        """The number of columns that were fitted."""
        return self.schema_.width

    @property
    def feature_names_in_(self) -> Any:
        """The names of the fitted columns. It exists only if they had text names."""
        if self.schema_.names is None:
            raise AttributeError("The data that was fitted had no column names.")
        return self.schema_.name_array()

    @property
    def _n_features_out(self) -> int:
        return int(self.n_components_)

    def get_feature_names_out(self, input_features: Any = None) -> Any:
        """Return the names of the output's columns."""
        return super().get_feature_names_out(self._input_names(input_features))

    def _input_names(self, names: Any) -> Any:
        """Drop the one name that a ColumnTransformer gives for a whole column of vectors."""
        schema = self.schema_
        is_of_column = names is not None and len(names) == 1 < schema.width and not schema.names
        return None if is_of_column else names

    def _check_fitted(self) -> Schema:
        """Raise if there is no fit, or if an attribute has an edit that cannot be applied."""
        self._apply_edits()
        return self.schema_

    def _apply_edits(self) -> None:
        if (local := LOCAL_STATES.get(self)) and local.watched:
            apply_edits(self, local)

    def _accept_edit(self, name: str, before: HostArray, after: HostArray) -> bool:
        """Apply an in-place edit of that attribute to the model. Return False if it cannot be."""
        return False

    def _read_to_fit(
        self, X: Any, y: Any = None, sample_weight: Any = None
    ) -> tuple[Matrix, Schema]:
        matrix = as_matrix(X, sample_weight, device=self.device)
        check_y_is_not_mask(y, matrix)
        return matrix, Schema.of(X, matrix)

    def _read_dask(
        self, X: Any, y: Any, sample_weight: Any, read: Reader | None = None
    ) -> tuple["DaskRows", Schema]:
        """Return X's chunks and schema, after running `read`'s checks on a stand-in for X."""
        from gpupca.distributed.dask_rows import DaskRows

        rows = DaskRows.of(X, sample_weight, self.device)
        checker = copy.copy(self)
        checker.device = None  # The device may exist only on the workers.
        if read is not None:
            read(checker, rows.outline)
        return rows, checker._read_to_fit(rows.outline, y)[1]

    @contextmanager
    def _undone_on_failure(self) -> Iterator[None]:
        """Restore the estimator if a call fails after its fit has been recorded."""
        before = dict(self.__dict__)
        try:
            yield
        except BaseException:
            self.__dict__ = before
            raise

    def _record(self, schema: Schema, output: Backend, device_name: str = "cpu") -> None:
        """Finish a fit. Attributes that were read before it are no longer watched."""
        if local := LOCAL_STATES.get(self):
            local.watched.clear()
        self._fit_schema, self._output_backend, self._device_name = schema, output, device_name

    def _read(
        self, X: Any, sample_weight: Any = None, *, expect_names: bool = True, name: str = "X"
    ) -> Matrix:
        """Check that X has the fitted columns, and return it as a differentiable matrix."""
        fitted, owner = self.schema_, type(self).__name__
        matrix = as_matrix(X, sample_weight, device=self.device, differentiable=True, name=name)
        given = Schema.of(X, matrix)
        fitted.check(given, owner, name)
        if expect_names and fitted.names and not given.names:
            message = f"X does not have valid feature names, but {owner} was fitted with"
            warn_user(f"{message} feature names")
        elif given.names and not fitted.names:
            message = f"X has feature names, but {owner} was fitted without"
            warn_user(f"{message} feature names")
        return matrix

    def _read_scores(self, X: Any) -> Matrix:
        matrix = as_matrix(X, device=self.device, differentiable=True)
        if matrix.width != (width := self._n_features_out):
            raise ValueError(
                f"X has {matrix.width} features, but {type(self).__name__} is expecting {width} "
                "features as input. Pass scores, as transform returns them."
            )
        return matrix

    def _by_rows(
        self,
        X: Any,
        function: Callable[[Matrix], Array],
        read: Reader = _read,
        sample_weight: Any = None,
    ) -> Array:
        """Return `function` of X's rows. Dask data gives a lazy result."""
        if is_dask(X):
            return self._read_dask(X, None, sample_weight, read)[0].map(function)
        return function(read(self, X) if sample_weight is None else self._read(X, sample_weight))

    def _by_batches(
        self, X: Any, function: Callable[[Matrix], Array], sample_weight: Any = None
    ) -> Any:
        """Return `_by_rows` of X, or lazily of each of its batches."""
        if kind_of(X) != "batches":
            return self._by_rows(X, function, sample_weight=sample_weight)
        frozen = copy.copy(self)  # The batches are mapped later, perhaps after another fit.
        names = getattr(X, "feature_names", None)
        if names is not None:
            self.schema_.check(Schema(len(names), tuple(names)), type(self).__name__)
        read = partial(frozen._read, expect_names=names is None)
        return mapped(lambda batch, name: function(read(batch, name=name)), X)

    def _check_rereadable(self, X: Any) -> None:
        if kind_of(X) == "batches" and not can_read_again(X):
            raise ValueError(
                "fit_transform reads the batches twice, and an iterator can be read only once. "
                "Pass a list or a DataLoader, or call fit and transform on one iterator each."
            )

    def _result(self, values: HostArray) -> Array:
        return self._expose(values, self.model_.columns.precision.result)

    def _expose(self, values: HostArray, dtype: str) -> Array:
        """Return values in the data's library and device: read-only in NumPy, and else a copy."""
        shown = dtype if self._output_backend.has_float64 else "float32"
        if shown.startswith("float") and np.abs(values).max(initial=0) > np.finfo(shown).max:
            raise overflow("The fitted values", shown)
        if self._output_backend is not HOST:
            return self._output_backend.asarray(np.array(values, dtype), dtype)
        view = values.astype(dtype, copy=False).view()
        view.flags.writeable = False
        return view

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the parameters and the fit to one safetensors file, which `gpupca.load` reads."""
        self._apply_edits()
        storage.save(self, path)

    def _stored(self) -> Stored:
        """Return the fit as a model file holds it."""
        raise NotImplementedError

    def _pickled(self) -> Stored:
        return self._stored()

    def _restore(self, stored: Stored) -> None:
        """Set the fit from the result of `_stored` or `_pickled`."""
        raise NotImplementedError


class ExplainMixin:
    _attempts: Any  # a property: the fit's tuple of `Attempt`

    def explain(self) -> str:
        """Return a line for each solver and precision that the fit tried, and why it fell back.

        A line follows for each GPU kernel that failed its self-test in this process.
        """
        attempts = self._attempts
        lines = [str(attempt) for attempt in attempts] or ["How this was fitted is not recorded."]
        shown = {attempt.failure for attempt in attempts}
        return Printable("\n".join([*lines, *(f for f in SELF_TESTS.failures() if f not in shown)]))


@lru_cache(maxsize=256, typed=True)  # Uncached, this adds half to a small partial_fit.
def _check_parameters(cls: Any, *values: Any) -> None:
    given = dict(zip(cls._parameter_constraints, values, strict=True))
    validate_parameter_constraints(cls._parameter_constraints, given, cls.__name__)
    if isinstance(count := given.get("n_components"), bool | np.bool_):
        raise TypeError(f"n_components={count} is not a count. Pass an integer, such as 2.")


def _supporting_frames(transform: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a transform so that, under `set_output`, scikit-learn can make a frame of its result."""

    @wraps(transform)
    def wrapped(self: Estimator, X: Any, *args: Any, **kwargs: Any) -> Any:
        own = getattr(self, "_sklearn_output_config", {})
        container = own.get("transform") or get_config()["transform_output"]
        if container == "default":
            return transform(self, X, *args, **kwargs)
        if kind_of(X) in ("dask", "batches"):
            raise ValueError(
                f"A {container} table of scores would compute lazy data whole. Use "
                "set_output(transform='default'), and convert each batch or the Dask result."
            )
        return HOST.asarray(transform(self, X, *args, **kwargs))

    return wrapped


def described(value: object) -> str:
    """Name a value's class for an error message, with its module: many libraries have a PCA."""
    cls = value if isinstance(value, type) else type(value)
    name = f"{cls.__module__}.{cls.__qualname__}".removeprefix("builtins.")
    return f"the class {name}" if cls is value else f"a {name}"


def check_y_is_not_mask(y: Any, matrix: Matrix) -> None:
    if y is not None and len(matrix.shape) > 2:
        shape = tuple(y.shape if hasattr(y, "shape") else np.shape(y))
        if shape == matrix.shape[:-1]:
            raise ValueError(
                f"y has shape {shape}, as a mask for X would, but y is ignored. "
                "Pass a mask by name, as sample_weight=mask."
            )

"""What every estimator shares: reading input, fitted attributes, and saving."""

import copy
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils._set_output import _get_output_config

from gpupca.backends import HOST, Array, Backend, HostArray, backend_on
from gpupca.data.batches import can_read_again, mapped
from gpupca.data.inputs import as_matrix, is_dask, kind_of
from gpupca.data.matrix import Matrix
from gpupca.data.precision import overflow
from gpupca.data.schema import Schema
from gpupca.data.warning import warn_user
from gpupca.estimators import storage
from gpupca.estimators.attributes import settle_edits
from gpupca.estimators.identity import identity_of

if TYPE_CHECKING:
    from gpupca.distributed.dask_rows import DaskRows

# A file holds a fit as host arrays and values that JSON can hold.
Stored = dict[str, Any]
# A reader checks the input of a fitted estimator, as `_read` and `_read_scores` do.
Reader = Callable[["Estimator", Any], Matrix]


class Estimator(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """The base of every estimator.

    A fit computes first and calls `_record` last, so one that fails changes nothing. Fitted state
    is kept on the host, and attributes are properties that hand it out with `_expose`.
    """

    device: Any = None
    _schema: Schema | None = None
    _home: Backend = HOST
    _device_name = "cpu"

    def __sklearn_is_fitted__(self) -> bool:
        return self._schema is not None

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        tags.array_api_support = True
        tags.input_tags.three_d_array = tags.input_tags.sparse = True
        return tags

    def __getstate__(self) -> Any:
        settle_edits(self)
        return super().__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self._schema is not None:
            self._forget_absent_device()

    def _forget_absent_device(self) -> None:
        """Drop a device that this machine lacks, so that a model fitted on a GPU still works."""
        try:
            backend_on(None if self.device == "auto" else self.device)
        except ValueError:
            self.device = None

    @classmethod
    @cache  # Reading the signature each time would take a tenth of a small fit.
    def _get_param_names(cls) -> Any:
        return super()._get_param_names()

    def _validate_params(self) -> None:
        super()._validate_params()
        if isinstance(count := getattr(self, "n_components", None), bool | np.bool_):
            raise TypeError(f"n_components={count} is not a count. Pass an integer, such as 2.")

    def _fitted_schema(self) -> Schema:
        if self._schema is None or not self.__sklearn_is_fitted__():
            raise NotFittedError(
                f"This {type(self).__name__} instance is not fitted yet. Call 'fit' first."
            )
        settle_edits(self)
        return self._schema

    def _adopt(self, name: str, values: HostArray, before: HostArray) -> bool:
        """Make an edit of that attribute part of the fit, and return whether that was possible."""
        return False

    @property
    def n_features_in_(self) -> int:
        return self._fitted_schema().width

    @property
    def feature_names_in_(self) -> Any:
        if self._fitted_schema().names is None:
            raise AttributeError("The data that was fitted had no column names.")
        return self._fitted_schema().name_array()

    def get_feature_names_out(self, input_features: Any = None) -> Any:
        """Return the names of the output's columns."""
        return super().get_feature_names_out(self._names_of_entries(input_features))

    def _names_of_entries(self, names: Any) -> Any:
        """Drop the one name that a ColumnTransformer gives for a whole column of vectors."""
        schema = self._fitted_schema()
        is_of_column = names is not None and len(names) == 1 < schema.width and not schema.names
        return None if is_of_column else names

    def _read_to_fit(
        self, X: Any, y: Any = None, sample_weight: Any = None
    ) -> tuple[Matrix, Schema]:
        matrix = as_matrix(X, sample_weight, device=self.device)
        refuse_mask_as_y(y, matrix)
        return matrix, Schema.of(X, matrix)

    def _read_dask(
        self, X: Any, y: Any, sample_weight: Any, read: Reader | None = None
    ) -> tuple["DaskRows", Schema]:
        """Return X's chunks and columns, after the checks that read no values, such as `read`'s."""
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

    def _record(self, schema: Schema, home: Backend) -> None:
        identity_of(self).handed_out.clear()
        self._schema, self._home = schema, home

    def _read(self, X: Any, sample_weight: Any = None, *, expect_names: bool = True) -> Matrix:
        """Check that X has the fitted columns, and return a matrix that passes gradients on."""
        fitted, owner = self._fitted_schema(), type(self).__name__
        matrix = as_matrix(X, sample_weight, device=self.device, differentiable=True)
        given = Schema.of(X, matrix)
        fitted.check(given, owner)
        if expect_names and fitted.names and not given.names:
            message = f"X does not have valid feature names, but {owner} was fitted with"
            warn_user(f"{message} feature names")
        elif given.names and not fitted.names:
            message = f"X has feature names, but {owner} was fitted without"
            warn_user(f"{message} feature names")
        return matrix

    def _read_scores(self, X: Any, width: int) -> Matrix:
        matrix = as_matrix(X, device=self.device, differentiable=True)
        if matrix.width != width:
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
            self._fitted_schema().check(Schema(len(names), tuple(names)), type(self).__name__)
        return mapped(lambda batch: function(frozen._read(batch, expect_names=names is None)), X)

    def _refuse_single_reading(self, X: Any) -> None:
        """Refuse what `fit_transform` could fit but not then transform."""
        if kind_of(X) == "batches" and not can_read_again(X):
            raise ValueError(
                "fit_transform reads the batches twice, and an iterator can be read only once. "
                "Pass a list or a DataLoader, or call fit and transform on one iterator each."
            )
        self._refuse_lazy_table(X)

    def _refuse_lazy_table(self, X: Any) -> None:
        if kind_of(X) not in ("dask", "batches"):
            return
        if (kind := _get_output_config("transform", self)["dense"]) != "default":
            raise ValueError(
                f"A {kind} table of scores would compute lazy data whole. Use "
                "set_output(transform='default'), and convert each batch or the Dask result."
            )

    def _expose(self, values: HostArray, dtype: str) -> Array:
        """Return fitted values in the library and on the device of the data.

        A NumPy result is read-only, and any other is a copy.
        """
        shown = dtype if self._home.has_float64 else "float32"
        if shown.startswith("float") and np.abs(values).max(initial=0) > np.finfo(shown).max:
            raise overflow("The fitted values", shown)
        if self._home is not HOST:
            return self._home.put(np.array(values, dtype), dtype)
        view = values.astype(dtype, copy=False).view()
        view.flags.writeable = False
        return view

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the parameters and the fit to one safetensors file, which `gpupca.load` reads."""
        storage.save(self, path)

    def _stored(self) -> Stored:
        raise NotImplementedError

    def _restore(self, stored: Stored) -> None:
        raise NotImplementedError


def refuse_mask_as_y(y: Any, matrix: Matrix) -> None:
    if y is not None and len(matrix.shape) > 2:
        shape = tuple(y.shape if hasattr(y, "shape") else np.shape(y))
        if shape == matrix.shape[:-1]:
            raise ValueError(
                f"y has shape {shape}, as a mask for X would, but y is ignored. "
                "Pass a mask by name, as sample_weight=mask."
            )

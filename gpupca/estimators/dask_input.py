"""Dask data as an estimator's input, checked on the client and computed on the workers."""

import copy
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

from sklearn.utils._set_output import _get_output_config

from gpupca.backends import Array
from gpupca.data.batches import is_stream
from gpupca.data.inputs import is_dask
from gpupca.data.matrix import Matrix
from gpupca.data.schema import Schema
from gpupca.estimators.base import Estimator

if TYPE_CHECKING:
    from gpupca.distributed.dask_rows import DaskRows


class TakesDask(Estimator):
    def _on_client(self) -> Self:
        """A copy to check Dask data with. Its `device` may exist only on the workers."""
        checker = copy.copy(self)
        checker.device = None
        return checker

    def _dask_rows(self, X: Any, y: Any, sample_weight: Any) -> tuple["DaskRows", Schema]:
        from gpupca.distributed.dask_rows import DaskRows

        rows = DaskRows.of(X, sample_weight, self.device)
        return rows, self._on_client()._read_to_fit(rows.outline, y)[1]

    def _by_rows(
        self,
        X: Any,
        function: Callable[[Matrix], Array],
        read: Callable[[Estimator, Any], Matrix] = Estimator._read,
        sample_weight: Any = None,
    ) -> Array:
        """`function` of X's rows: lazily, a chunk at a time, if X is Dask data."""
        if not is_dask(X):
            return function(
                read(self, X) if sample_weight is None else self._read(X, sample_weight)
            )
        rows, _ = self._dask_rows(X, None, sample_weight)
        read(self._on_client(), rows.outline)
        return rows.map(function)

    def _refuse_lazy_table(self, X: Any) -> None:
        if not (is_dask(X) or is_stream(X)):
            return
        if (kind := _get_output_config("transform", self)["dense"]) != "default":
            raise ValueError(
                f"A {kind} table of scores would compute lazy data whole. Use "
                "set_output(transform='default'), and convert each batch or the Dask result."
            )

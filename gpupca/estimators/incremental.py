"""The streaming estimator."""

import copy
from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import chain
from numbers import Integral
from operator import is_
from typing import Any, ClassVar, Self

from sklearn.exceptions import NotFittedError
from sklearn.utils._param_validation import Interval

from gpupca.backends import HOST, Array
from gpupca.backends.lookup import restore
from gpupca.data.batches import check_no_mask, no_batches, one_batch
from gpupca.data.inputs import is_dask, kind_of
from gpupca.data.matrix import Matrix
from gpupca.data.options import Options, sample_count
from gpupca.data.schema import Schema
from gpupca.distributed.copies import TrackedStream
from gpupca.estimators.attributes import fitted
from gpupca.estimators.base import Stored
from gpupca.estimators.identity import identity_of
from gpupca.estimators.pca import PCA
from gpupca.estimators.pca_base import PCABase
from gpupca.model.fitted import Model
from gpupca.moments.columns import Columns
from gpupca.moments.moments import Moments
from gpupca.moments.stream import Stream
from gpupca.solvers.streamed import can_hold, extended, solve_stream


class IncrementalPCA(PCABase):
    """PCA of batches, equal to one full fit whatever their sizes, order or tree of merges.

    It keeps p x p moments and solves them when a result is read. The parameters are `PCA`'s.
    `batch_size` and `copy` are accepted from scikit-learn programs, and change nothing.

    Examples
    --------
    >>> model = IncrementalPCA(1).partial_fit([[2, 3]]).partial_fit([[3, 4], [4, 5]])
    >>> model.merge(IncrementalPCA().fit([[5, 6], [6, 5]])).components_.round(3)
    array([[0.828, 0.561]])
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **PCABase._parameter_constraints,
        "batch_size": [Interval(Integral, 1, None, closed="left"), None],
    }

    _stream = TrackedStream()
    _solved: dict[Options, Model]

    def __init__(
        self,
        n_components: int | float | str | None = None,
        *,
        whiten: bool = False,
        center: bool = True,
        standardize: bool = False,
        ddof: float = 1,
        normalize: bool = False,
        device: Any = None,
        batch_size: int | None = None,
        copy: bool = True,
    ) -> None:
        self.n_components = n_components
        self.whiten = whiten
        self.center = center
        self.standardize = standardize
        self.ddof = ddof
        self.normalize = normalize
        self.device = device
        self.batch_size = batch_size
        self.copy = copy

    def __sklearn_is_fitted__(self) -> bool:
        return self._stream.count > 0

    def _options(self) -> Options:
        """Check the parameters only once they change, since that costs more than a small batch."""
        identity, given = identity_of(self), [getattr(self, n) for n in self._get_param_names()]
        if identity.checked is None or not all(map(is_, given, identity.checked[0])):
            identity.checked = given, super()._options()
        return identity.checked[1]

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Forget earlier rows, and fit an array, Dask data or an iterable of batches."""
        options = self._options()
        if (kind := kind_of(X)) == "dask":
            fresh = copy.copy(self)
            fresh._schema, fresh._stream = None, TrackedStream()
            fresh.partial_fit(X, y, sample_weight)
            fresh._solve()  # A refusal must come before this estimator changes.
            self.__dict__ = fresh.__dict__
            return self
        stream = Stream()
        if kind == "batches":
            for matrix in (batches := self._batches(X, sample_weight)):
                stream = extended(stream, matrix, options)
            schema = batches.schema
        else:
            matrix, schema = self._read_to_fit(X, y, sample_weight)
            is_held = can_hold(matrix, matrix.rows)
            stream = stream.with_batch(matrix) if is_held else extended(stream, matrix, options)
        model = solve_stream(stream, options)
        if self.whiten:
            model.refuse_hidden_column()
        model.warn_if_tied()
        with (identity := identity_of(self)).lock:
            tracked = TrackedStream().advanced(stream, identity.numbered(stream.count))
            assert schema is not None
            self._advance(tracked, schema, matrix)
            self._keep(model)
        return self

    def partial_fit(
        self, X: Any, y: Any = None, sample_weight: Any = None, *, check_input: bool = True
    ) -> Self:
        """Add a batch of any number of rows, Dask data or an iterable of batches.

        If any batch is refused, none is added. Each is checked whatever `check_input` says.
        """
        extend = partial(extended, options=self._options())
        if is_dask(X):
            return self._add_chunks(X, y, sample_weight)
        if sample_weight is None:
            check_no_mask(X, "X")
        if kind_of(X := one_batch(X)) == "batches":
            rest = iter(batches := self._batches(X, sample_weight))
            if (first := next(rest, None)) is None:
                raise no_batches()
            assert batches.schema is not None
            schema = batches.schema
        else:
            rest, (first, schema) = iter(()), self._read_to_fit(X, y, sample_weight)
        self._add(lambda stream: reduce(extend, chain([first], rest), stream), schema, first)
        return self

    def _add_chunks(self, X: Any, y: Any, sample_weight: Any) -> Self:
        from gpupca.distributed.dask_fit import summarise_chunks

        rows, schema = self._read_dask(X, y, sample_weight)
        self._agreed(schema)
        extended(Stream(), rows.empty, self._options())  # This refuses before a pass is spent.
        found = summarise_chunks(rows)
        summary = found.value if found else None
        self._add(lambda stream: stream.with_summary(summary), schema, rows.empty)
        if found:
            self._home, self._device_name = HOST, found.device
        return self

    def _take_stream(self, stream: Stream, empty: Matrix) -> None:
        """Take rows that were streamed elsewhere. So far it has had only that empty batch."""
        assert self._schema is not None
        self._add(lambda _: stream, self._schema, empty)

    def _add(self, extend: Callable[[Stream], Stream], schema: Schema, latest: Matrix) -> None:
        """Add rows, one thread at a time, and number them as this estimator's own."""
        with (identity := identity_of(self)).lock:
            schema = self._agreed(schema)
            stream = self._stream.ready_for(identity.name)
            recent = extend(stream.recent)
            run = identity.numbered(recent.count - stream.recent.count)
            self._advance(stream.advanced(recent, run), schema, latest)

    def merge(self, other: "IncrementalPCA") -> Self:
        """Add the rows that another model has seen and this one has not. The other is unchanged.

        Rows that both hold, because one was copied from the other or both from a third, count once.
        """
        if not isinstance(other, IncrementalPCA):
            raise TypeError(
                f"Only an IncrementalPCA keeps what a merge needs, not a {type(other).__name__}."
            )
        with identity_of(other).lock:
            other = copy.copy(other)
        if other._schema is None:
            return self
        with identity_of(self).lock:
            schema = self._agreed(other._schema, "The other model")
            first = self if self._stream.count else other
            self._set_stream(self._stream.merged(other._stream, first._home.f64))
            self._schema, self._home, self._device_name = schema, first._home, first._device_name
        return self

    def all_reduce(self, group: Any = None) -> Self:
        """Give every rank of a torch.distributed group the same model, of all their rows.

        Every rank must call it, also one without rows. Rows that the ranks already share, from
        an earlier call, a copy or a file, are counted once. A process on its own is unchanged.
        """
        from gpupca.distributed.all_reduce import all_reduce
        from gpupca.distributed.ranks import Ranks

        ranks = Ranks.of(group, self._device_name)
        if ranks is None:
            return self
        home = self._home.xp.__name__, self._home.name.partition(":")[0]
        with ranks.scope(), identity_of(self).lock:
            own = self._schema, home if self._stream.count else None
            schemas, homes = zip(*ranks.gather(own), strict=True)
            schema = _common_schema(schemas)
            stream, solved = all_reduce(ranks, self._stream, self._options)
            if stream.count and self._schema is None:
                self._home = restore(*next(filter(None, homes)))
            self._schema, self._stream, self._solved = schema, stream, solved
        return self

    def to_pca(self) -> PCA:
        """Return this fit as a `PCA`, which has no p x p state and so cannot take more rows."""
        model = self._model
        shared = PCABase._parameter_constraints
        pca = PCA(**{name: getattr(self, name) for name in shared})
        pca._take(model, self._fitted_schema(), self._home, self._device_name)
        pca.set_output(**getattr(self, "_sklearn_output_config", {}))
        return pca

    def rotate(self, method: str, X: Any = None) -> PCA:
        """Return `to_pca().rotate(method, X)`. More rows would change what is rotated."""
        return self.to_pca().rotate(method, X)

    def align(self, reference: Any) -> PCA:
        """Return `to_pca().align(reference)`."""
        return self.to_pca().align(reference)

    def _agreed(self, schema: Schema, name: str = "X") -> Schema:
        if self._schema is None:
            return schema
        self._schema.check(schema, type(self).__name__, name)
        return self._schema

    def _advance(self, stream: TrackedStream, schema: Schema, latest: Matrix) -> None:
        if latest.count or self._schema is None:
            self._home, self._device_name = latest.home, latest.backend.f64.name
        self._schema = schema
        self._set_stream(stream)

    def _set_stream(self, stream: TrackedStream) -> None:
        # In this order, a copy that is made meanwhile pairs no old result with the new rows.
        self._solved, self._stream = {}, stream

    @property
    def _model(self) -> Model:
        return self._solve()

    def _solve(self) -> Model:
        self._fitted_schema()
        options = self._options()
        with identity_of(self).lock:
            if options not in self._solved:
                try:
                    options.check_size(self._stream.weight, self._stream.count, self.n_features_in_)
                except ValueError as too_few:  # Unlike this, NotFittedError works with `hasattr`.
                    raise NotFittedError(str(too_few)) from None
                model = solve_stream(self._stream, options)
                model.warn_if_tied()
                self._solved.clear()
                self._solved[options] = model
            return self._solved[options]

    def _keep(self, model: Model) -> None:
        self._solved = {self._options(): model}

    def _columns(self) -> Columns:
        self._fitted_schema()
        rows = self._stream.all_rows()
        summary = self._stream.summary() if rows is None else Moments.of(rows, diagonal=True)
        assert summary is not None
        with summary.backend.scope():
            return summary.columns(self._options())

    @fitted
    def mean_(self) -> Array:
        """The mean that is subtracted from rows. It is zeros with `center=False`."""
        columns = self._columns()
        return self._expose(columns.centre, columns.precision.result)

    @fitted
    def var_(self) -> Array:
        """Each column's variance, with ddof 0 as in scikit-learn."""
        columns = self._columns()
        return self._expose(columns.norms**2 / columns.weight, columns.precision.result)

    @fitted
    def n_samples_seen_(self) -> int:
        self._fitted_schema()
        return sample_count(self._stream.weight, self._stream.count)

    @fitted
    def batch_size_(self) -> int:
        return self.batch_size or 5 * self.n_features_in_  # That is scikit-learn's default.

    def _stored(self) -> Stored:
        return self._stream.stored()

    def _restore(self, stored: Stored) -> None:
        self._set_stream(TrackedStream.restored(stored))


def _common_schema(schemas: Sequence[Schema | None]) -> Schema | None:
    """Return the ranks' shared columns. Each rank checks the same list, so all refuse or none."""
    known = {rank: schema for rank, schema in enumerate(schemas) if schema is not None}
    if not known:
        return None
    first = max(known, key=lambda rank: (bool(known[rank].names), bool(known[rank].labels)))
    for rank, schema in known.items():
        known[first].check(schema, f"rank {first}", f"Rank {rank}")
    return known[first]

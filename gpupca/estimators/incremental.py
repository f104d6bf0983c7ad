"""The streaming estimator."""

import copy
from collections.abc import Callable, Iterable
from functools import partial, reduce
from itertools import chain
from numbers import Real
from typing import Any, ClassVar, Self

from sklearn.exceptions import NotFittedError

from gpupca.backends import HOST, Array, Backend
from gpupca.backends.lookup import restore
from gpupca.data.batches import check_no_mask, no_batches, one_batch
from gpupca.data.inputs import Schema, is_dask, kind_of
from gpupca.data.matrix import Matrix
from gpupca.data.options import Options, sample_count
from gpupca.distributed.copies import TrackedStream
from gpupca.estimators.attributes import fitted, local_state
from gpupca.estimators.base import POSITIVE_INT, Interval, Stored
from gpupca.estimators.pca import PCA, PCABase, pca_from
from gpupca.model.fitted import Model
from gpupca.model.stored import model_from, stored_model
from gpupca.moments.moments import ColumnStats
from gpupca.passes.stream import Stream, exact_moments, summarise
from gpupca.solvers.fit import solve_stream
from gpupca.solvers.stream import can_hold, decay_after, extended


class IncrementalPCA(PCABase):
    """PCA of batches, equal to one full fit whatever their sizes, order or tree of merges.

    It keeps p x p moments, and solves them when a result is read.

    Parameters
    ----------
    n_components, whiten, center, standardize, ddof, normalize, device : various
        As in `PCA`. They may change between batches.
    half_life : float or None
        Forget old rows: a batch of weight w first multiplies every earlier weight by
        `0.5 ** (w / half_life)`. Without weights, it is in rows. Such a model cannot be merged.
    batch_size, copy : int or None, bool
        Accepted for scikit-learn programs, and ignored.

    Examples
    --------
    >>> model = IncrementalPCA(1).partial_fit([[2, 3]]).partial_fit([[3, 4], [4, 5]])
    >>> model.merge(IncrementalPCA().fit([[5, 6], [6, 5]])).components_.round(3)
    array([[0.828, 0.561]])
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **PCABase._parameter_constraints,
        "batch_size": [POSITIVE_INT, None],
        "half_life": [Interval(Real, 0, None, closed="neither"), None],
    }

    _fit_attributes = (*PCABase._fit_attributes, "_stream", "_solved")
    _stream = TrackedStream()
    _solved: dict[Options, Model]  # the last solution of `_stream`, if there is one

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
        half_life: float | None = None,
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
        self.half_life = half_life
        self.batch_size = batch_size
        self.copy = copy

    def __sklearn_is_fitted__(self) -> bool:
        return self._stream.count > 0

    def _options(self) -> Options:
        if self.half_life is not None and self.n_components == "mle":
            raise ValueError(
                "n_components='mle' would count forgotten rows as samples, so it cannot go with "
                "half_life. Pass a count or a fraction of the variance."
            )
        return super()._options()

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Forget earlier rows, and fit an array, Dask data or an iterable of batches."""
        options = self._options()
        if (kind := kind_of(X)) == "dask":
            with self._undone_on_failure():
                self._fit_schema, self._stream = None, TrackedStream()
                self._add_chunks(X, y, sample_weight)._solve()
            return self
        stream = Stream()
        if kind == "batches":
            for matrix in (batches := self._batches(X, sample_weight)):
                stream = extended(stream, matrix, options, self.half_life)
            schema = batches.schema
        else:
            matrix, schema = self._read_to_fit(X, y, sample_weight)
            is_held = can_hold(matrix, matrix.rows)
            stream = stream.with_batch(matrix) if is_held else extended(stream, matrix, options)
        model = solve_stream(stream, options).checked(self.whiten)
        with (local := local_state(self)).lock:
            tracked = TrackedStream().with_own(stream, local.number_rows(stream.count))
            assert schema is not None
            self._set_stream(tracked, schema, matrix.output_backend, matrix.backend.f64.name)
            self._set_model(model)
        return self

    def partial_fit(
        self, X: Any, y: Any = None, sample_weight: Any = None, *, check_input: bool = True
    ) -> Self:
        """Add a batch of any number of rows, Dask data or an iterable of batches.

        If any batch is refused, none is added. Each is checked whatever `check_input` says.
        """
        self._apply_edits()
        extend = partial(extended, options=self._options(), half_life=self.half_life)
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
        from gpupca.distributed.dask_fit import ChunkParts

        rows, schema = self._read_dask(X, y, sample_weight)
        self._checked_schema(schema)
        extended(Stream(), rows.empty, self._options())  # Raise any error before reading the data.
        summary = (chunks := ChunkParts(rows)).stream(summarise).summary()
        decay = decay_after(summary.weight if summary else 0.0, self.half_life)
        self._add(lambda stream: stream.with_summary(summary, decay), schema, rows.empty)
        if summary is not None:
            self._output_backend, self._device_name = HOST, chunks.device_name
        return self

    def _add(self, extend: Callable[[Stream], Stream], schema: Schema, batch: Matrix) -> None:
        """Add rows under the lock, and give them ids. `batch` has their library and device."""
        with (local := local_state(self)).lock:
            schema, stream = self._checked_schema(schema), self._stream.owned_by(local.name)
            if self.half_life is not None:  # Decayed rows are no longer those that copies hold.
                stream = stream.without_base()
            own = extend(stream.own)
            stream = stream.with_own(own, local.number_rows(own.count - stream.own.count))
            if batch.count or self._fit_schema is None:
                self._set_stream(stream, schema, batch.output_backend, batch.backend.f64.name)
            else:
                self._set_stream(stream, schema, self._output_backend, self._device_name)

    def merge(self, other: "IncrementalPCA") -> Self:
        """Add the rows that another model has seen and this one has not. The other is unchanged.

        Rows that both hold, because one was copied from the other or both from a third, count once.
        """
        if not isinstance(other, IncrementalPCA):
            raise TypeError(
                f"Only an IncrementalPCA keeps what a merge needs, not a {type(other).__name__}."
            )
        _check_no_half_life([self.half_life, other.half_life])
        self._apply_edits()
        with local_state(other).lock:
            other = copy.copy(other)
        if other._fit_schema is None:
            return self
        with local_state(self).lock:
            schema = self._checked_schema(other._fit_schema, "The other model")
            first = self if self._stream.count else other
            stream = self._stream.merged(other._stream, first._output_backend.f64)
            self._set_stream(stream, schema, first._output_backend, first._device_name)
        return self

    def all_reduce(self, group: Any = None) -> Self:
        """Give every rank of a torch.distributed group the same model, of all their rows.

        Every rank must call it, also one without rows. Rows that the ranks already share, from
        an earlier call, a copy or a file, are counted once. A process on its own is unchanged.
        """
        from gpupca.distributed.all_reduce import Ranks, all_reduce, common_schema

        ranks = Ranks.of(group, self._device_name)
        if ranks is None:
            return self
        library = self._output_backend.xp.__name__, self._output_backend.name.partition(":")[0]
        with ranks.scope(), local_state(self).lock:
            own = self._fit_schema, library if self._stream.count else None, self.half_life
            schemas, libraries, half_lives = zip(*ranks.gather(own), strict=True)
            _check_no_half_life(half_lives)
            schema, output = common_schema(schemas), self._output_backend
            stream, solved = all_reduce(ranks, self._stream, self._options)
            if stream.count and self._fit_schema is None:
                output = restore(*next(filter(None, libraries)))
            if schema is not None:
                self._set_stream(stream, schema, output, self._device_name)
                self._solved = solved
        return self

    def to_pca(self) -> PCA:
        """Return this fit as a `PCA`, which has no p x p state and so cannot take more rows."""
        parameters = {name: getattr(self, name) for name in PCABase._parameter_constraints}
        pca = pca_from(self.model_, self, **parameters)
        pca.set_output(**getattr(self, "_sklearn_output_config", {}))
        return pca

    def rotate(self, method: str, X: Any = None) -> PCA:
        """Return `to_pca().rotate(method, X)`. A rotated model cannot take more rows."""
        return self.to_pca().rotate(method, X)

    def align(self, reference: Any) -> PCA:
        """Return `to_pca().align(reference)`."""
        return self.to_pca().align(reference)

    def _checked_schema(self, schema: Schema, name: str = "X") -> Schema:
        if self._fit_schema is not None:
            self._fit_schema.check(schema, type(self).__name__, name)
        return self._fit_schema or schema

    def _set_stream(
        self, stream: TrackedStream, schema: Schema, output: Backend, device: str
    ) -> None:
        # In this order, a concurrent copy never pairs the old solution with the new rows.
        self._solved, self._stream = {}, stream
        self._record(schema, output, device)

    @property
    def model_(self) -> Model:  # type: ignore[override]
        """The model of the rows so far, solved on first use. Its fields may change."""
        return self._solve()

    def _solve(self) -> Model:
        self._check_fitted()
        options = self._options()
        with local_state(self).lock:
            if options not in self._solved:
                try:
                    options.check_size(self._stream.weight, self._stream.count, self.n_features_in_)
                except ValueError as too_few:  # `hasattr` handles NotFittedError, but not this.
                    raise NotFittedError(str(too_few)) from None
                model = solve_stream(self._stream, options)
                model.warn_if_tied()
                self._solved.clear()
                self._solved[options] = model
            return self._solved[options]

    def _set_model(self, model: Model) -> None:
        self._solved = {self._options(): model}

    def _columns(self) -> ColumnStats:
        rows = self._stream.all_rows()
        summary = self._stream.summary() if rows is None else exact_moments(rows, diagonal=True)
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
        """`n_samples_`, which is known without solving."""
        return sample_count(self._stream.weight, self._stream.count)

    @fitted
    def batch_size_(self) -> int:
        """`batch_size`, or scikit-learn's default of 5 p. It has no effect."""
        return self.batch_size or 5 * self.n_features_in_

    def _stored(self) -> Stored:
        return self._stream.stored()

    def _pickled(self) -> Stored:
        """Keep the solution too, so that loading needs no solve and gives identical scores."""
        self._apply_edits()
        with local_state(self).lock:
            solved = [{"k": o.n_components, **stored_model(m)} for o, m in self._solved.items()]
            return self._stream.pickled() | {"solved": solved}

    def _restore(self, stored: Stored) -> None:
        self._solved, self._stream = {}, TrackedStream.restored(stored)
        for each in stored.get("solved", ()):
            options = Options(each["k"], each["center"], each["standardize"], each["ddof"])
            self._solved[options] = model_from(each)


def add_stream(estimator: IncrementalPCA, stream: Stream, empty: Matrix) -> None:
    """Add rows that were summarised elsewhere. The estimator has had only the batch `empty`."""
    assert estimator._fit_schema is not None
    estimator._add(lambda _: stream, estimator._fit_schema, empty)


def _check_no_half_life(half_lives: Iterable[float | None]) -> None:
    if any(half_life is not None for half_life in half_lives):
        raise ValueError(
            "A model with a half_life cannot be merged, as the order of the two models' rows, "
            "and so their weights, is not known. To add up the weights as they stand, merge copies "
            "after set_params(half_life=None)."
        )

"""The estimator that turns embeddings into short codes."""

import copy
from dataclasses import replace
from functools import partial
from numbers import Integral, Real
from typing import Any, ClassVar, Self

from gpupca.backends import Backend
from gpupca.compress.choice import Request, choose
from gpupca.compress.codes import BITS, Rounding, bytes_per_row
from gpupca.compress.encoding import encode
from gpupca.compress.reading import fitted_rows
from gpupca.compress.trials import LEARNED_ROWS, Trials, learned
from gpupca.data.batches import can_read_again, no_batches
from gpupca.estimators.attributes import fitted
from gpupca.estimators.base import (
    Estimator,
    Interval,
    Stored,
    StrOptions,
    check_y_is_not_mask,
    described,
)
from gpupca.estimators.pca import PCA, pca_from
from gpupca.estimators.sample import Sampler, parts_of
from gpupca.model.fitted import Model
from gpupca.model.stored import model_from, stored_model
from gpupca.passes.stream import Stream
from gpupca.select.nearest import METRICS
from gpupca.select.neighbours import sampled_queries
from gpupca.solvers.fit import solve_stream
from gpupca.solvers.stream import extended


class Compressor(Estimator):
    """Short codes for nearest-neighbour search: an exact PCA, a rotation and a rounding.

    One pass gives the PCA and a sample, from which come the rotation and the recall@10 of each
    choice on held-out queries. With no parameters it keeps all the components, in float32.

    Parameters
    ----------
    n_components : int, optional
        The number of values in a code, which for binary codes are bits.
    dtype : "float32", "float16", "int8" or "binary", optional
        int8 codes have one scale for all columns. Binary codes are packed as by `np.packbits`.
    recall : float, optional
        Choose whatever is not given so as to reach this recall in the fewest bytes.
    max_bytes : int, optional
        The most bytes for a row. Without `recall`, choose the best recall within them.
    metric : "cosine", "euclidean" or "dot"
        The search whose neighbours are to be kept.
    device : str or None
        As in `PCA`.

    Examples
    --------
    >>> import numpy as np
    >>> rows = np.random.default_rng(0).normal(size=(500, 32))
    >>> codes = Compressor(16, dtype="binary").fit(rows).transform(rows)
    >>> codes.shape, codes.dtype.name
    ((500, 2), 'uint8')
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        "n_components": [Interval(Integral, 1, None, closed="left"), None],
        "dtype": [StrOptions(set(BITS)), None],
        "recall": [Interval(Real, 0, 1, closed="right"), None],
        "max_bytes": [Interval(Integral, 1, None, closed="left"), None],
        "metric": [StrOptions(set(METRICS))],
        "device": "no_validation",
    }
    _fit_attributes = (*Estimator._fit_attributes, "_rounding", "_metric", "_recall")
    _model: Model

    def __init__(
        self,
        n_components: int | None = None,
        *,
        dtype: str | None = None,
        recall: float | None = None,
        max_bytes: int | None = None,
        metric: str = "cosine",
        device: Any = None,
    ) -> None:
        self.n_components = n_components
        self.dtype = dtype
        self.recall = recall
        self.max_bytes = max_bytes
        self.metric = metric
        self.device = device

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = []
        return tags

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None, queries: Any = None) -> Self:
        """Fit anything that `PCA.fit` takes. A generator of batches will do.

        Recall is measured with up to 1,000 of `queries`, or else with rows held out of X.
        """
        self._fit(X, y, sample_weight, queries)
        return self

    def _fit(self, X: Any, y: Any = None, sample_weight: Any = None, queries: Any = None) -> Stream:
        """Fit, and return the stream of the rows, to which a later fit can add."""
        parts = partial(parts_of, X, sample_weight, self.device)
        self._validate_params()
        options = _pca_for(self.metric, self.n_components, self.device)._options()
        asked = sampled_queries(queries, self.device)
        stream, sampler, first = Stream(), Sampler(), None
        for matrix, schema in parts():
            if first is None:
                first = matrix.home, matrix.backend.name
                check_y_is_not_mask(y, matrix)
                request = self._request(matrix.home)
                request.candidates(matrix.width)  # This refuses before a pass is spent.
            for rows in fitted_rows(matrix, self.metric):
                stream = extended(stream, rows, options)
            sampler.add(matrix, schema)
        if first is None:
            raise no_batches()
        sample = sampler.sample()
        sample = sample.at_unit_length() if self.metric == "cosine" else sample
        whole = solve_stream(stream, options)
        # Queries that are held out of a small input are too large a share of it to stay in its PCA.
        is_unbiased = asked is not None or stream.count > len(sample)
        known = whole if is_unbiased else None
        again = None
        # A target must hold among all the rows, so they are read once more if that is possible.
        if self.recall is not None and stream.count > len(sample) and can_read_again(X):
            again = (rows for matrix, _ in parts() for rows in fitted_rows(matrix, self.metric))
        trials = partial(Trials, sample, self.metric, asked, known, most=whole.size, whole=again)
        recipe, recall = choose(request, whole.size, trials)
        model = whole.truncate(recipe.size)
        with sample.backend.scope():
            taught = sample.part(slice(LEARNED_ROWS)).scores(model)
            rotation, rounding = learned(recipe, sample, taught, self.metric)
        self._keep(replace(model, rotation=rotation), rounding, self.metric, recall)
        self._record(sample.schema, first[0])
        self._device_name = first[1]
        return stream

    def _request(self, home: Backend) -> Request:
        is_open = self.recall is not None or self.max_bytes is not None
        dtypes = [self.dtype or "float32"]
        if self.dtype is None and is_open:
            dtypes = [name for name in BITS if name == "binary" or hasattr(home.xp, name)]
        return Request(self.n_components, dtypes, self.recall, self.max_bytes)

    def _keep(self, model: Model, rounding: Rounding, metric: str, recall: float | None) -> None:
        self._model, self._rounding, self._metric, self._recall = model, rounding, metric, recall

    def fit_transform(
        self, X: Any, y: Any = None, sample_weight: Any = None, queries: Any = None
    ) -> Any:
        """Fit, then transform X. Batches are read twice, so a generator is refused."""
        self._check_rereadable(X)
        with self._undone_on_failure():
            return self.fit(X, y, sample_weight, queries)._encoded(X, True, sample_weight)

    def transform(self, X: Any) -> Any:
        """Return X's codes, in its library and on its device. Batches map lazily."""
        return self._encoded(X, True)

    def project(self, X: Any) -> Any:
        """Return the floats (..., k) that `transform` rounds, for queries and for rescoring."""
        return self._encoded(X, False)

    def _encoded(self, X: Any, is_rounded: bool, sample_weight: Any = None) -> Any:
        self._check_fitted()
        rounding = self._rounding if is_rounded else None
        affine, normalize = self._model.affine(), self._metric == "cosine"
        function = partial(encode, affine=affine, normalize=normalize, rounding=rounding)
        return self._by_batches(X, function, sample_weight)

    def align(self, reference: "Compressor") -> Self:
        """Return a new compressor whose codes can share an index with those of `reference`."""
        if not isinstance(reference, Compressor):
            raise TypeError(f"The reference is {described(reference)}. Pass a fitted Compressor.")
        own, other = ((each.dtype_, each._metric) for each in (self, reference))
        if own != other:
            raise ValueError(
                f"The reference gives {other[0]} codes for {other[1]} search, and this compressor "
                f"{own[0]} codes for {own[1]} search. Fit with the reference's dtype and metric."
            )
        model, old = self.pca_.align(reference).model_, reference.model_.columns
        if old.center:  # No rotation undoes a new mean, which would shift every code.
            columns = replace(model.columns, mean=old.mean, mean_rest=old.mean_rest)
            model = replace(model, columns=columns)
        return self._with_model(model, reference._rounding)

    def _with_model(self, model: Model, rounding: Rounding) -> Self:
        new = copy.copy(self)
        new._keep(model, rounding, self._metric, None)
        return new

    @fitted
    def pca_(self) -> PCA:
        """The rotated `PCA` whose `transform` is `project`."""
        pca = _pca_for(self._metric, self.n_components_, self.device)
        return pca_from(self._model, self, **pca.get_params())

    @fitted
    def n_components_(self) -> int:
        self._check_fitted()
        return self._model.size

    @fitted
    def dtype_(self) -> str:
        self._check_fitted()
        return self._rounding.dtype

    @fitted
    def scale_(self) -> float:
        """What the scores are multiplied by before they are rounded. It is 1 but for int8."""
        self._check_fitted()
        return self._rounding.scale

    @fitted
    def bytes_per_row_(self) -> int:
        return bytes_per_row(self.dtype_, self.n_components_)

    @fitted
    def recall_(self) -> float | None:
        """The codes' recall@10 on held-out queries. It is None after `align`, or with few rows."""
        self._check_fitted()
        return self._recall

    @property
    def _n_features_out(self) -> int:
        return self.bytes_per_row_ if self.dtype_ == "binary" else self.n_components_

    def _stored(self) -> Stored:
        rounding = self._rounding
        codes = {"code_dtype": rounding.dtype, "code_scale": rounding.scale}
        return stored_model(self._model) | codes | {"metric": self._metric, "recall": self._recall}

    def _restore(self, stored: Stored) -> None:
        rounding = Rounding(stored["code_dtype"], stored["code_scale"])
        self._keep(model_from(stored), rounding, stored["metric"], stored["recall"])


def _pca_for(metric: str, size: int | None, device: Any) -> PCA:
    """Centring keeps distances, but would change angles and dot products."""
    center, normalize = metric == "euclidean", metric == "cosine"
    return PCA(size, center=center, normalize=normalize, ddof=0, device=device)

"""The estimator that turns embeddings into short codes."""

import copy
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np

from gpupca.backends import Array, Backend, MatmulPrecision
from gpupca.backends.base import concat_blocks
from gpupca.compress import choice
from gpupca.compress.quantizer import BITS, USUAL_DTYPES, Quantizer
from gpupca.data.inputs import is_array
from gpupca.data.matrix import Matrix
from gpupca.data.options import Options
from gpupca.data.partition import in_blocks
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
from gpupca.estimators.sample import Sampler, unit_rows
from gpupca.model.fitted import Model
from gpupca.model.projection import project
from gpupca.model.stored import model_from, stored_model
from gpupca.select.search import MOST_QUERIES, NoRecall, Search, may_overfit

NEIGHBORS = 10
_BLOCK_ENTRIES = 2**25  # A block's float32 scores take under 128 MiB.


class Compressor(Estimator):
    """Short codes for nearest-neighbour search: an exact PCA, a rotation and a quantizer.

    Held-out queries choose among the codes on a sample, and measure the recall@10 of the choice
    among all the rows. With no parameters it keeps all the components, in float32.

    Parameters
    ----------
    n_components : int, optional
        The number of values in a code, which for binary codes are bits.
    dtype : "float32", "float16", "int8", "int4", "int2", "binary", or a list to choose among
        The last three are packed in uint8. With None, a choice leaves out int4 and int2, which
        few stores take as they are.
    recall : float, optional
        Choose whatever is not given so as to reach this recall in the fewest bytes.
    max_bytes : int, optional
        The most bytes for a row. Without `recall`, choose the best recall within them.
    metric : "cosine", "euclidean" or "dot"
        The search whose neighbours are to be kept.
    rescore : int, optional
        Measure recall after this many candidates are ranked again by the original vectors.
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
        "dtype": [StrOptions(set(BITS)), list, tuple, None],
        "recall": [Interval(Real, 0, 1, closed="right"), None],
        "max_bytes": [Interval(Integral, 1, None, closed="left"), None],
        "metric": [StrOptions({"cosine", "euclidean", "dot"})],
        "rescore": [Interval(Integral, NEIGHBORS, None, closed="left"), None],
        "device": "no_validation",
    }
    _fit_attributes = (*Estimator._fit_attributes, "_quantizer", "_recall", "_rescored")

    def __init__(
        self,
        n_components: int | None = None,
        *,
        dtype: str | list[str] | None = None,
        recall: float | None = None,
        max_bytes: int | None = None,
        metric: str = "cosine",
        rescore: int | None = None,
        device: Any = None,
    ) -> None:
        self.n_components = n_components
        self.dtype = dtype
        self.recall = recall
        self.max_bytes = max_bytes
        self.metric = metric
        self.rescore = rescore
        self.device = device

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = []
        return tags

    def __repr__(self, N_CHAR_MAX: int = 700) -> str:
        chosen = f"  # {self.summary()}" if self.__sklearn_is_fitted__() else ""
        return f"{super().__repr__(N_CHAR_MAX)}{chosen}"

    def summary(self) -> str:
        """Return one line on the codes that were chosen, how to search them, and their recall."""
        values = "bits" if self.dtype_ == "binary" else f"{self.dtype_} values"
        size = f"{self.n_components_} {values} in {self.bytes_per_row_} bytes a row"
        how = "decoded and searched" if self._quantizer.is_asymmetric else "searched"
        rescored = f" after rescoring {self._rescored}" if self._rescored else ""
        recall = "" if self.recall_ is None else f", recall@10 {self.recall_:.3f}{rescored}"
        return f"{size}, {how} by {self.distance_}{recall}"

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None, queries: Any = None) -> Self:
        """Fit anything that `PCA.fit` takes. Measuring recall reads the rows again.

        Recall is measured with up to 1,000 of `queries`, or else with rows held out of X.
        """
        self._validate_params()
        sampler = Sampler(X, sample_weight, device=self.device, unit_length=self.metric == "cosine")
        check_y_is_not_mask(y, first := sampler.first)
        dtypes = self._dtypes(first.output_backend)
        allowed = partial(choice.candidates, dtypes, self.n_components, self.max_bytes)
        size = max(specs[-1].size for specs in allowed(first.width))
        # Batches may turn out to have fewer rows than `size`, so they get all their components.
        is_truncated = not sampler.is_batched and size < min(first.count, first.width)
        count = int(size) if is_truncated or self.n_components else None
        # Centring keeps distances, but would change angles and dot products.
        model = sampler.fit(Options(count, center=self.metric == "euclidean", ddof=0))
        spec, codec, recall = self._choose(sampler, model, allowed(model.size), queries)
        self._model = replace(model.truncate(spec.size), rotation=codec[0])
        self._quantizer, self._recall, self._rescored = codec[1], recall, self.rescore
        self._record(sampler.schema, first.output_backend, first.backend.name)
        return self

    def _dtypes(self, output: Backend) -> list[str]:
        if self.dtype is None:
            usual = [name for name in USUAL_DTYPES if name == "binary" or hasattr(output.xp, name)]
            return usual if self.recall or self.max_bytes else ["float32"]
        dtypes = [self.dtype] if isinstance(self.dtype, str) else list(self.dtype)
        if not dtypes or not all(isinstance(name, str) and name in BITS for name in dtypes):
            raise ValueError(f"dtype={self.dtype!r} must list one or more of {', '.join(BITS)}.")
        if len(set(dtypes)) > 1 and not (self.recall or self.max_bytes):
            raise ValueError("A list of dtypes needs recall or max_bytes to choose by. Pass one.")
        return dtypes

    def _choose(
        self, sampler: Sampler, model: Model, allowed: choice.Candidates, queries: Any
    ) -> tuple[choice.CodeSpec, choice.Codec, float | None]:
        """Return the spec, its rotation and quantizer, and its recall if there is a true figure.

        Where the model may overfit its queries, recall is measured on a refit without them.
        """
        spec, recall, is_fixed = allowed[0][-1], None, not (self.recall or self.max_bytes)
        refit = queries is None and may_overfit(model, is_fixed)
        if is_fixed and not (refit or sampler.is_batched or spec.dtype == "binary"):
            sampler.size = min(sampler.size, 5 * MOST_QUERIES)  # for queries and a range only
        sample = sampler.sample()
        try:
            search = Search(sample, NEIGHBORS, self.metric, queries)
        except NoRecall:
            if self.recall is not None or len(allowed) > 1:
                raise
        else:
            if not sample.is_complete:  # A refit's shorter scores could make hubs of unseen rows.
                refit &= len(sample) >= 2 * sample.schema.width and self.metric != "euclidean"
            measured = search.fit(model.columns.center, model.size) if refit else model
            chooser = choice.Chooser(search, measured, self.rescore)
            spec = chooser.cheapest(allowed, self.recall) if self.recall else chooser.best(allowed)
            with suppress(NoRecall):
                search.check_size(spec.size)
                recall = chooser.recalls.of_all([spec])[0]
            if not refit:
                return spec, chooser.codec(spec), recall
        training = sample.take(np.arange(min(len(sample), choice.TRAINING_ROWS))).matrix
        return spec, choice.train(self.metric, project(training, model.affine()), spec), recall

    def fit_transform(
        self, X: Any, y: Any = None, sample_weight: Any = None, queries: Any = None
    ) -> Any:
        """Fit, then transform X. Batches are read twice, so a generator is refused."""
        self._check_rereadable(X)
        with self._undone_on_failure():
            return self.fit(X, y, sample_weight, queries)._encoded(X, True, sample_weight)

    def transform(self, X: Any) -> Any:
        """Return the codes of X, or of one vector, where X is. Batches map lazily."""
        return self._encoded(X, True)

    def project(self, X: Any) -> Any:
        """Return the floats (..., k) that `transform` rounds, for queries and for rescoring."""
        return self._encoded(X, False)

    def _encoded(self, X: Any, quantize: bool, sample_weight: Any = None) -> Any:
        if _is_vector(X):
            return self._encoded([X], quantize)[0, :]
        encode = partial(_encode, self.model_, self._quantizer, quantize)
        return self._by_batches(X, partial(_by_blocks, encode), sample_weight)

    def inverse_transform(self, X: Any) -> Any:
        """Return the rows that these codes stand for, at unit length for cosine search."""
        if _is_vector(X):
            return self.inverse_transform([X])[0, :]
        decode = partial(_decode, self.model_, self._quantizer)
        return self._by_rows(X, partial(_by_blocks, decode), Estimator._read_scores)

    def align(self, reference: "Compressor") -> Self:
        """Return a new compressor whose codes can share an index with those of `reference`."""
        if not isinstance(reference, Compressor):
            raise TypeError(f"The reference is {described(reference)}. Pass a fitted Compressor.")
        own, other = ((each.dtype_, each._quantizer.metric) for each in (self, reference))
        if own != other:
            raise ValueError(
                f"The reference gives {other[0]} codes for {other[1]} search, and this compressor "
                f"{own[0]} codes for {own[1]} search. Fit with the reference's dtype and metric."
            )
        model, old = self.pca_.align(reference).model_, reference.model_.columns
        if old.center:  # No rotation undoes a new mean, which would shift every code.
            columns = replace(model.columns, mean=old.mean, mean_rest=old.mean_rest)
            model = replace(model, columns=columns)
        return self._with_model(model, reference._quantizer)

    def _with_model(self, model: Model, quantizer: Quantizer) -> Self:
        new = copy.copy(self)
        new._model, new._quantizer, new._recall = model, quantizer, None
        return new

    @fitted
    def pca_(self) -> PCA:
        """The rotated `PCA` behind `project`. For cosine search, it is that of the unit rows."""
        model, normalize = self.model_, self._quantizer.normalize
        given = {"center": model.columns.center, "normalize": normalize, "device": self.device}
        return pca_from(model, self, n_components=model.size, ddof=0, **given)

    @fitted
    def n_components_(self) -> int:
        """The number of values in a code, which for binary codes are bits."""
        return int(self.model_.size)

    @fitted
    def dtype_(self) -> str:
        """The dtype of the codes, as given or chosen."""
        return self._quantizer.dtype

    @fitted
    def distance_(self) -> str:
        """What to search by: "hamming", "euclidean" or "dot", or for int4 and int2 the metric."""
        return self._quantizer.distance

    @fitted
    def scale_(self) -> float:
        """The integer levels in one unit of the scores. It is 1 for floats and bits."""
        return self._quantizer.scale

    @fitted
    def bytes_per_row_(self) -> int:
        """The size of one code."""
        return choice.CodeSpec(self.dtype_, self.n_components_).bytes

    @fitted
    def recall_(self) -> float | None:
        """The recall@10 of held-out queries among all the fitted rows, or None if it is unknown."""
        return self._recall

    @property
    def _n_features_out(self) -> int:
        return self.bytes_per_row_ if BITS[self.dtype_] < 8 else self.n_components_

    def _stored(self) -> Stored:
        measured = {"recall": self._recall, "rescored": self._rescored}
        return stored_model(self._model) | self._quantizer.stored() | measured

    def _restore(self, stored: Stored) -> None:
        self._model, self._quantizer = model_from(stored), Quantizer.from_stored(stored)
        self._recall, self._rescored = stored["recall"], stored.get("rescored")


def _is_vector(X: Any) -> bool:
    if is_array(X):
        return bool(X.ndim == 1 and str(X.dtype) != "object")
    return isinstance(X, list | tuple) and len(X) > 0 and isinstance(X[0], Real)


def _by_blocks(function: Callable[[Matrix], Array], matrix: Matrix) -> Array:
    """Join `function` of each row block, so that the scores of all the rows are never held."""
    output = matrix.output_backend
    with matrix.scope(), output.scope():
        try:
            first, *rest = map(function, in_blocks(matrix, _BLOCK_ENTRIES))
        except ValueError:
            matrix.check_finite()  # A block would number its rows from 0.
            raise
        joined = output.xp.concat([first, *rest]) if rest else first
        return output.xp.reshape(joined, (*matrix.shape[:-1], joined.shape[1]))


def _encode(model: Model, quantizer: Quantizer, quantize: bool, matrix: Matrix) -> Array:
    if quantizer.metric == "cosine" and not quantizer.normalize:
        matrix = unit_rows(matrix)
    output, scores = matrix.output_backend, project(matrix, model.affine(), quantizer.normalize)
    scores, encode = quantizer.replace_zeros(output, scores), partial(quantizer.encode, output)
    slices = output.row_blocks(matrix.rows, model.size) or [slice(0, 0)]  # that fit in cache
    return concat_blocks(output, lambda s: encode(scores[s, :]), slices) if quantize else scores


def _decode(model: Model, quantizer: Quantizer, matrix: Matrix) -> Array:
    columns, matmul = model.columns, MatmulPrecision(model.columns.precision.result)
    backend = matrix.backend.for_matmul(matmul)
    scores = quantizer.decode(backend, matrix.block(slice(0, matrix.rows), matmul), model.size)
    if quantizer.dtype == "binary":  # A sign stands for the mean magnitude of a normal score.
        mean = model.rotated(model.components @ (columns.mean - columns.centre))
        spread = np.sqrt(2 / np.pi * model.of_each_score(model.variances))
        scores = scores * backend.asarray(np.maximum(spread, abs(mean)), matmul.dtype)
    decoded = Matrix.of(scores, backend, columns.precision)
    decoded = replace(decoded, output_backend=matrix.output_backend)
    return project(decoded, model.affine(inverse=True), quantizer.metric == "cosine")

"""Learning each kind of code from a sample, and choosing among them by recall and by bytes."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import NamedTuple

from gpupca.backends import Array, Backend, HostArray, backend_of
from gpupca.backends.base import unit_vectors
from gpupca.backends.host import serial_blas
from gpupca.compress.quantizer import BITS, Quantizer
from gpupca.model.fitted import Model
from gpupca.model.projection import project
from gpupca.model.rotation import ITQ_STEPS, itq, random_rotation
from gpupca.select.search import Distances, NoRecall, Ranker, Recalls, Search

TRAINING_ROWS = 10_000  # for a rotation and a quantizer's range
_FULL_ITQ_BITS = 512  # A step of ITQ costs the cube of the bits, so wider codes get fewer steps.
_NEARLY_PARALLEL = 0.25  # the least ratio of the first component: e5 has 0.8, and MiniLM 0.08
_CLEAR_GAIN = 0.01  # Unit scores suit any distance, so others must beat their recall by this.


class CodeSpec(NamedTuple):
    dtype: str
    size: int
    itq: bool = False  # whether bits follow ITQ, or only its random start
    normalize: bool = True  # whether a cosine search scales the scores to unit length

    @property
    def bytes(self) -> int:
        return -(-self.size * BITS[self.dtype] // 8)


Candidates = list[list[CodeSpec]]  # a list for each dtype, from small to large
Codec = tuple[HostArray | None, Quantizer]  # a rotation, and the quantizer after it


def candidates(
    dtypes: Sequence[str], size: int | None, max_bytes: int | None, most: int
) -> Candidates:
    """Return the specs that the parameters allow, with at most `most` components."""
    found = []
    for dtype in sorted(set(dtypes), key=BITS.__getitem__):
        step = max(1, 8 // BITS[dtype])  # Values that would not fill their last byte save nothing.
        specs = [CodeSpec(dtype, k) for k in ([size] if size else [*range(step, most, step), most])]
        found.append([spec for spec in specs if max_bytes is None or spec.bytes <= max_bytes])
    if not any(found):
        least = CodeSpec(min(dtypes, key=BITS.__getitem__), size or 1)
        raise ValueError(
            f"max_bytes={max_bytes} is too few: {least.size} {least.dtype} components take "
            f"{least.bytes} bytes. Allow more bytes, or ask for less."
        )
    return [specs for specs in found if specs]


def train(metric: str, scores: Array, spec: CodeSpec) -> Codec:
    """Return the rotation and the quantizer for rows with these principal scores."""
    backend = backend_of(scores)
    quantizer = Quantizer(spec.dtype, metric, metric == "cosine" and spec.normalize)
    if spec.dtype.startswith("float"):
        return None, quantizer
    with backend.scope():
        scores = _leading(backend, scores, spec.size, quantizer.normalize)
        if spec.dtype == "binary":
            steps = int(ITQ_STEPS * min(1, _FULL_ITQ_BITS / spec.size) ** 3) if spec.itq else 0
            return itq(backend, scores, steps=steps), quantizer
        rotation = random_rotation(scores.shape[1])  # It evens the variances, for one scale.
        rotated = scores @ backend.asarray(rotation, backend.dtype_name(scores))
        return rotation, quantizer.fitted(backend, rotated, rotation[-1].copy())


def _leading(backend: Backend, scores: Array, size: int, normalize: bool) -> Array:
    scores = scores[:, : min(size, scores.shape[1])]  # A fit of few rows may have fewer.
    return unit_vectors(backend.xp, scores, 1)[0] if normalize else scores


def _ranker(codec: Callable[[CodeSpec], Codec], spec: CodeSpec, queries: Array) -> Ranker:
    """Return the distances that a user's search of these codes would compute."""
    backend, (rotation, quantizer) = backend_of(queries), codec(spec)
    rotation = None if rotation is None else backend.asarray(rotation, backend.dtype_name(queries))

    def projected(scores: Array) -> Array:
        scores = _leading(backend, scores, spec.size, quantizer.normalize)
        return quantizer.replace_zeros(backend, scores if rotation is None else scores @ rotation)

    def quantized(scores: Array) -> Array:
        levels = quantizer.levels(backend, projected(scores))
        return quantizer.dequantize(backend, levels) if quantizer.is_asymmetric else levels

    queries = projected(queries) if quantizer.is_asymmetric else quantized(queries)
    metric = "dot" if spec.dtype == "binary" else quantizer.distance  # Hamming, for -1 and 1
    distances = Distances(backend, queries, metric)
    return lambda scores: distances(quantized(scores))


class Chooser:
    """The codes of one model's scores, with their recall in a search."""

    def __init__(self, search: Search, model: Model, rescore: int | None) -> None:
        with search.sample.backend.scope(), serial_blas(search.backend):
            scores = project(search.training(TRAINING_ROWS).matrix, model.affine())
            self._overflows_float16 = bool(backend_of(scores).absmax(scores) > 2**15)
        self.search, self.codec = search, cache(partial(train, search.metric, scores))
        ranker = partial(_ranker, self.codec)
        self.recalls = Recalls[CodeSpec](search, model.affine(), ranker, rescore)
        self._is_parallel = search.metric == "cosine" and model.ratios[0] > _NEARLY_PARALLEL

    def variants(self, spec: CodeSpec) -> list[CodeSpec]:
        """Return the spec, and after it any of the same size that may do better."""
        if spec.dtype == "binary":
            return [spec, spec._replace(itq=True)]
        # Between nearly parallel rows, the dropped part matters, and the scores' length tells it.
        if self._is_parallel and BITS[spec.dtype] >= 8:
            return [spec, spec._replace(normalize=False)]
        return [spec]

    def best(self, allowed: Candidates) -> CodeSpec:
        """Return the best of each dtype's largest codes, and of equally good ones the cheapest."""
        specs = [spec for each in self._usable(allowed) for spec in self.variants(each[-1])]
        try:
            recalls = dict(zip(specs, self.recalls.of_all(specs), strict=True))
        except NoRecall:  # The rows cannot be read again, so the sample must choose.
            recalls = {spec: self.recalls.of_sample(spec) for spec in specs}
        return max(specs, key=lambda s: (recalls[s] + _CLEAR_GAIN * s.normalize, -s.bytes))

    def cheapest(self, allowed: Candidates, target: float) -> CodeSpec:
        """Return the smallest codes that reach `target`, if possible by two standard errors."""
        self.search.check_size(min(each[0].size for each in allowed))
        allowed = [[s for s in each if s.size <= self.search.max_size] for each in allowed]
        allowed = self._usable([each for each in allowed if each])
        propose = partial(self._propose, allowed, target)
        for margin in (2, 0):
            if found := self.recalls.confirm(propose, target, margin):
                return found
        best = self.best(allowed)
        if (recall := self.recalls.of_all([best])[0]) >= target:
            return best
        raise ValueError(
            f"No allowed codes reach a recall@{self.search.neighbors} of {target:g}. The best is "
            f"{recall:.3f}, from {best.size} {best.dtype} components in {best.bytes} bytes a row. "
            f"The rows can measure up to k={self.search.max_size}. Lower the target, or allow more."
        )

    def _propose(
        self, allowed: Candidates, target: float, estimate: Callable[[CodeSpec], float]
    ) -> CodeSpec | None:
        """Bisect each dtype's sizes for the fewest bytes whose estimate reaches `target`."""

        def variant(spec: CodeSpec) -> CodeSpec:
            # A variant is tried only where halving the misses would do. ITQ took a sixth off
            # MiniLM's, and the dot product a third off e5's.
            is_near = 0 < target - estimate(spec) <= 1 - target + _CLEAR_GAIN
            return self.variants(spec)[-1] if is_near else spec

        found = None
        for specs in allowed:
            cheaper = [spec for spec in specs if found is None or spec.bytes < found.bytes]
            if cheaper and estimate(variant(cheaper[-1])) >= target:
                index = bisect_left(cheaper[:-1], target, key=lambda spec: estimate(variant(spec)))
                found = variant(cheaper[index])
        return found

    def _usable(self, allowed: Candidates) -> Candidates:
        others = [each for each in allowed if each[0].dtype != "float16"]
        return others if others and self._overflows_float16 else allowed

"""Learning each kind of code from a sample, and choosing among them by recall and by bytes."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from gpupca.backends import Array, Backend, HostArray
from gpupca.backends.norms import unit_vectors
from gpupca.compress.quantizer import BITS, Quantizer, bytes_per_row
from gpupca.model.fitted import Model
from gpupca.model.rotation import ITQ_STEPS, itq, random_rotation
from gpupca.select.search import Distances, NoRecall, Ranker, Recalls, Search

NEIGHBORS = 10
TRAINING_ROWS = 10_000  # for a rotation and a quantizer's range
_FULL_ITQ_BITS = 512  # A step of ITQ costs the cube of the bits, so wider codes get fewer steps.
# Rows are nearly parallel if the first component holds this share: e5 has 0.8, and MiniLM 0.08.
_NEARLY_PARALLEL = 0.25
_CLEAR_GAIN = 0.01  # Unit scores can be searched by any distance, so they yield only to this gain.
# A variant is tried only where the plain codes miss at most this many times the neighbours that a
# target allows. On MiniLM, ITQ took a sixth off the misses, and on e5 the dot product a third.
_HOPELESS = 2


class CodeSpec(NamedTuple):
    """A kind of code. The variant of bits is ITQ, and that of others is scores of any length."""

    dtype: str
    size: int
    is_variant: bool = False

    @property
    def bytes(self) -> int:
        return bytes_per_row(self.dtype, self.size)


Ladder = list[CodeSpec]  # one dtype, from small to large


def ladders(
    dtypes: Sequence[str], size: int | None, max_bytes: int | None, most: int
) -> list[Ladder]:
    """Return the specs that the parameters allow, with at most `most` components."""
    found = []
    for dtype in sorted(set(dtypes), key=BITS.__getitem__):
        step = max(1, 8 // BITS[dtype])  # Values that would not fill their last byte save nothing.
        specs = [CodeSpec(dtype, k) for k in ([size] if size else [*range(step, most, step), most])]
        found.append([spec for spec in specs if spec.bytes <= (max_bytes or spec.bytes)])
    if not any(found):
        least = CodeSpec(min(dtypes, key=BITS.__getitem__), size or 1)
        raise ValueError(
            f"max_bytes={max_bytes} is too few: {least.size} {least.dtype} components take "
            f"{least.bytes} bytes. Allow more bytes, or ask for less."
        )
    return [ladder for ladder in found if ladder]


def learn(
    spec: CodeSpec, metric: str, backend: Backend, scores: Array
) -> tuple[HostArray | None, Quantizer]:
    """Return the rotation and the quantizer for rows with these principal scores."""
    normalize = metric == "cosine" and not (spec.is_variant and spec.dtype != "binary")
    quantizer = Quantizer(spec.dtype, metric, normalize)
    if spec.dtype.startswith("float"):
        return None, quantizer
    with backend.scope():
        scores = _leading(backend, scores, spec.size, normalize)
        if spec.dtype == "binary":
            steps = int(ITQ_STEPS * min(1, _FULL_ITQ_BITS / spec.size) ** 3) * spec.is_variant
            return itq(backend, scores, steps=steps), quantizer
        rotation = random_rotation(spec.size)  # It evens the variances, so one scale suits all.
        rotated = scores @ backend.put(rotation, backend.dtype_name(scores))
        return rotation, quantizer.fitted(backend, rotated, rotation[-1].copy())


def _leading(backend: Backend, scores: Array, size: int, normalize: bool) -> Array:
    """Return the first `size` scores. A fit of fewer rows than that lacks some, which are 0."""
    xp, (rows, fitted) = backend.xp, scores.shape
    scores = scores[:, : min(size, fitted)]
    if size > fitted:
        zeros = backend.zeros((rows, size - fitted), backend.dtype_name(scores))
        scores = xp.concat([scores, zeros], axis=1)
    return unit_vectors(xp, scores, 1)[0] if normalize else scores


class Chooser:
    """The codes of one model's scores, with their recall in a search."""

    def __init__(self, search: Search, model: Model, rescore: int | None = None) -> None:
        self.search, self.recalls = search, Recalls(search, model, self._ranker, rescore)
        training, backend = search.training(TRAINING_ROWS), search.backend
        with backend.scope(), backend.sparing_threads():
            scores = self.recalls.scores(search.read(training.matrix, slice(0, len(training))))
            self._fits_float16 = backend.number(backend.peak(scores)) < np.finfo("float16").max / 2
        self._is_parallel = search.metric == "cosine" and model.shares[0] > _NEARLY_PARALLEL
        learned = partial(learn, metric=search.metric, backend=backend, scores=scores)
        self.learned = lru_cache(maxsize=8)(learned)

    def _ranker(self, spec: CodeSpec, queries: Array) -> Ranker:
        """Return the distances that a user's search of these codes would compute."""
        backend, (rotation, quantizer) = self.search.backend, self.learned(spec)
        turn = None if rotation is None else backend.put(rotation, self.search.dtype)

        def projected(scores: Array) -> Array:
            scores = _leading(backend, scores, spec.size, quantizer.normalize)
            return quantizer.with_zeros_moved(backend, scores if turn is None else scores @ turn)

        def searched(scores: Array) -> Array:
            levels = quantizer.levels(backend, projected(scores))
            return quantizer.scores(backend, levels) if quantizer.is_asymmetric else levels

        asking = projected(queries) if quantizer.is_asymmetric else searched(queries)
        metric = "dot" if spec.dtype == "binary" else quantizer.distance  # Hamming, for -1 and 1
        distances = Distances(backend, asking, metric)
        return lambda scores: distances(searched(scores))

    def variants(self, spec: CodeSpec) -> list[CodeSpec]:
        """Return the plain spec, and its variant where that may do better.

        Nearly parallel rows differ mostly in what the PCA drops, and the lengths of their scores
        say how much that is.
        """
        has_variant = spec.dtype == "binary" or (self._is_parallel and BITS[spec.dtype] >= 8)
        return [spec._replace(is_variant=flag) for flag in (False, True)[: 1 + has_variant]]

    def best(self, ladders: list[Ladder]) -> CodeSpec:
        """Return the best of each dtype's largest codes, and of equally good ones the cheapest."""
        specs = [spec for ladder in self._usable(ladders) for spec in self.variants(ladder[-1])]
        recalls = None
        with suppress(NoRecall):  # If the rows cannot be read again, the sample must choose.
            recalls = self.recalls.of_all(specs)
        values = dict(zip(specs, recalls or map(self.recalls.of_sample, specs), strict=True))
        return max(specs, key=lambda spec: (values[spec].value - _penalty(spec), -spec.bytes))

    def cheapest(self, ladders: list[Ladder], target: float) -> CodeSpec:
        """Return the smallest codes that reach `target`, if possible by two standard errors."""
        self.search.check_size(min(ladder[0].size for ladder in ladders))
        allowed = [[spec for spec in each if spec.size <= self.search.most] for each in ladders]
        allowed = self._usable([ladder for ladder in allowed if ladder])
        for errors in (2, 0):
            propose = partial(self._propose, allowed, target)
            if (found := self.recalls.confirmed(propose, target, errors)) is not None:
                return found
        best = self.best(allowed)
        if (recall := self.recalls.of_all([best])[0].value) >= target:
            return best
        is_limited = self.search.most < max(ladder[-1].size for ladder in ladders)
        raise ValueError(
            f"No allowed codes reach a recall@{self.search.neighbors} of {target:g}. The best is "
            f"{recall:.3f}, from {best.size} {best.dtype} components in {best.bytes} bytes a row. "
            "Lower the target, or allow more bytes, more components or another dtype."
            + f" These rows are too few to measure over {self.search.most} components."
            * is_limited
        )

    def _propose(
        self, ladders: list[Ladder], target: float, estimate: Callable[[CodeSpec], float]
    ) -> CodeSpec | None:
        def reaching(plain: CodeSpec) -> CodeSpec | None:
            if (recall := estimate(plain)) >= target:
                return plain
            is_near = 1 - recall <= _HOPELESS * (1 - target) + _CLEAR_GAIN
            others = self.variants(plain)[1:] if is_near else []
            return next((spec for spec in others if estimate(spec) >= target), None)

        found = None
        for ladder in ladders:
            cheaper = [spec for spec in ladder if found is None or spec.bytes < found.bytes]
            if cheaper and reaching(cheaper[-1]):
                place = bisect_left(cheaper[:-1], True, key=lambda spec: bool(reaching(spec)))
                found = cheaper[place]
        return found and max(
            self.variants(found), key=lambda s: (estimate(s) >= target, estimate(s) - _penalty(s))
        )

    def _usable(self, ladders: list[Ladder]) -> list[Ladder]:
        others = [ladder for ladder in ladders if ladder[0].dtype != "float16"]
        return ladders if self._fits_float16 or not others else others


def _penalty(spec: CodeSpec) -> float:
    return _CLEAR_GAIN * (spec.is_variant and spec.dtype != "binary")

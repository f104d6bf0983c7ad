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
# Rows are nearly parallel if the first component holds this share: e5 has 0.8, and MiniLM 0.08.
_NEARLY_PARALLEL = 0.25
_CLEAR_GAIN = 0.01  # Unit scores can be searched by any distance, so they yield only to this gain.


class CodeSpec(NamedTuple):
    """A kind of code. The variant of bits is ITQ, and that of others is scores of any length."""

    dtype: str
    size: int
    is_variant: bool = False

    @property
    def bytes(self) -> int:
        return -(-self.size * BITS[self.dtype] // 8)


Ladder = list[CodeSpec]  # one dtype, from small to large
Codec = tuple[HostArray | None, Quantizer]  # with the rotation before it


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


def learn(metric: str, scores: Array, spec: CodeSpec) -> Codec:
    """Return the rotation and the quantizer for rows with these principal scores."""
    backend = backend_of(scores)
    normalize = metric == "cosine" and not (spec.is_variant and spec.dtype != "binary")
    quantizer = Quantizer(spec.dtype, metric, normalize)
    if spec.dtype.startswith("float"):
        return None, quantizer
    with backend.scope():
        scores = _leading(backend, scores, spec.size, normalize)
        if spec.dtype == "binary":
            steps = int(ITQ_STEPS * min(1, _FULL_ITQ_BITS / spec.size) ** 3) * spec.is_variant
            return itq(backend, scores, steps=steps), quantizer
        rotation = random_rotation(scores.shape[1])  # It evens the variances, for one scale.
        rotated = scores @ backend.asarray(rotation, backend.dtype_name(scores))
        return rotation, quantizer.fitted(backend, rotated, rotation[-1].copy())


def _leading(backend: Backend, scores: Array, size: int, normalize: bool) -> Array:
    scores = scores[:, : min(size, scores.shape[1])]  # A fit of few rows may have fewer.
    return unit_vectors(backend.xp, scores, 1)[0] if normalize else scores


def _ranker(learned: Callable[[CodeSpec], Codec], spec: CodeSpec, queries: Array) -> Ranker:
    """Return the distances that a user's search of these codes would compute."""
    backend, (rotation, quantizer) = backend_of(queries), learned(spec)
    turn = None if rotation is None else backend.asarray(rotation, backend.dtype_name(queries))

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


class Chooser:
    """The codes of one model's scores, with their recall in a search."""

    def __init__(self, search: Search, model: Model, rescore: int | None) -> None:
        with search.sample.backend.scope(), serial_blas(search.backend):
            scores = project(search.training(TRAINING_ROWS).matrix, model.affine())
            self._overflows = "float16" if backend_of(scores).absmax(scores) > 2**15 else ""
        self.search, self.learned = search, cache(partial(learn, search.metric, scores))
        self.recalls = Recalls[CodeSpec](search, model, partial(_ranker, self.learned), rescore)
        # Between nearly parallel rows, the dropped part matters, and the scores' length tells it.
        self._is_parallel = search.metric == "cosine" and model.ratios[0] > _NEARLY_PARALLEL

    def variants(self, spec: CodeSpec) -> list[CodeSpec]:
        """Return the plain spec, and its variant where that may do better."""
        has_variant = spec.dtype == "binary" or (self._is_parallel and BITS[spec.dtype] >= 8)
        return [spec._replace(is_variant=flag) for flag in (False, True)[: 1 + has_variant]]

    def best(self, ladders: list[Ladder]) -> CodeSpec:
        """Return the best of each dtype's largest codes, and of equally good ones the cheapest."""
        specs = [spec for ladder in self._usable(ladders) for spec in self.variants(ladder[-1])]
        try:
            recalls = self.recalls.of_all(specs)
        except NoRecall:  # The rows cannot be read again, so the sample must choose.
            recalls = list(map(self.recalls.of_sample, specs))
        costs = {spec: _CLEAR_GAIN * (spec.is_variant and spec.dtype != "binary") for spec in specs}
        return max(specs, key=lambda s: (recalls[specs.index(s)] - costs[s], -s.bytes))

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
        if (recall := self.recalls.of_all([best])[0]) >= target:
            return best
        raise ValueError(
            f"No allowed codes reach a recall@{self.search.neighbors} of {target:g}. The best is "
            f"{recall:.3f}, from {best.size} {best.dtype} components in {best.bytes} bytes a row. "
            f"These rows can measure up to k={self.search.most}. Lower the target, or allow more."
        )

    def _propose(
        self, ladders: list[Ladder], target: float, estimate: Callable[[CodeSpec], float]
    ) -> CodeSpec | None:
        def tried(plain: CodeSpec) -> CodeSpec:
            # ITQ took a sixth off MiniLM's misses, and the dot product a third off e5's.
            is_near = 0 < target - estimate(plain) <= 1 - target + _CLEAR_GAIN
            return self.variants(plain)[-1] if is_near else plain

        found = None
        for ladder in ladders:
            cheaper = [spec for spec in ladder if found is None or spec.bytes < found.bytes]
            if cheaper and estimate(tried(cheaper[-1])) >= target:
                place = bisect_left(cheaper[:-1], target, key=lambda spec: estimate(tried(spec)))
                found = tried(cheaper[place])
        return found

    def _usable(self, ladders: list[Ladder]) -> list[Ladder]:
        return [each for each in ladders if each[0].dtype != self._overflows] or ladders

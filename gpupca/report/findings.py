"""What a person should know about the data, in plain sentences."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpupca.compress.compressor import Compressor
from gpupca.report.study import TARGET, Study, count_for
from gpupca.select.spectrum import Spectrum

# (fraction of rows, fraction of variance that is suspect). Normal scores: (1%, 8%) and (5%, 28%).
_CONCENTRATED = ((0.01, 0.5), (0.05, 0.75))
# Up to 3 columns dominate if they hold 80% of the variance, each with 5 times the median deviation.
_DOMINANT_FRACTION, _DOMINANT_RATIO, _MOST_DOMINANT = 0.8, 25, 3
_NOTABLE_RECALL = 0.02  # twice the standard error of a recall


class Finding(NamedTuple):
    headline: str
    detail: str
    is_warning: bool = False


def findings(study: Study) -> list[Finding]:
    """Return the findings that apply, with the warnings first."""
    warnings = _few_rows_dominate, _units_dominate, _tie
    checks = *warnings, _variance, _recall, _codes, _constant, _low_rank
    return [finding for check in checks if (finding := check(study)) is not None]


def _few_rows_dominate(study: Study) -> Finding | None:
    points, is_signal = study.points, study.model.is_signal
    if len(points) < 20:
        return None
    for index, ordinal in enumerate(("first", "second", "third")[: points.shape[1]]):
        scores = np.abs(points[:, index])
        if not (is_signal[index] and scores.any()):
            continue
        squares = np.sort(scores / scores.max())[::-1] ** 2
        for fraction, suspect in _CONCENTRATED:
            count = max(1, round(fraction * len(squares)))
            if (carried := squares[:count].sum() / squares.sum()) >= suspect:
                few = f"{percent(count / len(squares))} of the rows carry"
                return Finding(
                    f"{few if count > 1 else 'One row carries'} {percent(carried)} of the "
                    f"{ordinal} component.",
                    "It describes them, and says little of the rest. Look at the outlying rows "
                    "below, and leave them out if they are errors, padding or special tokens.",
                    is_warning=True,
                )
    return None


def _units_dominate(study: Study) -> Finding | None:
    columns = study.model.columns
    if columns.standardize or not columns.norms.any():
        return None
    order = np.argsort(-columns.norms, kind="stable")[: np.count_nonzero(columns.norms)]
    variances = (columns.norms[order] / columns.norms.max()) ** 2
    for count in range(1, min(_MOST_DOMINANT, len(order) // 2) + 1):
        fraction = variances[:count].sum() / variances.sum()
        typical = np.median(variances[count:])
        if fraction >= _DOMINANT_FRACTION and variances[count - 1] >= _DOMINANT_RATIO * typical:
            whose = ("One column's", "Two columns'", "Three columns'")[count - 1]
            names = _column_names(study, order[:count].tolist())
            return Finding(
                f"{whose} units dominate: standardise.",
                f"{percent(fraction)} of the variance is in {names}. If the columns' scales are "
                "not meant to be compared, pass --standardize.",
                is_warning=True,
            )
    return None


def _tie(study: Study) -> Finding | None:
    if not Spectrum.of_model(study.model).is_tied_after(study.k):
        return None
    return Finding(
        f"k = {study.k} cuts through tied variances.",
        "The subspace is not unique. Keep all the tied components, or none of them.",
        is_warning=True,
    )


def _variance(study: Study) -> Finding:
    model = study.model
    what = "the variance" if model.columns.center else "the squared length"
    needs = [
        f"{fraction:.0%} takes "
        + ("more than " if study.explained(model.size) < fraction else "")
        + f"{count_for(model, fraction):,}"
        for fraction in (0.9, 0.95, 0.99)
    ]
    return Finding(
        f"{study.k:,} of {counted(model.columns.width, 'component')} "
        f"keep{'s' * (study.k == 1)} {percent(study.explained(study.k), 1)} of {what}.",
        f"The first holds {percent(study.explained(1), 1)}; {joined(needs)}.",
    )


def _recall(study: Study) -> Finding | None:
    recalls = study.recalls(study.k)
    if not recalls:
        return None
    best = max(recalls, key=lambda name: recalls[name])
    each = joined([f"{recall:.2f} {name}" for name, recall in recalls.items()])
    gain = recalls["uncentred"] - recalls["centred"]
    is_advised = gain >= _NOTABLE_RECALL and study.model.columns.center
    advice = " For cosine search, reduce with --cosine." * is_advised
    if (least := study.least_k["uncentred"]) is not None:
        advice = f" Uncentred, it reaches {TARGET} at k = {least:,}.{advice}"
    return Finding(
        f"At k = {study.k:,}, up to {percent(recalls[best])} of the cosine neighbours survive.",
        f"{study.curves[0].measure.capitalize()} is {each}.{advice}",
    )


def _codes(study: Study) -> Finding | None:
    estimator = study.estimator
    if isinstance(estimator, Compressor) and estimator.recall_ is not None:
        rescored = f" after rescoring {estimator.rescore}" if estimator.rescore else ""
        size = counted(estimator.bytes_per_row_, "byte")
        return Finding(
            f"These options give {estimator.dtype_} codes of {size}, which keep "
            f"{percent(estimator.recall_)} of the 10 {estimator.metric} neighbours{rescored}.",
            f"They are {estimator.summary()}.",
        )
    if not study.cheapest:
        return None
    usual, least = study.cheapest[0], min(study.cheapest, key=lambda spec: spec.bytes)
    packed = f" With --dtype {least.dtype} too, it takes {least.bytes:,}." * (least != usual)
    return Finding(
        f"A recall of {TARGET} takes {counted(usual.bytes, 'byte')} a row, as {usual.dtype}.",
        f"To write such codes, reduce with --recall {TARGET}.{packed}",
    )


def _constant(study: Study) -> Finding | None:
    constant = np.flatnonzero(study.model.columns.norms == 0).tolist()
    if len(constant) == 0:
        return None
    return Finding(
        f"{counted(len(constant), 'column')} never change{'s' * (len(constant) == 1)}.",
        f"Every row has the same value in {_column_names(study, constant)}.",
    )


def _low_rank(study: Study) -> Finding | None:
    columns, rank = study.model.columns, study.pca.rank_
    if rank < min(study.model.size, columns.rank_bound):
        return Finding(
            f"The data has rank {rank:,}.",
            "Some columns are combinations of others, or rows repeat, so further components hold "
            "only rounding noise.",
        )
    if columns.count <= columns.width:
        return Finding(
            "There are no more rows than columns.",
            f"{counted(columns.count, 'row')} span at most {columns.rank_bound:,} directions. New "
            "rows will keep less of their variance than the table shows.",
        )
    return None


def _column_names(study: Study, indices: list[int]) -> str:
    names = study.dataset.feature_names
    return joined([f"column {i}" if names is None else f"“{names[i]}”" for i in indices])


def percent(fraction: float, digits: int = 0) -> str:
    """Format a fraction, adding digits where rounding would show 0% or 100%."""
    while digits < 3 and 1e-9 < min(fraction, 1 - fraction) < 0.005 / 10**digits:
        digits += 1
    return f"{fraction:.{digits}%}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def joined(names: Sequence[str], most: int = 5) -> str:
    if len(names) > most + 1:
        names = [*names[:most], f"{len(names) - most:,} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))

"""The table that `summary()` returns."""

from itertools import accumulate

from gpupca.model.fitted import Model


class Printable(str):
    """Text that shows as its lines at a prompt, too."""

    def __repr__(self) -> str:
        return str(self)


class SummaryTable(Printable):
    @classmethod
    def of(cls, model: Model) -> "SummaryTable":
        lines = ["component   deviation    variance    share cumulative"]
        shares, is_rotated = model.of_each_score(model.shares), model.rotation is not None
        deviations = model.of_each_score(model.variances) ** 0.5 if is_rotated else model.deviations
        rows = zip(deviations, shares, accumulate(shares), strict=True)
        for index, (deviation, share, reached) in enumerate(rows):
            note = "" if model.is_signal[index] or is_rotated else "  rounding noise"
            spread = f"{deviation:11.4g} {deviation**2:11.4g}"
            lines.append(f"{index:9} {spread} {share:8.2%} {reached:10.2%}{note}")
        return cls("\n".join(lines))

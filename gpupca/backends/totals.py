"""Running sums with float64's accuracy, kept on the device."""

from collections.abc import Sequence

from gpupca.backends.base import Array, Backend


class Total:
    """Sums of several arrays. Without float64, a second float32 array holds each one's error."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.sums: list[Array] = []
        self._errors: list[Array] = []

    def add(self, terms: Sequence[Array]) -> None:
        """Add one term to each sum. The first terms become the sums, so they are overwritten."""
        if not self.sums:
            self.sums = [self.backend.to_f64(term) for term in terms]
            self._errors = [0.0] * len(terms)
        elif self.backend.has_float64:
            for index, term in enumerate(terms):
                self.sums[index] += term
        else:
            for index, term in enumerate(terms):
                before = self.sums[index]
                self.sums[index] = after = before + term
                added = after - before  # Knuth's two-sum recovers what was rounded off.
                self._errors[index] += (before - (after - added)) + (term - added)

    def result(self, *others: "Total") -> list[Array]:
        """Return the sums, with those of other workers, in float64 on the backend's `f64`."""
        for other in others:
            self.add(other.sums)
        if self.backend.has_float64:
            return self.sums
        f64 = self.backend.f64
        return [
            f64.put(value, "float64") + (error if type(error) is float else f64.put(error))
            for value, error in zip(self.sums, self._errors, strict=True)
        ]

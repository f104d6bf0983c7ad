"""The `explain` method, which says what a fit did."""

from gpupca.backends.checks import CHECKS
from gpupca.model.attempts import Attempt
from gpupca.model.table import Printable


class Explains:
    @property
    def _attempts(self) -> tuple[Attempt, ...]:
        raise NotImplementedError

    def explain(self) -> str:
        """Return a line for each route and arithmetic that the fit took, and why it moved on.

        A line follows for each GPU kernel that failed its check in this process, and is not used.
        """
        attempts = self._attempts
        lines = [str(attempt) for attempt in attempts] or ["How this was fitted is not recorded."]
        told = {attempt.failure for attempt in attempts}
        return Printable("\n".join([*lines, *(f for f in CHECKS.faults() if f not in told)]))

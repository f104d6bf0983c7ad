"""The start of the search that confirms each arithmetic's error estimate."""

import pytest

from gpupca.backends import MatmulPrecision

pytest.importorskip("torch")

from tests.solvers.search import search


@pytest.mark.parametrize(
    ("products", "count"),
    [
        (MatmulPrecision.STORED, 12),
        (MatmulPrecision.ROUNDED, 6),
        (MatmulPrecision.SPLIT, 8),
        (MatmulPrecision.FLOAT32, 60),
    ],
)
def test_what_the_estimate_accepts_is_within_the_contract(products, count):
    findings = search(products, count).values()
    accepted = [finding for finding in findings if finding.is_accepted]
    assert len(accepted) >= count / 4
    assert max(max(finding.excess, finding.dropped_excess) for finding in accepted) <= 1
    assert max(finding.score_excess for finding in findings) <= 1

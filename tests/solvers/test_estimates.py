"""The start of the search that confirms each arithmetic's error estimate."""

import pytest

from gpupca.backends import Products

pytest.importorskip("torch")

from tests.solvers.search import search


@pytest.mark.parametrize(
    ("products", "count"),
    [(Products.STORED, 20), (Products.ROUNDED, 10), (Products.SPLIT, 15), (Products.SINGLE, 60)],
)
def test_what_the_estimate_accepts_is_within_the_contract(products, count):
    findings = search(products, count).values()
    accepted = [finding for finding in findings if finding.is_accepted]
    assert len(accepted) >= count / 4
    assert max(max(finding.excess, finding.dropped_excess) for finding in accepted) <= 1
    assert max(finding.score_excess for finding in findings) <= 1

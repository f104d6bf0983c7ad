import gpupca
from tests.support.sklearn_suite import adopt

adopt("sklearn.manifold.tests.test_classical_mds", globals(), ClassicalMDS=gpupca.ClassicalMDS)

import gpupca
from tests.support.sklearn_suite import adopt, expecting_failures

adopt("sklearn.decomposition.tests.test_kernel_pca", globals(), KernelPCA=gpupca.KernelPCA)

expected_failures = expecting_failures(
    {
        r"test_precomputed_kernel_not_psd\[randomized\]": (
            "A refusal that we have no need for: scikit-learn's randomized solver picks "
            "eigenvalues by magnitude and refuses the negative one. Ours finds the two largest."
        ),
    }
)

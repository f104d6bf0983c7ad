import gpupca
from tests.support.sklearn_suite import adopt, expecting_failures

adopt("sklearn.decomposition.tests.test_pca", globals(), PCA=gpupca.PCA)

expected_failures = expecting_failures(
    {
        r"test_sparse_pca_solver_error.*": "needless refusal: every route takes sparse input",
        r"test_pca_validation\[(arpack|randomized).*": "needless refusal: every route takes any k",
        r"test_pca_validation\[auto.*": "wording: our message names no solver",
        r"test_n_components_mle_error.*": "needless refusal: every route takes 'mle'",
        r"test_array_api_error_and_warnings.*": "needless refusal: every route takes any array",
        r"test_pca_score\[.*": "on purpose: whitening does not change the score",
        r"test_pca_svd_solver_auto.*": "private attribute: _fit_svd_solver",
    }
)

import gpupca
from tests.support.sklearn_suite import adopt, expecting_failures

adopt(
    "sklearn.decomposition.tests.test_incremental_pca",
    globals(),
    IncrementalPCA=gpupca.IncrementalPCA,
)

expected_failures = expecting_failures(
    {
        r"test_incremental_pca_sparse.*": "needless refusal: partial_fit takes sparse batches",
        r"test_incremental_pca_validation": "needless refusal: a first batch may have any size",
        r"test_incremental_pca_set_params": "needless refusal: k may change between batches",
        r".*partial_fit_float_division": "on purpose: fitted attributes cannot be assigned",
    }
)

import pytest
from sklearn.utils import estimator_checks as checks

from gpupca import PCA, ClassicalMDS, Compressor, IncrementalPCA, KernelPCA, Whitening

ESTIMATORS = [
    PCA(2),
    PCA(2, whiten=True, standardize=True),
    IncrementalPCA(2),
    ClassicalMDS(),
    KernelPCA(),
    Whitening(),
    Compressor(2),
]
VARIANTS = [
    ClassicalMDS(metric="precomputed"),
    ClassicalMDS(metric="manhattan"),
    KernelPCA(2, kernel="rbf", fit_inverse_transform=True),
    KernelPCA(2, kernel="precomputed"),
    Whitening("pca", standardize=True, shrinkage=0.1),
]
EXPECTED = {"check_array_api_same_namespace": "on purpose: any library's array can be transformed"}
ONE_VECTOR = {"check_fit2d_predict1d": "on purpose: a query is often one vector"}


def expected(estimator):
    return EXPECTED | (ONE_VECTOR if isinstance(estimator, Compressor) else {})


@pytest.mark.filterwarnings("ignore:The distances are not Euclidean")
@checks.parametrize_with_checks(ESTIMATORS + VARIANTS, expected_failed_checks=expected)
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.filterwarnings("ignore:X (has|does not have valid) feature names")
@pytest.mark.parametrize("estimator", [*ESTIMATORS, Whitening("pca")], ids=repr)
@pytest.mark.parametrize(
    "check",
    [
        checks.check_dataframe_column_names_consistency,
        checks.check_get_feature_names_out_error,
        checks.check_transformer_get_feature_names_out,
        checks.check_transformer_get_feature_names_out_pandas,
        checks.check_set_output_transform,
        checks.check_set_output_transform_pandas,
        checks.check_set_output_transform_polars,
        checks.check_global_output_transform_pandas,
    ],
)
def test_feature_name_checks(estimator, check):
    check(type(estimator).__name__, estimator)

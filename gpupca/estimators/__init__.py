"""The public estimators, which add parameters and scikit-learn's protocol to the solvers."""

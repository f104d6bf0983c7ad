"""Parameters and scikit-learn's protocol, over the solvers."""

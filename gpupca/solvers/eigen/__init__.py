"""Decompositions of matrices and symmetric operators, which know nothing of rows."""

"""Summaries of rows that can be merged: moments, the R factor and column statistics."""

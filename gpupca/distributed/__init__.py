"""Fitting rows that are on many machines. Dask and torch load only when they are used."""

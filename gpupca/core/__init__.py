"""Centring, mergeable moments, error bounds, signs and rank, and the fitted model."""

"""Summaries of rows that can be merged: moments, the QR triangle, streams, column statistics."""

"""Files, as arrays and metadata."""

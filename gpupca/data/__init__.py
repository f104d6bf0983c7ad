"""What a caller passes, as weighted rows: arrays, tables, sparse matrices and batches."""

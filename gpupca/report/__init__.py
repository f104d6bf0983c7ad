"""The page that `gpupca report` writes, and the measurements, pictures and findings on it."""

"""The page that `gpupca report` writes: survey the rows, measure, draw, and put it in words."""

"""The shapes of `sample_weight` that can be spread over the rows in only one way."""


def check_weight_shape(given: tuple[int, ...], shape: tuple[int, ...], name: str) -> None:
    """Refuse weights unless they broadcast to the rows of data of that shape, beyond doubt.

    NumPy pairs axes from the end. Whoever passes one weight for each sequence pairs them from the
    start, so weights that could be read that way are refused.
    """
    rows = shape[:-1]
    ones = (1,) * (len(rows) - len(given))
    from_start, from_end = given + ones, ones + given

    def fits(padded: tuple[int, ...]) -> bool:
        pairs = zip(padded, rows, strict=True)
        return len(padded) == len(rows) and all(size in (1, wanted) for size, wanted in pairs)

    if from_start != from_end and fits(from_start):
        other = f", or {from_end} for the last" if fits(from_end) else ""
        remedy = f"Say which axes they follow: reshape them to {from_start} for the first{other}."
    elif not fits(from_end):
        remedy = f"Pass one weight a row, in shape {rows}, or a shape that broadcasts to that."
    else:
        return
    raise ValueError(f"sample_weight has shape {given}, but {name} has shape {shape}. {remedy}")

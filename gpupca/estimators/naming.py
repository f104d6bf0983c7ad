"""How an error names the class of an argument."""


def described(value: object) -> str:
    """Return a phrase for the value's class, with its module, since many libraries have a PCA."""
    kind = value if isinstance(value, type) else type(value)
    name = f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
    return f"the class {name}" if kind is value else f"a {name}"

"""Warnings that point at the user's own line, however deep in a fit they arise."""

import sys
import warnings


def warn_user(message: str, category: type[Warning] = UserWarning) -> None:
    frame, level = sys._getframe(), 1  # From Python 3.12, `skip_file_prefixes` can do this search.
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("gpupca.", "sklearn.")):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)

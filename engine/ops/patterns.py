"""Regular expressions, which operators give in RE2's syntax."""

from typing import Any


def compiled(pattern: str, *, longest: bool = False) -> Any:
    """With `longest`, the longest of the leftmost matches is found, and not the first alternative that matches."""
    import re2  # Few models need it.

    options = re2.Options()
    options.log_errors = False
    options.longest_match = longest
    try:
        return re2.compile(pattern, options)
    except re2.error as error:
        raise ValueError(f"RE2 refuses the pattern {pattern!r}: {error.args[0].decode(errors='replace')}") from error

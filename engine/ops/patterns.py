"""RE2's regular expressions, rewritten for Python's `re` where the two differ."""

import itertools
import re
import sys
import unicodedata
from functools import cache

from nodewise.engine.errors import Unsupported

Ranges = list[tuple[int, int]]

# Each is pairs of first and last characters. RE2 keeps these classes to ASCII.
CLASSES = {
    "d": "09", "s": "\t\n\f\r  ", "w": "09AZ__az",
    "alnum": "09AZaz", "alpha": "AZaz", "ascii": "\0\x7f", "blank": "\t\t  ", "cntrl": "\0\x1f\x7f\x7f", "digit": "09",
    "graph": "!~", "lower": "az", "print": " ~", "punct": "!/:@[`{~", "space": "\t\r  ", "upper": "AZ",
    "word": "09AZ__az", "xdigit": "09AFaf",
}  # fmt: skip
TOKEN = re.compile(r"\\Q.*?(?:\\E|\Z)|\\[pP]\{\^?\w+\}|\\[pP]\w|\\x\{\w+\}|\\.|\[:\^?[a-z]+:\]|\(\?<|\{,|.", re.DOTALL)
OUTSIDE_A_CLASS = {"\\z": r"\Z", "\\b": r"(?a:\b)", "\\B": r"(?a:\B)", "(?<": "(?P<", "{,": r"\{,"}


@cache
def _category(name: str) -> Ranges:
    ranges = []
    codes = range(sys.maxunicode + 1)
    for inside, run in itertools.groupby(codes, lambda code: unicodedata.category(chr(code)).startswith(name)):
        if inside:
            members = list(run)
            ranges.append((members[0], members[-1]))
    if not ranges:
        raise Unsupported(f"The engine's regular expressions have no class {name}.")
    return ranges


def _members(token: str) -> str | None:
    """What a named class holds, as the inside of a pair of brackets. None if the token names none."""
    name, negated = token.strip("\\[:]^"), "^" in token
    if token[:2] in ("\\p", "\\P"):
        ranges, negated = _category(token[2:].strip("{^}")), negated != (token[1] == "P")
    elif len(token) > 1 and name.lower() in CLASSES:
        ends = [ord(character) for character in CLASSES[name.lower()]]
        ranges, negated = list(zip(ends[::2], ends[1::2], strict=True)), negated or name.isupper()
    else:
        return None
    if negated:
        gaps = itertools.pairwise([(-1, -1), *ranges, (sys.maxunicode + 1, 0)])
        ranges = [(before[1] + 1, after[0] - 1) for before, after in gaps if after[0] - before[1] > 1]
    return "".join(f"\\U{first:08x}-\\U{last:08x}" for first, last in ranges)


def _rewritten(pattern: str) -> str:
    # Python's $ also matches before a last line break. RE2's does so only with the flag m, where the two agree.
    outside = OUTSIDE_A_CLASS | ({} if re.search(r"\(\?[isU]*m", pattern) else {"$": r"\Z"})
    parts: list[str] = []
    opened: int | None = None  # Where the members of the current class begin.
    for token in TOKEN.findall(pattern):
        if (members := _members(token)) is not None:
            parts.append(f"[{members}]" if opened is None else members)
        elif token.startswith("\\Q"):
            parts.append(re.escape(token[2:].removesuffix("\\E")))
        elif token.startswith("\\x{"):
            parts.append(f"\\U{int(token[3:-1], 16):08x}")
        elif opened is None:
            parts.append(outside.get(token, token))
            opened = len(parts) if token == "[" else None
        elif token == "]" and parts[opened:] not in ([], ["^"]):
            parts.append(token)
            opened = None
        else:
            parts.append(re.escape(token) if token in "[]&~|" else token)
    return "".join(parts)


def compile_re2(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(_rewritten(pattern))
    except re.error as error:
        raise Unsupported(f"The engine cannot read the pattern {pattern!r}: {error.msg}.") from error

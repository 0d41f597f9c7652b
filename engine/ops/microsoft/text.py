"""Splitting text into tokens, and hashing them. Both run on the host, where strings are."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from nodewise.engine.ir.graph import HostArray
from nodewise.engine.ir.values import STRING, Array, ArrayModule
from nodewise.engine.ops.patterns import compiled
from nodewise.engine.ops.registry import op

DOMAIN = "com.microsoft"
START_OF_TEXT, END_OF_TEXT = "\x02", "\x03"


def _inside_a_character(text: bytes, at: int) -> bool:
    return at < len(text) and text[at] & 0xC0 == 0x80


def _matches(pattern: Any, text: bytes, shortest: int) -> Iterator[str]:
    """A match that is too short counts as none, so the search goes on from its second character."""
    at = 0
    while at < len(text) and (match := pattern.search(text, at)):
        token = match.group().decode()
        if len(token) >= shortest:
            yield token
            at = match.end()
        else:
            at = match.start() + 1
            while _inside_a_character(text, at):
                at += 1


def _between(pattern: Any, text: bytes) -> Iterator[bytes]:
    """A separator that matches no characters cuts the text there, and removes nothing."""
    at = 0
    for match in pattern.finditer(text):
        if not _inside_a_character(text, match.start()):
            yield text[at : match.start()]
            at = match.end()
    yield text[at:]


def _splitter(separators: Sequence[bytes], tokenexp: str, shortest: int) -> Callable[[str], list[str]]:
    """RE2 is given bytes, since it would encode a `str` anew for every search."""
    if bool(separators) == bool(tokenexp):
        raise ValueError("it takes either separators or tokenexp")
    if tokenexp == "." or list(separators) == [b""]:
        return lambda text: list(text) if shortest == 1 else []
    if tokenexp:
        pattern = compiled(tokenexp, longest=True)
        return lambda text: list(_matches(pattern, text.encode(), shortest))
    patterns = [compiled(separator.decode(), longest=True) for separator in separators]

    def split(text: str) -> list[str]:
        pieces = [text.encode()]
        for pattern in patterns:
            pieces = [part for piece in pieces for part in _between(pattern, piece) if part]
        return [token for token in map(bytes.decode, pieces) if len(token) >= shortest]

    return split


@op("Tokenizer", domain=DOMAIN, host=True)
def tokenizer(
    xp: ArrayModule,
    x: HostArray,
    *,
    mark: int,
    mincharnum: int,
    pad_value: str,
    separators: Sequence[bytes] = (),
    tokenexp: str = "",
) -> HostArray:
    if x.ndim not in (1, 2):
        raise ValueError("it takes strings of rank 1 or 2")
    if mincharnum < 1:
        raise ValueError(f"mincharnum is {mincharnum}, and must be positive")
    rows = list(map(_splitter(separators, tokenexp, mincharnum), x.flat))
    if not x.shape[-1]:  # The specification gives [0] and [N, 0] no further axis.
        return x
    if mark and any(rows):  # With no token anywhere, the specification leaves out the marks too.
        rows = [[START_OF_TEXT, *row, END_OF_TEXT] for row in rows]
    width = max(map(len, rows), default=0)
    return np.array([row + [pad_value] * (width - len(row)) for row in rows], STRING).reshape(*x.shape, width)


def _rotated(words: Array, bits: int) -> Array:
    return (words << bits) | (words >> (32 - bits))


def _murmur(keys: HostArray, seed: int) -> Array:
    """Austin Appleby's MurmurHash3_x86_32 of each row of bytes."""
    count, length = keys.shape
    padded = np.zeros((count, length // 4 * 4 + 4), np.uint8)
    padded[:, :length] = keys
    # The last word holds the bytes that are left over. If there are none it is zero, and changes nothing.
    *words, rest = _rotated(padded.view("<u4").T * np.uint32(0xCC9E2D51), 15) * np.uint32(0x1B873593)
    state = np.full(count, seed % 2**32, np.uint32)
    for word in words:
        state = _rotated(state ^ word, 13) * np.uint32(5) + np.uint32(0xE6546B64)
    state = state ^ rest ^ np.uint32(length)
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        state = (state ^ (state >> shift)) * np.uint32(factor)
    return state


@op("MurmurHash3", domain=DOMAIN, widen=False, host=True)
def murmur_hash3(xp: ArrayModule, x: HostArray, *, positive: int = 1, seed: int = 0) -> HostArray:
    """A string is hashed as UTF-8, and a number as its little-endian bytes."""
    if x.dtype == STRING:
        keys, y = [text.encode() for text in x.flat], np.empty(x.size, np.uint32)
        by_length = defaultdict(list)
        for place, key in enumerate(keys):
            by_length[len(key)].append(place)
        for length, places in by_length.items():
            joined = np.frombuffer(b"".join(keys[place] for place in places), np.uint8)
            y[places] = _murmur(joined.reshape(len(places), length), seed)
    else:
        stored = np.frombuffer(x.astype(x.dtype.newbyteorder("<")).tobytes(), np.uint8)
        y = _murmur(stored.reshape(x.size, x.itemsize), seed)
    return y.view(np.uint32 if positive == 1 else np.int32).reshape(x.shape)

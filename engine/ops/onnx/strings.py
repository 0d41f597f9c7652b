"""Operators on text. They run on the host, where strings are."""

import re
import string
from collections.abc import Callable, Sequence

import numpy as np

from nodewise.engine.errors import Unsupported
from nodewise.engine.ir.graph import HostArray
from nodewise.engine.ir.values import STRING, ArrayModule
from nodewise.engine.ops.bounds import ARITHMETIC
from nodewise.engine.ops.patterns import compiled
from nodewise.engine.ops.registry import Latitude, Result, op

WHITESPACE = re.compile(r"\s+", re.ASCII)


def _each(change: Callable[[str], object], x: HostArray) -> HostArray:
    y = np.empty(x.shape, STRING)
    np.frompyfunc(change, 1, 1)(x, out=y)
    return y


def _decoded(texts: Sequence[bytes]) -> list[str]:
    return [text.decode(errors="replace") for text in texts]


@op("StringConcat", since=20, host=True)
def string_concat(xp: ArrayModule, x: HostArray, y: HostArray) -> HostArray:
    return np.asarray(x + y, STRING)


@op("RegexFullMatch", since=20, host=True)
def regex_full_match(xp: ArrayModule, x: HostArray, *, pattern: str) -> HostArray:
    expression = compiled(pattern)
    return _each(lambda text: expression.fullmatch(text) is not None, x).astype(bool)


@op("StringSplit", since=20, host=True)
def string_split(xp: ArrayModule, x: HostArray, *, delimiter: str = "", maxsplit: int = -1) -> tuple[HostArray, Result]:
    def split(text: str) -> list[str]:
        text = text if delimiter else text.strip(string.whitespace)
        if not text:
            return []
        if delimiter:
            return text.split(delimiter, maxsplit)
        return WHITESPACE.split(text, max(maxsplit, 0)) if maxsplit else [text]

    parts = _each(split, x)
    counts = _each(len, parts).astype(np.int64)
    y = np.full((*x.shape, counts.max(initial=0)), "", STRING)
    y[np.arange(y.shape[-1]) < counts[..., None]] = [part for pieces in parts.flat for part in pieces]
    reason = "The specification does not say whether an empty string has one part or none."
    empty = np.asarray(x == "") & bool(delimiter)
    return y, Result(counts, latitude=lambda: Latitude(empty, reason, np.ones_like(counts)))


def _by_letter(change: Callable[[str], str], *, ascii_only: bool = False) -> Callable[[str], str]:
    """A change of case as C's library makes it: letter for letter, so that ß stays as it is."""

    def letter(old: str) -> str:
        if ascii_only and not old.isascii():
            return old
        # Where a letter would become several, its title case or their first one may be its single partner.
        new = change(old)
        return next(one for one in (new, old.title() if change is str.upper else new[0], old) if len(one) == 1)

    return lambda text: "".join(map(letter, text))


@op("StringNormalizer", since=10, host=True)
def string_normalizer(
    xp: ArrayModule,
    x: HostArray,
    *,
    case_change_action: str = "NONE",
    is_case_sensitive: int = 0,
    locale: str = "",
    stopwords: Sequence[bytes] = (),
) -> Result:
    if x.shape[:-1] not in ((), (1,)):
        raise ValueError("it takes one row of strings")
    if locale.startswith(("tr", "az")):
        raise Unsupported(f"The engine does not have the case rules of the locale {locale}.")
    ascii_only = locale in ("C", "POSIX")
    fold = str if is_case_sensitive else _by_letter(str.lower, ascii_only=ascii_only)
    stops = set(map(fold, _decoded(stopwords)))
    kept = x[_each(lambda text: fold(text) not in stops, x).astype(bool)]
    kept = (kept if kept.size else np.array([""], STRING)).reshape(*x.shape[:-1], -1)
    if case_change_action == "NONE":
        return Result(kept)
    if case_change_action not in ("LOWER", "UPPER"):
        raise ValueError(f'case_change_action is "{case_change_action}", which is none of LOWER, UPPER and NONE')
    change = str.lower if case_change_action == "LOWER" else str.upper
    y = _each(_by_letter(change, ascii_only=ascii_only), kept)

    def latitudes() -> list[Latitude]:
        others = _each(change, kept), _each(_by_letter(change, ascii_only=True), kept)
        reason = "How a letter beyond ASCII changes its case depends on the locale."
        return [Latitude(other != y, reason, other) for other in others]

    return Result(y, latitude=latitudes)


def _matches(tokens: HostArray, grams: HostArray, gaps: Sequence[int]) -> tuple[HostArray, HostArray]:
    """The row and the n-gram of each match. `grams` has one n-gram in each row."""
    length = grams.shape[1]
    starts = [np.arange(max(tokens.shape[1] - (length - 1) * gap, 0)) for gap in gaps]
    places = np.concatenate([start[:, None] + gap * np.arange(length) for start, gap in zip(starts, gaps, strict=True)])
    found = tokens[:, places].reshape(-1, length)
    codes = np.unique(np.concatenate([grams, found]), axis=0, return_inverse=True)[1].reshape(-1)
    gram_of_code = np.full(len(codes), -1)
    gram_of_code[codes[: len(grams)]] = np.arange(len(grams))
    matched = gram_of_code[codes[len(grams) :]].reshape(len(tokens), len(places))
    return np.nonzero(matched >= 0)[0], matched[matched >= 0]


@op("TfIdfVectorizer", since=9, host=True)
def tf_idf_vectorizer(
    xp: ArrayModule,
    x: HostArray,
    *,
    mode: str,
    min_gram_length: int,
    max_gram_length: int,
    max_skip_count: int,
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    pool_int64s: Sequence[int] = (),
    pool_strings: Sequence[bytes] = (),
    weights: Sequence[float] = (),
) -> Result:
    pool = np.array(_decoded(pool_strings), STRING) if pool_strings else np.array(pool_int64s, np.int64)
    codes = np.unique(np.concatenate([pool, x.reshape(-1)]), return_inverse=True)[1]
    tokens = codes[len(pool) :].reshape(np.atleast_2d(x).shape)
    counts, first = np.zeros((len(tokens), len(ngram_indexes))), 0
    for length, run in enumerate(np.split(codes[: len(pool)], ngram_counts[1:]), 1):
        grams = run.reshape(-1, length)
        if min_gram_length <= length <= max_gram_length and len(grams):
            skips = min(max_skip_count, np.size(tokens, 1)) if length > 1 else 0  # No wider gap fits in a row.
            rows, matched = _matches(tokens, grams, range(1, skips + 2))
            np.add.at(counts, (rows, first + matched), 1)
        first += len(grams)
    scale = np.array(weights) if weights and mode != "TF" else 1.0

    def gathered(values: HostArray) -> HostArray:
        y = np.zeros((len(tokens), max(ngram_indexes) + 1))
        np.add.at(y.T, np.array(ngram_indexes), values.T)
        return y if x.ndim == 2 else y[0]

    terms = (np.minimum(counts, 1) if mode == "IDF" else counts) * scale
    y, single = gathered(terms), np.dtype(np.float32)
    if mode == "IDF":
        reason = "Several n-grams share one output, and the specification does not say how their weights combine."
        return Result(y, dtype=single, latitude=lambda: Latitude(gathered(np.minimum(counts, 1)) > 1, reason))
    if mode == "TF":
        return Result(y, dtype=single)
    # A kernel may add the weight once for each match, and round each time.
    return Result(y, lambda p: p.unit * gathered(counts + ARITHMETIC) * gathered(abs(terms)), single)

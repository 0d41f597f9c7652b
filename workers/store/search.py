"""The search index: a line for each job, in pages that are read whole and searched as text.

A line holds the job's number, state and verdict in capitals, and then its label and model's name case-folded. So a
word of a query, case-folded too, can match only the latter.
"""

from collections.abc import Iterator
from typing import Any

from nodewise.workers.jobs import Job
from nodewise.workers.store import keys
from nodewise.workers.store.connection import Write

PAGE_JOBS, PAGES_AT_ONCE = 256, 64
AS_LETTERS, AS_DIGITS = str.maketrans("0123456789", "ABCDEFGHIJ"), bytes.maketrans(b"ABCDEFGHIJ", b"0123456789")


def entry(job: Job) -> Write:
    """A job's line keeps its length, so that Redis changes it in place."""
    start = f"\n{str(job.number).translate(AS_LETTERS)} "
    line = f"{start}{job.state.upper():9} {(job.verdict or '').upper():10} {' '.join(job.searched.split())}"
    return "LINE", keys.search_page(job.number // PAGE_JOBS), start, "" if job.deleted else line


def numbers(raw: Any, newest: int, oldest: int, query: str, verdict: str | None) -> Iterator[int]:
    """Those of the matching jobs, newest first. `raw` is a client that gives bytes."""
    wanted = [*query.casefold().split(), *([f" {verdict.upper()} "] if verdict else [])]
    words = sorted({word.encode(errors="surrogatepass") for word in wanted}, key=len, reverse=True)
    pages = range(newest // PAGE_JOBS, oldest // PAGE_JOBS - 1, -1)
    for start in range(0, len(pages), PAGES_AT_ONCE):
        for page in filter(None, raw.mget(map(keys.search_page, pages[start : start + PAGES_AT_ONCE]))):
            if all(word in page for word in words):
                lines = page.split(b"\n")[1:]
                for word in words:
                    lines = [line for line in lines if line.find(word) >= 0]
                found = (int(line.partition(b" ")[0].translate(AS_DIGITS)) for line in lines)
                yield from sorted((number for number in found if number <= newest), reverse=True)

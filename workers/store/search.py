"""The search index: a line for each job, in pages that Redis searches as text.

A line holds the job's number, state and verdict in capitals, and then its label and model's name case-folded. So a
word of a query, case-folded too, can match only the latter.
"""

from collections.abc import Iterator
from typing import Any

from nodewise.workers.jobs import Job
from nodewise.workers.store import keys
from nodewise.workers.store.connection import Write

PAGE_JOBS, PAGES_AT_ONCE = 256, 64  # Redis serves nobody else during one call.
AS_LETTERS, AS_DIGITS = str.maketrans("0123456789", "ABCDEFGHIJ"), str.maketrans("ABCDEFGHIJ", "0123456789")

# Gives how many pages it has searched, and the numbers on the lines that hold every word.
SEARCH = """
local find, words, found = string.find, ARGV, {}
local function search(text)
    local first, size, count, at = 1, #text, #words, {}
    while first < size do
        local after, all = find(text, '\\n', first + 1, true) or size + 1, true
        for n = 1, count do
            local place = at[n]
            if not place or place < first then
                place = find(text, words[n], first, true)
                if not place then return end
                at[n] = place
            end
            if place > after then all = false break end
        end
        if all then found[#found + 1] = text:match('%u+', first) end
        first = after
    end
end
for page, key in ipairs(KEYS) do
    search(redis.call('GET', key) or '')
    if #found >= 64 then return {page, found} end
end
return {#KEYS, found}
"""


def entry(job: Job) -> Write:
    """A job's line keeps its length, so that Redis changes it in place."""
    start = f"\n{str(job.number).translate(AS_LETTERS)} "
    line = f"{start}{job.state.upper():9} {(job.verdict or '').upper():10} {' '.join(job.searched.split())}"
    return "LINE", keys.search_page(job.number // PAGE_JOBS), start, "" if job.deleted else line


def numbers(client: Any, newest: int, oldest: int, query: str, verdict: str | None) -> Iterator[int]:
    """Those of the matching jobs, newest first."""
    wanted = [*query.casefold().split(), *([f" {verdict.upper()} "] if verdict else [])]
    words = sorted({word.encode(errors="surrogatepass") for word in wanted}, key=len, reverse=True)
    pages = range(newest // PAGE_JOBS, oldest // PAGE_JOBS - 1, -1)
    while some := pages[:PAGES_AT_ONCE]:
        searched, found = client.eval(SEARCH, len(some), *map(keys.search_page, some), *words)
        matching = (int(letters.translate(AS_DIGITS)) for letters in found)
        yield from sorted((number for number in matching if number <= newest), reverse=True)
        pages = pages[searched:]

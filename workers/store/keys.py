"""Every key in Redis."""

import hashlib

from nodewise.workers.offers import Need
from nodewise.workers.once import Once

LAYOUT = "nodewise:layout"  # Which indexes exist. Without it, those of the first release.
COUNTER = "nodewise:count"
TOTALS = "nodewise:totals"
CHANGES = "nodewise:changes"  # A short stream of the jobs whose state or progress has changed.
ROSTER = "nodewise:roster"  # Each worker's last word, by its name.
NOTHING = "nodewise:nothing"  # It never exists.

# Sorted sets of jobs: the first two by number, the others by the time at which they fall due.
HISTORY, QUEUE, LEASES, OUTBOX = (f"nodewise:{name}" for name in ("jobs", "queue", "leases", "outbox"))
RECEIVERS = "nodewise:receivers"  # Hosts, by the time of their earliest webhook.
NEEDS = "nodewise:needs"  # What the queued jobs need, by the number of the oldest.
SERIES = "nodewise:series"  # Their names, by the number of the oldest job.
RELEASED = "nodewise:released"  # Files that are to go, unless a job turns out to use them.


def job(job_id: str) -> str:
    return f"nodewise:job:{job_id}"


def report(job_id: str) -> str:
    return f"nodewise:report:{job_id}"


def once(given: Once) -> str:
    return f"nodewise:{given.header.lower()}:{hashlib.sha256(given.value.encode()).hexdigest()}"


def series(name: str) -> str:
    return f"nodewise:series:{name}"


def pinned_in(name: str) -> str:
    return f"nodewise:pinned-in:{name}"


def sign_in(digest: str) -> str:
    return f"nodewise:sign-in:{digest}"


def queue_for(need: Need) -> str:
    return f"nodewise:queue-for{need.suffix}"


def wake_ups(need: Need) -> str:
    """Celery's list of messages."""
    return f"nodewise:wake-ups{need.suffix}"


def outbox_for(receiver: str) -> str:
    return f"nodewise:outbox-for:{receiver}"


def search_page(page: int) -> str:
    return f"nodewise:search:{page}"


def users_of(sha256: str) -> str:
    return f"nodewise:users-of:{sha256}"


def reservations_of(sha256: str) -> str:
    return f"nodewise:reservations-of:{sha256}"

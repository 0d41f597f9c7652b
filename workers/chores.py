"""Work that a process repeats in the background, whatever fails in between."""

import logging
import threading
from collections.abc import Callable

import redis
from kombu.exceptions import OperationalError

log = logging.getLogger("nodewise.chores")

REDIS_ERRORS = (redis.RedisError, OperationalError)


class Chore:
    def __init__(self, work: Callable[[], None], every_seconds: float | None) -> None:
        """With no period, it is done at the start and when it is nudged."""
        self._work, self._every_seconds = work, every_seconds
        self._nudged, self._ending = threading.Event(), False
        self._thread = threading.Thread(target=self._repeat, daemon=True)
        self._thread.start()

    def _repeat(self) -> None:
        outage = False
        while True:
            last = self._ending
            try:
                self._work()
                outage = False
            except REDIS_ERRORS as error:
                if not outage:
                    log.warning("Redis does not answer: %s", error)
                outage = True
            except Exception:
                log.exception("A chore failed, and will be tried again")
            if last:
                return
            self._nudged.wait(self._every_seconds)
            self._nudged.clear()

    def nudge(self) -> None:
        self._nudged.set()

    def end(self, seconds: float) -> None:
        """Do it once more, and wait this long at most for that."""
        self._ending = True
        self.nudge()
        self._thread.join(seconds)

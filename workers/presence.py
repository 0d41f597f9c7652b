"""A worker's entry in the roster."""

import socket

from nodewise.engine import __version__
from nodewise.workers.chores import Chore
from nodewise.workers.offers import Offer
from nodewise.workers.store.roster import PRESENCE_SECONDS, Roster

LAST_WORD_SECONDS = 1


class Presence:
    def __init__(self, roster: Roster, name: str) -> None:
        self._roster, self._name, self._leaving = roster, name, False
        self._offer: Offer | None = None
        self._chore = Chore(self._enter, PRESENCE_SECONDS)

    def _enter(self) -> None:
        offer = self._offer
        state = "away" if self._leaving else "ready" if offer else "starting"
        self._roster.enter(self._name, host=socket.gethostname(), nodewise=__version__, state=state, offer=offer)

    def offer(self, offer: Offer) -> None:
        self._offer = offer
        self._chore.nudge()

    def leave(self) -> None:
        self._leaving = True
        self._chore.end(LAST_WORD_SECONDS)

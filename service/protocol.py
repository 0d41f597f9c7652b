"""HTTP that gives up on a client that has stalled. uvicorn alone would keep its socket and its upload for ever."""

import asyncio
from typing import ClassVar

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol


class ImpatientProtocol(H11Protocol):
    """A request's headers must arrive within the time. Its body and the answer need only keep moving."""

    patience_seconds: ClassVar[float]

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._moves = 0
        self._look(None)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._moves += self.conn.their_state is h11.SEND_BODY
        super().data_received(data)

    def resume_writing(self) -> None:
        self._moves += 1
        super().resume_writing()

    def _look(self, before: object) -> None:
        unsent = self.transport.get_write_buffer_size()
        their_turn = unsent or (self.conn.their_state in (h11.IDLE, h11.SEND_BODY) and not self.flow.read_paused)
        now = (self.cycle, self._moves, unsent) if their_turn else None
        if now is not None and now == before:
            self.transport.abort()
        else:
            self._timer = self.loop.call_later(self.patience_seconds, self._look, now)

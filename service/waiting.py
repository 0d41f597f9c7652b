"""Requests that wait for a job. One thread follows Redis for all of them, so they cost it nothing meanwhile."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable, Iterable

import anyio
import redis
from fastapi import Request
from fastapi.concurrency import run_in_threadpool

from nodewise.workers.jobs import Job
from nodewise.workers.store import JobStore

AGAIN_SECONDS = 0.5


class Watcher:
    def __init__(self, store: JobStore) -> None:
        self._store, self._stopping = store, False
        # Each is told its job as it now stands, or None if there is nothing more to wait for.
        self._listeners: dict[Callable[[Job | None], object], str] = {}

    def __len__(self) -> int:
        return len(self._listeners)

    def follow(self) -> None:
        """Runs until Redis fails."""
        for changed in self._store.changes():
            wanted = set(self._listeners.copy().values())
            ids = list(wanted if changed is None else wanted & changed)
            self._tell(ids, self._store.jobs(ids))

    def _tell(self, ids: Iterable[str], jobs: Iterable[Job] = ()) -> None:
        news = dict.fromkeys(ids) | {job.id: job for job in jobs}
        for listener, job_id in self._listeners.copy().items():
            if job_id in news:
                listener(news[job_id])

    def stop(self) -> None:
        """Requests that wait now answer with their job as it stands."""
        self._stopping = True
        self._tell(self._listeners.copy().values())

    async def _current(self, job_id: str) -> Job | None:
        while not self._stopping:
            with contextlib.suppress(redis.RedisError):  # An error here would keep the job's id from the client.
                return await run_in_threadpool(self._store.get, job_id)
            await asyncio.sleep(AGAIN_SECONDS)
        return None

    async def changes(self, job: Job) -> AsyncGenerator[Job]:
        """The job now and after each change, until it has ended or is gone."""
        yield job
        if job.ended:
            return
        news, loop = asyncio.Queue[Job | None](), asyncio.get_running_loop()

        def listener(now: Job | None) -> None:
            loop.call_soon_threadsafe(news.put_nowait, now)

        self._listeners[listener] = job.id
        try:
            now = await self._current(job.id)  # It may have changed before we listened.
            while now is not None:
                if (now.state, now.progress) != (job.state, job.progress):
                    yield (job := now)
                now = None if job.ended else await news.get()
        finally:
            del self._listeners[listener]

    async def after_waiting(self, request: Request, job: Job, seconds: float) -> Job:
        """The job once it has ended, the time is up or the client has left."""

        async def notice_leaving() -> None:
            while (await request.receive())["type"] != "http.disconnect":
                pass
            tasks.cancel_scope.cancel()

        if seconds:
            async with anyio.create_task_group() as tasks, contextlib.aclosing(self.changes(job)) as states:
                tasks.cancel_scope.deadline = anyio.current_time() + seconds
                tasks.start_soon(notice_leaving)
                async for state in states:
                    job = state
                tasks.cancel_scope.cancel()
        return job

"""Builds the indexes that an earlier release did not keep. Records and reports stay as they are."""

import logging
from typing import Any

from nodewise.engine.errors import InputError
from nodewise.workers.jobs import Job
from nodewise.workers.store import keys, records
from nodewise.workers.store.connection import commit

log = logging.getLogger("nodewise")

LAYOUT = 2
BATCH = 500


def upgrade(client: Any) -> None:
    """It may be cut off and run again, and several processes may run it at once."""
    layout = int(client.get(keys.LAYOUT) or 1)
    if layout > LAYOUT:
        raise InputError("newer_data", "A newer release of nodewise has used this Redis. Install that release.")
    if layout == LAYOUT:
        return
    if ids := client.zrange(keys.HISTORY, 0, -1):
        log.info("Indexing %d stored jobs, once", len(ids))
    for start in range(0, len(ids), BATCH):
        left = list(map(keys.job, ids[start : start + BATCH]))
        while found := {key: record for key, record in zip(left, client.mget(left), strict=True) if record}:
            batch = client.pipeline(transaction=False)
            for key, record in found.items():
                commit(batch, records.index_writes(None, Job.model_validate_json(record)), unchanged=(key, record))
            if not (left := [key for key, done in zip(found, batch.execute(), strict=True) if not done]):
                break
    commit(client, [("DEL", "nodewise:workers"), ("SET", keys.LAYOUT, LAYOUT)])

"""`wakeline worker`: runs a cluster's executions until it receives SIGINT or SIGTERM."""

import asyncio
import signal
from pathlib import Path

from wakeline.bootstrap import require_temporal_extra, start_worker
from wakeline.config import Config
from wakeline.core.errors import InvalidInputError, UnavailableError
from wakeline.server.process import open_resources, tune_python_gc
from wakeline.storage.store import hold_server_lock


async def run_worker(config: Config, config_file: Path | None, data_dir: Path, *, demo: bool) -> None:
    if not config.is_clustered:
        raise InvalidInputError(
            "invalid_config", "A worker needs [temporal] address. Without it, `wakeline serve` runs the executions."
        )
    # This precedes opening the store, which may migrate a database that other processes are using.
    require_temporal_extra()
    async with (
        open_resources(config, config_file, data_dir, demo=demo) as resources,
        start_worker(resources) as (services, polling),
        tune_python_gc(),
    ):
        stop: asyncio.Future[None] = asyncio.Future()
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(signal_number, stop.cancel)
        print(f"The worker {services.runner_id} is ready, with its data in {data_dir}", flush=True)
        async with hold_server_lock(resources.store, config, stop.cancel):
            await asyncio.wait([stop, polling], return_when=asyncio.FIRST_COMPLETED)
        if polling.done():
            message = f"Temporal rejected this worker ({polling.exception()}); check the [temporal] table."
            raise UnavailableError("temporal_unavailable", message)
        print("The worker is draining: it takes no more work, and hands over what it has.", flush=True)

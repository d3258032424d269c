"""Process-wide setup for a server or a worker: logging, resource limits and Python's garbage collector."""

import asyncio
import contextlib
import gc
import logging
import resource
import sys
import time
from collections.abc import AsyncIterator
from pathlib import Path

from wakeline.bootstrap import ProcessResources
from wakeline.config import Config
from wakeline.core.concurrency import run_in_background
from wakeline.core.notifications import NotificationBus
from wakeline.redaction.logs import MaskingFormatter, strip_outage_traceback
from wakeline.redaction.redactor import Redactor
from wakeline.server.demo import add_demo_config, load_demo_workflows
from wakeline.storage.store import open_store

_GC_INTERVAL_SECONDS = 30
_MAX_OPEN_FILES = 16_384


@contextlib.asynccontextmanager
async def open_resources(
    config: Config, config_file: Path | None, data_dir: Path, *, demo: bool
) -> AsyncIterator[ProcessResources]:
    redactor, bus = Redactor(config.read_secret_values()), NotificationBus()
    _configure_logging(redactor)
    _raise_open_file_limit()
    # Both database drivers release the GIL for each statement or row, and must soon get it back from a busy thread.
    sys.setswitchinterval(0.0005)
    async with open_store(data_dir, config, serving=True, on_commit=bus.publish) as store:
        hidden_paths = (store.data_dir, config_file.resolve()) if config_file else (store.data_dir,)
        if demo:
            config = add_demo_config(config, store.data_dir)
        yield ProcessResources(config, store, bus, redactor, hidden_paths, load_demo_workflows() if demo else {})


def tune_python_gc() -> contextlib.AbstractAsyncContextManager[None]:
    """Makes full collections, which stop the process, rare. They run on a timer, so garbage does not grow with load."""
    # The objects that exist by now are permanent, so no collection needs to visit them.
    gc.freeze()
    gc.set_threshold(10_000, 10, 50)
    return run_in_background(_collect_periodically())


async def _collect_periodically() -> None:
    """Reference counting frees finished work. Failures and closed connections leave cycles, which need this."""
    module_count = len(sys.modules)
    while True:
        await asyncio.sleep(_GC_INTERVAL_SECONDS)
        if len(sys.modules) > module_count:
            # An SDK was imported. Visiting it would add about 40 ms to every later collection.
            module_count = len(sys.modules)
            gc.collect(1)
            gc.freeze()
        else:
            gc.collect()


def _raise_open_file_limit() -> None:
    """Each open turn holds a few sockets, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    target = _MAX_OPEN_FILES if hard == resource.RLIM_INFINITY else min(_MAX_OPEN_FILES, hard)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, target), hard))


def _configure_logging(redactor: Redactor) -> None:
    formatter = MaskingFormatter(redactor, "%(asctime)s %(levelname)s %(name)s: %(message)s", "%Y-%m-%dT%H:%M:%SZ")
    formatter.converter = time.gmtime
    handler = logging.StreamHandler()
    handler.setFormatter(formatter)
    handler.addFilter(strip_outage_traceback)
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    logging.captureWarnings(True)
    logging.getLogger("wakeline").setLevel(logging.INFO)

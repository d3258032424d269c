"""Starts PostgreSQL, Temporal, S3, servers and workers on this machine. Their data is deleted on exit."""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from cluster.nodes import ServerNode, WorkerNode, merge_config_tables, run_services
from cluster.process import Process, start_processes
from wakeline.config import load_config
from wakeline.core.errors import InvalidInputError
from wakeline.core.urls import format_shell_exports

_WAKELINE = [sys.executable, "-m", "wakeline"]


def _run_cluster(user_config: Path | None, server_count: int, worker_count: int) -> None:
    with contextlib.ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="wakeline-cluster-")))
        services = stack.enter_context(run_services())
        # Relative paths in a config are resolved from its directory, so the generated config must be there too.
        base_path = user_config.parent.absolute() if user_config else directory
        config = stack.enter_context(
            tempfile.NamedTemporaryFile("w", dir=base_path, prefix=".cluster-", suffix=".toml")
        )
        store_options = ["--data-dir", str(directory / "data"), "--config", config.name]
        options = store_options if user_config else [*store_options, "--demo"]
        # The caller's environment has the providers' keys. Its AWS settings would select a different S3.
        env = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
        env |= services.s3.credentials_env

        servers = [
            ServerNode(f"server-{n + 1}", directory, [*_WAKELINE, "serve", *options], env) for n in range(server_count)
        ]
        workers = [
            WorkerNode(f"worker-{n + 1}", directory, [*_WAKELINE, "worker", *options], env) for n in range(worker_count)
        ]
        nodes: list[Process] = [*servers, *workers]
        tables = services.create_config_tables(servers[0].url)
        user_text = user_config.read_text("utf-8-sig") if user_config else ""
        print(merge_config_tables(user_text, tables), file=config, flush=True)
        add_admin = [*_WAKELINE, "user", "add", "admin", "--admin", *store_options]
        key = subprocess.check_output(add_admin, env=env, text=True)
        for node in nodes:
            stack.callback(node.kill)
        start_processes(nodes)

        print(f"postgres  pid {services.postgres.pid}  {tables['store']['url']}")
        print(f"temporal  pid {services.temporal.pid}  {services.temporal.address}")
        print(f"s3        pid {services.s3.pid}  {services.s3.endpoint}")
        for server in servers:
            print(f"{server.name}  pid {server.pid}  {server.url}")
        for worker in workers:
            print(f"{worker.name}  pid {worker.pid}")
        print(f"\nThe logs are in {directory}. Ctrl-C stops the cluster and deletes its data.\n")
        print(format_shell_exports(servers[0].url, key.strip()), flush=True)
        signal.pause()


def main() -> None:
    parser = argparse.ArgumentParser("scripts/cluster", description=__doc__)
    parser.add_argument("--config", type=Path, metavar="FILE", help="your profiles and workspaces (default: the demo)")
    parser.add_argument("--servers", type=int, default=2, metavar="N", help="default: 2")
    parser.add_argument("--workers", type=int, default=2, metavar="N", help="default: 2")
    options = parser.parse_args()
    if options.servers < 1 or options.workers < 0:
        parser.error("a cluster needs at least 1 server, and 0 or more workers")
    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(signal_number, signal.default_int_handler)
    try:
        config = options.config and load_config(options.config)
        if config and (config.store.url or config.archive.url or config.temporal.address):
            parser.error("remove [store] url, [archive] url and [temporal] address from --config; they are generated")
        with contextlib.suppress(KeyboardInterrupt):
            _run_cluster(options.config, options.servers, options.workers)
    except (InvalidInputError, RuntimeError) as error:
        sys.exit(str(error))


main()

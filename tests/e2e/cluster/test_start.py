import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil

from tests.support.cluster import Cluster
from tests.support.server import User, format_profile, make_unique_text, wait_until
from wakeline.db.postgres import PostgresBackend

COUNT_LOCK_WAITERS = (
    "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'advisory'"
)


def test_concurrent_first_start_initializes_once(services, model, tmp_path):
    """All processes share one secret key, one schema and one admin."""
    with contextlib.closing(Cluster(tmp_path, format_profile("test", model), services=services, empty=True)) as cluster:
        assert not cluster.data_dir.exists()
        # Each process finds the database empty and waits for the write lock, so all are released together.
        with contextlib.closing(PostgresBackend(cluster.store_url)) as database, database.open_connection(writing=True):
            for node in cluster.nodes:
                node.launch()
            wait_until(lambda: cluster.run_sql(COUNT_LOCK_WAITERS) == [(len(cluster.nodes),)], 90)
        for node in cluster.nodes:
            node.wait_until_ready()

        [key] = re.findall(r"WAKELINE_API_KEY=(\S+)", cluster.log)
        assert cluster.run_sql("SELECT name FROM users") == [("admin",)]
        assert len(cluster.run_sql("SELECT * FROM alembic_version")) == 1
        assert [path.name for path in cluster.data_dir.glob("*secret*")] == ["secret.key"]
        admin, prompt = cluster.get_user("admin", key=key), make_unique_text()
        for _ in cluster.workers:
            id = admin.start(prompt)
            assert [admin.wait(id).reply.content for _ in cluster.servers] == [f"echo: {prompt}"] * 2
        assert cluster.stop() == 0
        assert "Traceback" not in cluster.log and "ERROR" not in cluster.log


def test_cluster_script_runs_demo_and_cleans_up(tmp_path):
    env = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "PYTHONPATH": str(Path(__file__).parents[3])}
    command = [sys.executable, "-m", "cluster", "--servers=1", "--workers=1"]
    with subprocess.Popen(command, env=env, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as respond:
        try:
            output = ""
            while "WAKELINE_API_KEY" not in output:
                output += (line := respond.stdout.readline())
                assert line, output
            url, key = (re.search(rf"WAKELINE_{name}=(\S+)", output)[1] for name in ("URL", "API_KEY"))
            with User(url, "admin", key) as admin:
                result = admin.run_turn("Which tickets are urgent?", "demo")
                assert admin.archive(result.archive_ref)["terminal_status"] == "completed"
            children = psutil.Process(respond.pid).children(recursive=True)
        finally:
            respond.send_signal(signal.SIGINT)
    assert respond.returncode == 0
    assert psutil.wait_procs(children, 30)[1] == []
    assert not Path(re.search(r"The logs are in (\S+)\. ", output)[1]).exists()

"""One server with its archives on S3."""

import asyncio
import contextlib
import json

import pytest

from cluster.process import reserve_port
from tests.support.archives import flip_byte, get_archive_path, get_archive_status
from tests.support.model import call, say
from tests.support.server import Server, format_profile, format_table, make_unique_text, wait_until
from wakeline.config import Config
from wakeline.core.errors import UnavailableError
from wakeline.maintenance.doctor import run_checks
from wakeline.storage.backup import create_backup
from wakeline.storage.verification import verify_store


@pytest.fixture(scope="module")
def s3_server(model, s3, tmp_path_factory):
    config = format_profile("test", model, approval="never", replay_turns=1)
    config += format_table("workspaces.default", sandbox="none")
    with contextlib.closing(Server(tmp_path_factory.mktemp("s3"), config, s3=s3)) as server:
        yield server.start()


def test_deletion_expiry_and_erasure_remove_objects(s3_server):
    deleted, expired, retained = (s3_server.ana.run_turn(make_unique_text()) for _ in range(3))
    erased = s3_server.get_user("leaver").run_turn(make_unique_text())
    objects = [get_archive_path(s3_server, result.archive_ref) for result in (deleted, expired, erased, retained)]
    assert all(item.exists() for item in objects)
    assert not (s3_server.data_dir / "archives").exists()

    s3_server.run_sql(f"UPDATE archives SET expires_at = 1 WHERE ref = '{expired.archive_ref}'")
    s3_server.ana.delete(deleted.trace_id)
    wait_until(lambda: not (objects[0].exists() or objects[1].exists()))
    s3_server.run_cli("user", "erase", "leaver", "--yes", *s3_server.store_options)
    assert [item.exists() for item in objects] == [False, False, False, True]


def test_verify_and_backup_report_bad_objects(s3_server, s3, tmp_path):
    flipped, missing = (s3_server.ana.run_turn(make_unique_text()) for _ in range(2))
    flip_byte(get_archive_path(s3_server, flipped.archive_ref))
    get_archive_path(s3_server, missing.archive_ref).unlink()
    (orphan := get_archive_path(s3_server, "f" * 32)).write_bytes(b"stray")

    problems = json.loads(s3_server.run_cli("verify", *s3_server.store_options, "--json", status=1).stdout)["problems"]
    damaged = sorted([flipped.archive_ref, missing.archive_ref])
    assert sorted(problem.partition(":")[0] for problem in problems) == [*damaged, "f" * 32]
    assert sorted(s3_server.run_on_store(lambda store: create_backup(store, tmp_path / "backup.zip")).lost) == damaged
    assert get_archive_status(s3_server.ana, missing.archive_ref) == (500, "archive_corrupt")
    orphan.unlink()
    for result in (flipped, missing):
        s3_server.ana.delete(result.trace_id)


def test_missing_bucket_is_not_reported_as_lost_archives(s3_server, s3, tmp_path):
    s3_server.ana.run_turn(make_unique_text())
    with contextlib.closing(
        Server(tmp_path, format_table("archive", url="s3://absent"), s3=s3, empty=True)
    ) as misconfigured:
        misconfigured.data_dir = s3_server.data_dir
        for operation in (verify_store, lambda store: create_backup(store, tmp_path / "backup.zip")):
            with pytest.raises(UnavailableError, match="s3://absent: NoSuchBucket"):
                misconfigured.run_on_store(operation)
    assert not list(tmp_path.glob("*backup*"))


def test_turns_complete_while_s3_hangs(s3_server, s3):
    ana, session = s3_server.ana, s3_server.ana.create_session("test")
    before = ana.run_turn(make_unique_text(), session)
    s3.freeze()
    try:
        during = [ana.run_turn(make_unique_text(), session) for _ in range(3)]
        assert {result.status for result in during} == {"completed"}
        assert get_archive_status(ana, before.archive_ref) == (503, "archive_unavailable")
        assert get_archive_status(ana, during[0].archive_ref) == (503, "archive_pending")
    finally:
        s3.thaw()
    wait_until(lambda: all(get_archive_status(ana, result.archive_ref) == (200, None) for result in (before, *during)))


def test_secret_key_reaches_no_command_or_record(s3_server, model, s3):
    secret = s3.credentials_env["AWS_SECRET_ACCESS_KEY"]
    model.on(prompt := make_unique_text(), call("shell", {"command": "env"}), lambda request: say(request.results[0]))
    environment = s3_server.ana.run_turn(f"{prompt} {secret}").reply.content
    assert "PATH=" in environment and "AWS_" not in environment
    assert secret.encode() not in s3_server.read_stored_bytes()


def test_doctor_checks_bucket_and_temporal(s3_server, s3, temporal, tmp_path):
    def run_doctor(archive, **temporal):
        config = Config.model_validate({"archive": archive, "temporal": temporal})
        findings = {finding.check: finding for finding in asyncio.run(run_checks(config, tmp_path))}
        return [findings[check].ok or findings[check].detail for check in ("archives", "temporal")]

    assert run_doctor(s3.get_archive_settings(make_unique_text()), address=temporal.address) == [True, True]
    bucket, namespace = run_doctor(
        s3.get_archive_settings("any") | {"url": "s3://absent"}, address=temporal.address, namespace="lost"
    )
    assert "NoSuchBucket" in bucket and "lost" in namespace
    closed_address = f"127.0.0.1:{reserve_port()}"
    assert all(
        closed_address in detail
        for detail in run_doctor({"url": "s3://any", "endpoint": f"http://{closed_address}"}, address=closed_address)
    )

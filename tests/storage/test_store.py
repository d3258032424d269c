import contextlib

from tests.support.server import Server


def test_missing_config_creates_no_second_store(postgres, tmp_path):
    with contextlib.closing(Server(tmp_path, "", store_url=postgres.create_database())) as server:
        (empty := tmp_path / "empty.toml").touch()
        process = server.run_cli("user", "add", "ben", "--data-dir", server.data_dir, "--config", empty, status=1)
    assert ("is in PostgreSQL" in process.stderr, list(server.data_dir.glob("*.db"))) == (True, [])

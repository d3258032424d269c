"""Simulates a full disk without the privilege to mount a file system."""

import psutil

from tests.support.server import WAKELINE

# The log is written through a pipe, so that the file size limit does not apply to it.
PIPED = ["bash", "-c", 'exec "$@" > >(exec cat) 2>&1', "-", *WAKELINE]

# The limit does not apply to PostgreSQL, which also halts if it cannot write its log. This trigger raises the error
# of a table that cannot grow. The switch is a sequence, because setting one waits for no transaction.
_DISK_FULL_TRIGGER = """
CREATE SEQUENCE has_space MINVALUE 0;
SELECT setval('has_space', 1);
CREATE FUNCTION deny_write() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    IF (SELECT last_value FROM has_space) = 0 THEN RAISE disk_full USING MESSAGE = 'No space left on device'; END IF;
    RETURN NULL;
END $$;
DO $$ DECLARE name text; BEGIN
    FOR name IN SELECT tablename FROM pg_tables WHERE schemaname = current_schema LOOP
        EXECUTE format('CREATE TRIGGER deny AFTER INSERT OR UPDATE ON %I EXECUTE FUNCTION deny_write()', name);
    END LOOP;
END $$
"""


class DiskFullInjector:
    def __init__(self, server):
        self._server = server
        if server.store_url:
            server.run_sql(_DISK_FULL_TRIGGER)

    def limit_size(self, size):
        """Makes the kernel reject the server's writes past `size` in any file, and truncate one that crosses it."""
        if self._server.process.poll() is None:
            psutil.Process(self._server.process.pid).rlimit(psutil.RLIMIT_FSIZE, (size, psutil.RLIM_INFINITY))
        if self._server.store_url:
            self._server.run_sql(f"SELECT setval('has_space', {int(size != 0)})")

    def free(self):
        self.limit_size(psutil.RLIM_INFINITY)

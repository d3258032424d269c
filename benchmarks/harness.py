"""Shared helpers: server processes, the peers' virtual environments and storage sizes."""

import asyncio
import os
import socket
import sqlite3
import subprocess
import sys
import tempfile
import time
import venv
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, closing, contextmanager
from pathlib import Path

import psutil

ROOT = Path(__file__).parent
START_TIMEOUT_SECONDS = 60


@contextmanager
def temp_directory() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="wakeline-bench-") as directory:
        yield Path(directory)


def build_clean_environment(home: Path) -> dict[str, str]:
    return {"HOME": str(home), "PATH": os.environ["PATH"], "LANG": "C.UTF-8"}


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


@asynccontextmanager
async def run_server(port: int, *command: object, **variables: str) -> AsyncIterator[str]:
    """Runs `command` until the block ends and yields its URL. Prints its log if an exception is raised."""
    with temp_directory() as home, (home / "log").open("w") as log:
        arguments = [str(part) for part in command]
        environment = build_clean_environment(home) | variables
        process = subprocess.Popen(arguments, cwd=ROOT.parent, env=environment, stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + START_TIMEOUT_SECONDS
            while not _is_listening(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"{' '.join(arguments)} did not start")
                await asyncio.sleep(0.01)
            yield f"http://127.0.0.1:{port}"
        except Exception:
            print((home / "log").read_text()[-4000:], file=sys.stderr)
            raise
        finally:
            process.terminate()
            await asyncio.to_thread(process.wait)


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def find_server_process(data_dir: Path) -> psutil.Process:
    """Returns the child process that serves `data_dir`."""
    [server] = [child for child in psutil.Process().children() if str(data_dir) in child.cmdline()]
    return server


def ensure_peer_python(name: str) -> Path:
    """Returns the interpreter of the peer's virtual environment, which is rebuilt when peers/NAME.txt changes."""
    requirements, directory = ROOT / "peers" / f"{name}.txt", ROOT / ".peers" / name
    python, installed = directory / "bin" / "python", directory / "installed.txt"
    if not installed.exists() or installed.read_text() != requirements.read_text():
        print(f"Installing {name}…", file=sys.stderr)
        venv.create(directory, clear=True, symlinks=True)
        install = ["pip", "install", "--quiet", "--compile-bytecode", "--python", python, "--requirement", requirements]
        subprocess.run([sys.executable, "-m", "uv", *install], check=True)
        installed.write_text(requirements.read_text())
    return python


def measure_storage(directory: Path) -> tuple[int, int]:
    """Returns a stopped server's file bytes and its disk bytes, which count whole blocks and directories."""
    for log in list(directory.rglob("*-wal")):
        with closing(sqlite3.connect(str(log).removesuffix("-wal"))) as database:
            database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    paths = list(directory.rglob("*"))
    file_bytes = sum(path.stat().st_size for path in paths if path.is_file())
    return file_bytes, sum(path.stat().st_blocks * 512 for path in paths)

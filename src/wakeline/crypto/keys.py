"""Loads or generates the server's secret key."""

import base64
import os
import tempfile
from contextlib import suppress
from pathlib import Path

from wakeline.core.errors import InvalidInputError

KEY_FILE_NAME = "secret.key"
KEY_ENV_VAR = "WAKELINE_SECRET_KEY"

_KEY_BYTES = 32


def load_secret_key(data_dir: Path, *, create: bool) -> bytes:
    """Returns the key in `KEY_ENV_VAR`, or else the one in `data_dir`, which `create` generates if it is missing.

    Raises `InvalidInputError` if the key is missing or malformed.
    """
    if text := os.environ.get(KEY_ENV_VAR):
        return _parse_key(text, KEY_ENV_VAR, "make one with `openssl rand -hex 32`")
    path = data_dir / KEY_FILE_NAME
    if not path.exists():
        if not create:
            raise InvalidInputError(
                "secret_key_missing",
                f"No secret key is at {path}; restore that file from a backup, or set {KEY_ENV_VAR} to its text.",
            )
        _create_key_file(path)
    return _parse_key(path.read_text(errors="replace"), str(path), "restore it from a backup")


def _parse_key(text: str, source: str, remedy: str) -> bytes:
    text = text.strip()
    with suppress(ValueError):
        key = bytes.fromhex(text) if len(text) == 2 * _KEY_BYTES else base64.urlsafe_b64decode(text + "=")
        if len(key) == _KEY_BYTES:
            return key
    raise InvalidInputError("secret_key_invalid", f"{source} must hold {_KEY_BYTES} bytes as hex or base64; {remedy}.")


def _create_key_file(path: Path) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent, prefix=f".{path.name}.") as temp_file:
        print(os.urandom(_KEY_BYTES).hex(), file=temp_file, flush=True)
        os.fsync(temp_file.fileno())
        # Unlike a rename, a link never overwrites, so two processes that start concurrently read the same key.
        with suppress(FileExistsError):
            os.link(temp_file.name, path)
    directory_fd = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(directory_fd)
    finally:
        os.close(directory_fd)

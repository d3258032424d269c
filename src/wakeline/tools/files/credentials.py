"""Recognizes credentials files, whose content reaches a model only with approval."""

import fnmatch
import re
from pathlib import PurePosixPath

from wakeline.tools.base import ToolError
from wakeline.tools.files.filesystem import PathParts, WorkspaceFilesystem, format_path

# Each glob is matched against the last components of a path, ignoring case.
_GLOBS = (
    *(".env", ".env[._-]*", "*.env", ".envrc", ".flaskenv", ".dev.vars"),
    *("id_rsa", "id_dsa", "id_ecdsa", "id_ecdsa_sk", "id_ed25519", "id_ed25519_sk"),
    *("*.key", "*.p8", "*.p12", "*.pfx", "*.ppk", "*.jks", "*.keystore", "*.keytab", "*.kdbx"),
    *(".netrc", "_netrc", ".npmrc", ".pypirc", ".pgpass", ".my.cnf", ".htpasswd", ".s3cfg", ".boto", ".dockercfg"),
    *(".git-credentials", ".vault-token", ".secrets", "kubeconfig", "*.kubeconfig", "client_secret*.json"),
    *(".aws/credentials", ".docker/config.json", ".kube/config", "gh/hosts.yml", ".cargo/credentials"),
    *("*.tfstate", "*.tfstate.backup", "*.tfvars", "*.tfvars.json", "*.tfrc.json"),
    *("application_default_credentials.json", ".credentials.json", ".codex/auth.json"),
    *(f"{stem}.{suffix}" for stem in ("credentials", "secrets") for suffix in ("json", "yaml", "yml", "toml", "ini")),
)
_NAME = re.compile("|".join(fnmatch.translate(glob) for glob in _GLOBS if "/" not in glob), re.IGNORECASE)
_DIRECTORY_AND_NAME = frozenset(glob for glob in _GLOBS if "/" in glob)
_TEMPLATE_NAME = re.compile(r"(?:^|[._-])(?:example|sample|template|dist)(?:$|[._-])", re.IGNORECASE)

# A private key can have any name, so small files with these suffixes are recognized by their content.
_KEY_SUFFIXES = frozenset({"", ".pem", ".asc", ".json", ".bak", ".old"})
_MAX_KEY_FILE_BYTES = 32_768
_PRIVATE_KEY = re.compile(rb'(?:^|"private_key": *")-----BEGIN [A-Z0-9 ]*PRIVATE KEY', re.MULTILINE)


def has_credentials_name(parts: tuple[str, ...]) -> bool:
    """Whether the path with the components `parts` is a conventional location of credentials, and not a template."""
    if not parts:
        return False
    if _NAME.match(parts[-1]):
        return not _TEMPLATE_NAME.search(parts[-1])
    return "/".join(parts[-2:]).lower() in _DIRECTORY_AND_NAME


def is_credentials_file(filesystem: WorkspaceFilesystem, parts: PathParts) -> bool:
    """Whether the file at `parts` holds credentials. False if it cannot be opened, since no tool can then read it."""
    has_matching_name = has_credentials_name(parts)
    if not (has_matching_name or (parts and PurePosixPath(parts[-1]).suffix.lower() in _KEY_SUFFIXES)):
        return False
    try:
        with filesystem.open_file(parts) as (file, size):
            return has_matching_name or (size <= _MAX_KEY_FILE_BYTES and bool(_PRIVATE_KEY.search(file.read(size))))
    except ToolError:
        return False


def resolve_credentials_file(filesystem: WorkspaceFilesystem, path: str) -> str | None:
    """Returns the workspace-relative target of `path` if it, or the symlink that `path` names, holds credentials."""
    try:
        parts = filesystem.resolve_path(path)
        if has_credentials_name(PurePosixPath(path).parts):
            with filesystem.open_file(parts):
                return format_path(parts)
    except (ToolError, UnicodeEncodeError):
        return None
    return format_path(parts) if is_credentials_file(filesystem, parts) else None

"""Loads and validates `wakeline.toml`."""

import difflib
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from wakeline.config.pricing import is_model_alias
from wakeline.config.tables import S3_SECRET_VARIABLES, Config, Profile
from wakeline.config.values import ConfigTable
from wakeline.core.errors import InvalidInputError
from wakeline.core.policy import MAX_DIAGNOSTIC_LIFETIME
from wakeline.core.time import format_duration

KeyPath = tuple[str | int, ...]

_MESSAGES_BY_ERROR_TYPE = {
    "missing": "is required",
    "tuple_type": 'must be a list, such as ["a", "b"]',
    "dict_type": "must be a table",
    "model_type": "must be a table",
    "path_type": "must be a path in quotes",
}


def load_config(path: Path) -> Config:
    """Returns the config at `path`. Raises `InvalidInputError` with the line and key of up to 10 problems."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        document = tomllib.loads(text)
    except OSError as error:
        raise InvalidInputError("invalid_config", f"{path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InvalidInputError("invalid_config", f"{path} is not UTF-8 text; save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise InvalidInputError("invalid_config", f"{path} is not valid TOML: {error}.") from None

    try:
        config = Config.model_validate(document, context=path.parent)
        problems = _find_conflicts(config)
    except ValidationError as error:
        problems = [(detail["loc"], _format_error(detail)) for detail in error.errors()]
    if problems:
        lines = (
            f"{path}, line {_find_line(text, location)}: {'.'.join(map(str, location))}: {reason}"
            for location, reason in problems[:10]
        )
        raise InvalidInputError("invalid_config", "\n".join(lines))
    return config


def _find_conflicts(config: Config) -> list[tuple[KeyPath, str]]:
    """Returns the problems that involve several tables, each with the key at which to report it."""
    problems: list[tuple[KeyPath, str]] = []
    policies: dict[KeyPath, Profile | None] = {("archive",): None}
    for name, profile in config.profiles.items():
        if profile.retention or profile.redaction:
            policies["profiles", name] = profile
        policy = config.build_policy(config.workspaces["default"], profile)
        if profile.agent != "builtin" and (policy.redaction == "strict" or policy.retention == "ephemeral"):
            reason = "a code agent keeps its own unredacted transcript, so it cannot be strict or ephemeral"
            problems.append((("profiles", name, "agent"), reason))
        if (
            profile.agent == "acp"
            and profile.api_key_env
            and not (profile.base_url or profile.model.startswith(f"{profile.protocol}/"))
        ):
            problems.append((("profiles", name, "api_key_env"), "add base_url, to say where this key may be sent"))
        if (
            config.limits.has_budget
            and not is_model_alias(profile.agent, profile.model)
            and profile.get_pricer() is None
        ):
            reason = "[limits] has a budget, but this model's price is not known; add price = {input = …, output = …}"
            problems.append((("profiles", name), reason))
        if profile.workspace not in config.workspaces:
            problems.append((("profiles", name, "workspace"), f"there is no [workspaces.{profile.workspace}] table"))
        for server in set(profile.mcp) - set(config.mcp):
            problems.append((("profiles", name, "mcp"), f"there is no [mcp.{server}] table"))
    for name, workspace in config.workspaces.items():
        for server in set(workspace.mcp) - set(config.mcp):
            problems.append((("workspaces", name, "mcp"), f"there is no [mcp.{server}] table"))
    if config.is_clustered and not config.store.url:
        problems.append((("temporal", "address"), "a cluster requires PostgreSQL; add [store] url"))
    if config.archive.url:
        reason = (
            "would give the archive's S3 credentials to commands; use other variables for the commands' credentials"
        )
        problems += [
            (location, reason)
            for location, names in _list_command_variables(config)
            if set(names) & set(S3_SECRET_VARIABLES)
        ]
    for table, overrides in policies.items():
        policy = config.build_policy(config.workspaces["default"], overrides)
        if policy.redaction == "diagnostic" and policy.archive_lifetime > MAX_DIAGNOSTIC_LIFETIME:
            reason = f"diagnostic records may live 24h at most, not {format_duration(policy.archive_lifetime)}"
            problems.append(((*table, "redaction"), f'{reason}; lower ttl, or set retention = "ephemeral"'))
    return problems


def _list_command_variables(config: Config) -> Iterator[tuple[KeyPath, tuple[str, ...]]]:
    """Yields each key that passes environment variables to commands, with the variables' names."""
    for name, workspace in config.workspaces.items():
        yield ("workspaces", name, "pass_env"), workspace.pass_env
        yield ("workspaces", name, "secrets"), workspace.secrets
    for name, server in config.mcp.items():
        yield ("mcp", name, "pass_env"), server.pass_env


def _format_error(detail: ErrorDetails) -> str:
    if detail["type"] != "extra_forbidden":
        return _MESSAGES_BY_ERROR_TYPE.get(detail["type"]) or detail["msg"].removeprefix("Value error, ")
    keys = {key for table in ConfigTable.__subclasses__() for key in table.model_fields} - {detail["loc"][-1]}
    similar_keys = difflib.get_close_matches(str(detail["loc"][-1]), keys, n=1, cutoff=0.75)
    return f"unknown key; did you mean {similar_keys[0]}?" if similar_keys else "unknown key"


def _find_line(text: str, location: KeyPath) -> int:
    """Returns the line of the statement that gets closest to `location`. tomllib reports no positions."""
    lines = text.split("\n")
    best_depth, best_line, statement_line = 0, 1, 1
    for end in range(1, len(lines) + 1):
        try:
            node: Any = tomllib.loads("\n".join(lines[:end]))
        except tomllib.TOMLDecodeError:
            continue
        depth = 0
        while depth < len(location) and isinstance(node, dict) and location[depth] in node:
            node, depth = node[location[depth]], depth + 1
        if depth > best_depth:
            best_depth, best_line = depth, statement_line
        if depth == len(location):
            break
        statement_line = end + 1
    return best_line

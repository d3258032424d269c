"""The options that several subcommands share, and the client, config and store that they select."""

from collections.abc import Awaitable, Callable
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

from typer import Argument, Option

if TYPE_CHECKING:
    from wakeline.client import Client
    from wakeline.config import Config
    from wakeline.storage.store import Store

T = TypeVar("T")

CONFIG_FILE = Path("wakeline.toml")


def _create_time_option(help_text: str) -> object:
    return Option(
        parser=datetime.fromisoformat, metavar="TIME", help=f"{help_text} (ISO 8601; local if it has no zone)."
    )


ExecutionId = Annotated[str, Argument(metavar="ID", help="A traceId or an executionId.")]
JsonFlag = Annotated[bool, Option("--json", help="Print JSON.")]
WaitFlag = Annotated[bool, Option("--wait", help="Wait until the execution ends; exit 0 only if it completed.")]
Owner = Annotated[str | None, Option(metavar="NAME", help="For admins: the user who owns the records.")]
TraceIdOption = Annotated[str | None, Option(metavar="ID", help="Your own traceId, which makes a resend idempotent.")]
Since = Annotated[datetime | None, _create_time_option("From this time")]
Until = Annotated[datetime | None, _create_time_option("Up to this time")]
Limit = Annotated[int, Option(min=1, max=1000, metavar="N", help="The maximum number of items to list.")]
Offset = Annotated[int, Option(min=0, metavar="N", help="The number of items to skip.")]
DataDir = Annotated[
    Path | None,
    Option(envvar="WAKELINE_DATA_DIR", metavar="DIR", help="The data dir. Default: the user's data directory."),
]
ConfigFile = Annotated[
    Path | None,
    Option("--config", envvar="WAKELINE_CONFIG", metavar="FILE", help="Default: ./wakeline.toml, if it exists."),
]


def create_client(owner: str | None = None) -> "Client":
    from wakeline.client import Client

    return Client(owner=owner)


def resolve_data_dir(data_dir: Path | None) -> Path:
    import platformdirs

    return (data_dir or platformdirs.user_data_path("wakeline")).expanduser().resolve()


def resolve_config_file(config_file: Path | None) -> Path | None:
    return config_file or (CONFIG_FILE if CONFIG_FILE.exists() else None)


def read_config(config_file: Path | None) -> "Config":
    from wakeline.config import Config, load_config

    path = resolve_config_file(config_file)
    return load_config(path) if path else Config()


def run_with_store(
    data_dir: Path | None, config: Path | None, operation: "Callable[[Store], Awaitable[T]]", *, create: bool = False
) -> T:
    """Opens the store, which may be in use by a server, and returns the result of `operation`."""
    import asyncio

    from wakeline.storage.store import open_store

    async def run() -> T:
        loaded_config = read_config(config)
        async with open_store(resolve_data_dir(data_dir), loaded_config, create=create, is_background=True) as store:
            return await operation(store)

    return asyncio.run(run())

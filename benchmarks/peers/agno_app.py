"""Agno AgentOS with one agent. It runs in the peer's own environment."""

import sys
from pathlib import Path

import uvicorn
from agno.agent import Agent
from agno.db.sqlite import SqliteDb
from agno.models.openai import OpenAIChat
from agno.os import AgentOS

port, data_dir, workspace, model_url, recording = sys.argv[1:]
recorded = recording == "True"


async def read_file(path: str) -> str:
    """Reads a text file of the workspace."""
    return (Path(workspace) / path).read_text()


# The synchronous driver is the faster one here.
db = SqliteDb(db_file=f"{data_dir}/agno.db")
agent = Agent(
    id="bench",
    model=OpenAIChat(id="bench", base_url=model_url, api_key="dummy"),
    tools=[read_file],
    db=db,
    add_history_to_context=True,
    cache_session=True,
    checkpoint="tool-batch" if recorded else None,
    telemetry=False,
)
app = AgentOS(agents=[agent], db=db, tracing=recorded, telemetry=False).get_app()
uvicorn.run(app, host="127.0.0.1", port=int(port), loop="uvloop", http="httptools", log_level="warning")

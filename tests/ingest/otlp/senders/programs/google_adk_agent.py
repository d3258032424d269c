import asyncio

from google.adk.agents import Agent
from google.adk.agents.run_config import RunConfig, StreamingMode
from google.adk.runners import InMemoryRunner


def locate_parcel(parcel_id: int) -> str:
    """Return the city of a parcel."""
    return "Lyon"


agent = Agent(name="parcels", model="gemini-2.5-flash", instruction="Be brief.", tools=[locate_parcel])
run_config = RunConfig(streaming_mode=StreamingMode.SSE)
asyncio.run(InMemoryRunner(agent).run_debug("Where is parcel 42?", run_config=run_config))

import asyncio

from agent_framework import Agent
from agent_framework.openai import OpenAIChatCompletionClient


def locate_parcel(parcel_id: int) -> str:
    """Return the city of a parcel."""
    return "Lyon"


async def main():
    client = OpenAIChatCompletionClient(model="gpt-4o-mini")
    await Agent(client=client, name="parcels", instructions="Be brief.", tools=[locate_parcel]).run(
        "Where is parcel 42?"
    )


asyncio.run(main())

from agno.agent import Agent
from agno.models.openai import OpenAIChat


def locate_parcel(parcel_id: int) -> str:
    """Return the city of a parcel."""
    return "Lyon"


Agent(model=OpenAIChat(id="gpt-4o-mini"), instructions="Be brief.", tools=[locate_parcel]).run("Where is parcel 42?")

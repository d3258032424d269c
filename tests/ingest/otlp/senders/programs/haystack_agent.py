from haystack import Pipeline
from haystack.components.agents import Agent
from haystack.components.generators.chat import OpenAIChatGenerator
from haystack.dataclasses import ChatMessage
from haystack.tools import tool


@tool
def locate_parcel(parcel_id: int) -> str:
    """Return the city of a parcel."""
    return "Lyon"


agent = Agent(chat_generator=OpenAIChatGenerator(model="gpt-4o-mini"), system_prompt="Be brief.", tools=[locate_parcel])
pipeline = Pipeline()
pipeline.add_component("agent", agent)
pipeline.run({"agent": {"messages": [ChatMessage.from_user("Where is parcel 42?")]}})

import asyncio

from llama_index.core.agent.workflow import FunctionAgent
from llama_index.llms.openai import OpenAI


def locate_parcel(parcel_id: int) -> str:
    """Return the city of a parcel."""
    return "Lyon"


async def main():
    model = OpenAI(model="gpt-4o-mini", additional_kwargs={"stream_options": {"include_usage": True}})
    await FunctionAgent(llm=model, tools=[locate_parcel], system_prompt="Be brief.").run("Where is parcel 42?")


asyncio.run(main())

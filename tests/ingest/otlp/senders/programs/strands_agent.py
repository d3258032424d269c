from strands import Agent, tool
from strands.models.openai import OpenAIModel


@tool
def locate_parcel(parcel_id: int) -> str:
    """Return the city of a parcel."""
    return "Lyon"


Agent(model=OpenAIModel(model_id="gpt-4o-mini"), tools=[locate_parcel], system_prompt="Be brief.")(
    "Where is parcel 42?"
)

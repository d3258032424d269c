from smolagents import OpenAIServerModel, ToolCallingAgent, tool


@tool
def locate_parcel(parcel_id: int) -> str:
    """Return the city of a parcel.

    Args:
        parcel_id: The parcel's number.
    """
    return "Lyon"


agent = ToolCallingAgent(tools=[locate_parcel], model=OpenAIServerModel("gpt-4o-mini"))
agent.prompt_templates["system_prompt"] = "Be brief."
agent.run("Where is parcel 42?")

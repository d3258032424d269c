from agents import Agent, Runner, function_tool, set_default_openai_api


@function_tool
def locate_parcel(parcel_id: int) -> str:
    """Return the city of a parcel."""
    return "Lyon"


set_default_openai_api("chat_completions")
agent = Agent(name="parcels", instructions="Be brief.", model="gpt-4o-mini", tools=[locate_parcel])
Runner.run_sync(agent, "Where is parcel 42?")

from langchain.agents import create_agent


def locate_parcel(parcel_id: int) -> str:
    """Return the city of a parcel."""
    return "Lyon"


agent = create_agent("openai:gpt-4o-mini", tools=[locate_parcel], system_prompt="Be brief.")
agent.invoke({"messages": [{"role": "user", "content": "Where is parcel 42?"}]})

from pydantic_ai import Agent


def locate_parcel(parcel_id: int) -> str:
    """Return the city of a parcel."""
    return "Lyon"


Agent("openai-chat:gpt-4o-mini", instructions="Be brief.", tools=[locate_parcel]).run_sync("Where is parcel 42?")

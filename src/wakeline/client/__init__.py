"""The typed Python client.

with Client() as client:
    session = client.create_session("demo")
    print(client.wait(client.send(session, "What is in this directory?").trace_id).reply)
"""

from wakeline.client.endpoints import Client
from wakeline.client.transport import ApiError

__all__ = ["ApiError", "Client"]

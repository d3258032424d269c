"""The default backend, which sends requests through pydantic-ai."""

from contextlib import AbstractAsyncContextManager

from pydantic_ai.direct import model_request_stream
from pydantic_ai.models import Model, StreamedResponse
from pydantic_ai.settings import ModelSettings

from wakeline.agents.models.base import ModelRequest
from wakeline.agents.models.conversion import to_history, to_parameters

ResponseStream = AbstractAsyncContextManager[StreamedResponse]


class Backend:
    """Calls a pydantic-ai `model` with Wakeline's message types."""

    def __init__(self, model: Model, settings: ModelSettings) -> None:
        self.model = model
        self._settings = settings
        self._binds_thinking = bool(model.profile.get("anthropic_binds_thinking_blocks"))

    def open_stream(self, request: ModelRequest) -> ResponseStream:
        return model_request_stream(
            self.model,
            to_history(request.instructions, request.messages, self.model.system, binds_thinking=self._binds_thinking),
            model_settings=self._settings,
            model_request_parameters=to_parameters(request.tools, request.output_schema),
            instrument=False,
        )

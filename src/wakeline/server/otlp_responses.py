"""The response bodies that OTLP/HTTP specifies, in the request's encoding. Protobuf is imported only on use."""

import json
from typing import Literal

from starlette.requests import Request

from wakeline.api_models.base import ErrorInfo

Signal = Literal["traces", "logs"]

PROTOBUF, JSON = "application/x-protobuf", "application/json"
OTLP_PATHS = ("/v1/traces", "/v1/logs", "/v1/metrics")

_TRACE_ID_REASON = "or their traceId is that of an expired trace or of another execution."


def get_media_type(request: Request) -> str:
    return request.headers.get("content-type", "").partition(";")[0].strip().lower()


def encode_export_response(signal: Signal, rejected_count: int, media_type: str) -> bytes | str:
    from google.protobuf.json_format import MessageToJson
    from opentelemetry.proto.collector.logs.v1 import logs_service_pb2 as logs
    from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as traces

    response: traces.ExportTraceServiceResponse | logs.ExportLogsServiceResponse
    if signal == "traces":
        response = traces.ExportTraceServiceResponse()
        if rejected_count:
            response.partial_success.rejected_spans = rejected_count
            response.partial_success.error_message = f"They are malformed, {_TRACE_ID_REASON}"
    else:
        response = logs.ExportLogsServiceResponse()
        if rejected_count:
            response.partial_success.rejected_log_records = rejected_count
            response.partial_success.error_message = (
                f"They have no traceId and spanId (enable the sender's trace exporter), {_TRACE_ID_REASON}"
            )
    return response.SerializeToString() if media_type == PROTOBUF else MessageToJson(response)


def encode_status(error: ErrorInfo, request: Request) -> tuple[bytes | str, str]:
    """Returns a google.rpc.Status and its media type. OTLP does not use its `code`, so only `message` is set."""
    message = f"{error.code}: {error.message}"
    if get_media_type(request) != PROTOBUF:
        # OTLP clients ignore unknown fields, and Wakeline's own client reads `error` on every route.
        return json.dumps({"message": message, "error": error.model_dump(mode="json", exclude_none=True)}), JSON
    # In both this Status and google.rpc's, `message` is field 2, so no further dependency is needed.
    from opentelemetry.proto.trace.v1.trace_pb2 import Status

    return Status(message=message).SerializeToString(), PROTOBUF

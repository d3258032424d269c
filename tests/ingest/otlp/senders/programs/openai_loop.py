from openai import OpenAI
from opentelemetry import trace

PARAMETERS = {"type": "object", "properties": {"parcel_id": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "locate_parcel", "parameters": PARAMETERS}}]

client, tracer = OpenAI(), trace.get_tracer("parcels")
messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Where is parcel 42?"}]
with tracer.start_as_current_span("turn"):
    while True:
        message = client.chat.completions.create(model="gpt-4o-mini", messages=messages, tools=TOOLS).choices[0].message
        if not message.tool_calls:
            break
        messages.append(message.model_dump(exclude_none=True))
        for call in message.tool_calls:
            attributes = {"gen_ai.tool.name": call.function.name, "gen_ai.tool.call.arguments": call.function.arguments}
            with tracer.start_as_current_span("tool", attributes=attributes) as span:
                span.set_attribute("gen_ai.tool.call.result", "Lyon")
            messages.append({"role": "tool", "tool_call_id": call.id, "content": "Lyon"})

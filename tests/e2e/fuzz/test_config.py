import json
from urllib.parse import urlsplit

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from tests.e2e.fuzz.mutation import build_fuzz_settings, draw_mutation, draw_splice, edge_texts, edge_values
from wakeline.config import load_config
from wakeline.core.errors import InvalidInputError

URL = "http://127.0.0.1:1/v1"
SAMPLE = {
    "profiles": {
        "a": {"model": "openai-chat:gpt-5", "base_url": URL, "api_key_env": "KEY", "timeout": "1h", "mcp": ["files"]},
        "b": {"agent": "acp", "command": ["agent"], "env": {"A": "b"}, "price": {"input": 1, "output": 2.5}},
    },
    "mcp": {"files": {"command": ["files"], "pass_env": ["A"]}, "far": {"url": URL}},
    "workspaces": {"default": {"path": "project", "read_paths": ["~/a"], "http_allow": ["127.0.0.1:1"]}},
    "archive": {"ttl": "1h", "redaction": "diagnostic", "url": "s3://bucket/a", "max_payload_bytes": 100},
    "server": {"public_url": URL},
    "limits": {"execution_usd": 1.5, "user_concurrency": 2},
    "otlp": {"endpoint": URL, "headers": {"a": "b"}},
    "store": {"url": "postgresql://127.0.0.1/a"},
    "temporal": {"address": "127.0.0.1:1"},
}
addresses = st.sampled_from(
    ["http://[", "http://a:b", "http://:1", "s3://", "[::1", "a:99999", ":", "openai-chat:", "~x/"]
)


def format_toml(value):
    match value:
        case dict():
            return "{" + ", ".join(f"{format_toml(key)} = {format_toml(item)}" for key, item in value.items()) + "}"
        case list():
            return "[" + ", ".join(map(format_toml, value)) + "]"
        case None:
            return "2020-01-01"
        case float():
            return str(value)
    return json.dumps(value, ensure_ascii=False)


def format_document(tables):
    return "".join(f"{format_toml(name)} = {format_toml(table)}\n" for name, table in tables.items())


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    (file := tmp_path_factory.mktemp("config") / "wakeline.toml").write_text(format_document(SAMPLE))
    assert load_config(file).profiles
    return file


@build_fuzz_settings(150)
@example(text="a = " + "9" * 5000)
@example(text="a = " + "[" * 3000 + "]" * 3000)
@example(text='server.public_url = "http://["')
@given(
    text=draw_mutation(SAMPLE, edge_values | addresses, max_mutations=2).map(format_document)
    | draw_splice(format_document(SAMPLE), edge_texts)
)
def test_config_loads_or_reports_cause(file, text):
    file.write_bytes(text.encode(errors="surrogatepass"))
    try:
        config = load_config(file)
    except InvalidInputError as error:
        assert error.code == "invalid_config" and error.message.startswith(str(file))
    else:
        assert config.build_policy(config.workspaces["default"]).archive_lifetime > 0
        assert urlsplit(config.server.public_url or URL).hostname

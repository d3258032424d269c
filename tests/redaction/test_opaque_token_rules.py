"""Tokens without a rule of their own, and names and positions that announce a secret."""

import json
import random
import string

import pytest

from tests.redaction.helpers import make_policy
from wakeline.core.events import RawEvent, ToolCalled
from wakeline.core.payload import Payload
from wakeline.redaction.redactor import Redactor

REDACTOR = Redactor([])
HEX = "7be1c04f93ad5826e0d7419cb3f2a685"
UUID = "5d0c7a1e-93b4-4f28-a6d1-0e8b27c4f953"
RANDOM = "hT4qZ9vKx2LmW7bRc5NdY8pF"
CASES = [
    ("https://§:@packages.example/", "plum4411tree"),
    ('curl -u "§:" localhost', "plum4411tree"),
    ("curl -u §: localhost", "plumtreewalrus"),
    ('curl -u ":§" localhost', "plum4411tree"),
    ('db_password_staging = "§"', "walrus"),
    ('dbPasswordReplica: "§"', "Falcon6677"),
    ("DB_PASSWORD=§", "winter.garden"),
    ("password = §", "winter.garden"),
    ("user,password\nana,§\n", "sunflowerfield"),
    ("id\tpassword\tport\n1\t§\t80\n", "winter garden"),
    ("| user | password |\n|---|---|\n| ana | § |\n", "sunflowerfield"),
    ('if password == "§":', "walrus77"),
    ('$token .= "§";', "walrus77"),
    ("ACME_KEY=§", UUID),
    ("acme api key § works", HEX),
    ("AcmeToken => §", HEX),
    ("use § here", RANDOM),
    ("use § here", f"acme_v2_{RANDOM}"),
    ("use § here", f"acm_{HEX}"),
    ("use § here", f"acme-api-{UUID}"),
    ('weather = "§"', "k3x9w1m7q5z2r8v4t6y0n3b5j7h9g1d2"),
    ("acme env key: §", HEX + "0c7a1e93"),
    ("Server=db;User ID=ana;Password=§;", "myPassword"),
    ("credentials {\n  username 'ana'\n  password '§'\n}", "walrus"),
    ('new NetworkCredential("ana", "§")', "plumtreewalrus"),
    ('new DirectoryEntry("LDAP://ad",\n  "ana",\n  "§")', "walrus"),
    ("export BUNDLE_GEMS__ACME__COM=§", "plum4411:tree7702"),
    ('mnemonic: "§"', " ".join(["walrus", "plum", "garden"] * 4)),
]


@pytest.mark.parametrize(("template", "secret"), CASES)
def test_only_secret_is_masked(template, secret):
    text, stream = template.replace("§", secret), REDACTOR.create_stream_masker()
    assert REDACTOR.mask_text(text) == template.replace("§", "[REDACTED]")
    assert "".join(map(stream.mask_chunk, text)) + stream.flush() == REDACTOR.mask_text(text)
    assert secret not in REDACTOR.mask_text(json.dumps({"stdout": text}))


def test_token_with_fixed_password_is_masked():
    assert "plum" not in REDACTOR.mask_text("git clone https://plum4411tree:x-oauth-basic@git.example/app")


@pytest.mark.parametrize(
    "text",
    [
        f"trace_{HEX} resp_{HEX} imp_{HEX} fc_{HEX} tooluse_{RANDOM} exec-{UUID} nightly_{HEX}",
        f'{{"tool_call_id": "{RANDOM}", "idempotency_key": "{UUID}", "md5": "{HEX}"}}',
        f"https://docs.example/d/{RANDOM}/edit /tmp/{RANDOM} chunk.{RANDOM}.js",
        "class Ed25519PrivateKeyWithSerialization(BetaToolSearchToolBm25_20251119Param): hasOneOrMoreJsAndNoTsFiles",
        'password_prompt = "Password: "\npassword_field = "password"\npassword_min_length = 12',
        "password = config.password\nsecret = request.body",
        "| password | string |\n| username | string |\n| country | string |",
        "Send your API key in the header `Authorization: Bearer KEY`.",
    ],
)
def test_ids_and_code_are_not_masked(text):
    assert REDACTOR.mask_text(text) == text


def test_random_text_is_masked_except_in_ids():
    arguments = {"documentId": RANDOM, "note": RANDOM, "acme_key": UUID, "key": UUID}
    event = REDACTOR.redact_event(
        RawEvent(ToolCalled("k", 1, RANDOM, "tool", Payload(arguments)), 5), make_policy()
    ).event
    assert event.call_id == RANDOM
    assert event.arguments.value == arguments | {"note": "[REDACTED]", "acme_key": "[REDACTED]"}


def test_95_percent_of_random_tokens_are_masked():
    generator = random.Random(1)
    tokens = ["".join(generator.choices(string.ascii_letters + string.digits, k=32)) for _ in range(1000)]
    assert sum(REDACTOR.mask_text(token) == "[REDACTED]" for token in tokens) >= 950

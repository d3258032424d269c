import base64
import json
import logging
import sysconfig
from pathlib import Path
from urllib.parse import quote

import pytest

from tests.redaction.corpus import find_masked_lines
from tests.redaction.helpers import make_policy
from tests.support.secrets import PLANTED_SECRETS
from wakeline.core.errors import UnavailableError
from wakeline.redaction.logs import MaskingFormatter, strip_outage_traceback, strip_pydantic_inputs
from wakeline.redaction.redactor import Redactor

SECRET = 'plum "tree"/é+4411'
REDACTOR = Redactor([SECRET, "x", "lime"])


def capture_value(text, redaction, redactor=REDACTOR):
    return redactor.capture_payload(text, make_policy(redaction)).value


@pytest.mark.parametrize("planted", PLANTED_SECRETS, ids=lambda planted: planted.name)
def test_planted_secret_is_fully_masked(planted):
    assert planted.secret in planted.text
    masked = REDACTOR.mask_text(planted.text)
    assert "[REDACTED]" in masked
    assert not [offset for offset in range(len(planted.secret) - 5) if planted.secret[offset : offset + 6] in masked]
    assert REDACTOR.mask_text(masked) == masked


@pytest.mark.parametrize("planted", PLANTED_SECRETS, ids=lambda planted: planted.name)
def test_secret_is_masked_in_json_string(planted):
    assert planted.secret not in REDACTOR.mask_text(json.dumps({"stdout": f"output:\n{planted.text}\n"}))
    assert planted.secret not in REDACTOR.mask_text(json.dumps(f"{planted.text}\nmore"))


@pytest.mark.parametrize(
    "template",
    [
        'input_tokens: 12, access_token: "§"',
        "/items?token=§&page=2",
        '{"password":"§","user":"ana"}',
        "connect(user=ana, password=§)",
        "postgres://app:§@db:5432/app",
        "secret: |\n  §\nport: 80",
        "user,password,port\nana,§,5432\nben,§,5433",
        '{"sensitive": true, "type": "string", "value": "§"}, {"sensitive": false, "value": "eu-west-1"}',
        "login with password: § and go on",
        "PASS: §",
        '~ "API_TOKEN" = "§" -> "§"',
        "password:§",
        "PGPASSWORD=§ psql -h db shop",
        "bash -lc 'API_TOKEN=§ make test'",
        '{"command": "API_TOKEN=§ make test"}',
    ],
)
def test_only_value_is_masked(template):
    assert REDACTOR.mask_text(template.replace("§", "hunter22")) == template.replace("§", "[REDACTED]")


@pytest.mark.parametrize("value", ["wombat zephyr quokka", "пароль 密码", "sunshine"])
@pytest.mark.parametrize(
    "template",
    [
        "     2\tDB_PASSWORD=§\r\n     3\tPORT=1",
        "a.yml:3:  password: §",
        "> X-Api-Key: §\r\n",
        '"HOST=h\\nDB_PASSWORD=§\\nPORT=1"',
        "db: {user: a, password: §}",
        "- name: DB_PASSWORD\n  value: §\n- name: PORT",
        "     1\t  secret: |\n     2\t    §\n     3\t  port: 1",
        "+ docker run -e 'DB_PASSWORD=§' image",
        "+ curl -u 'ana:§' localhost",
        "+ mysql -uroot '-p§' shop",
        "bash -c 'app --password '\"'\"'§'\"'\"' shop'",
        "Command '['app', '--password', '§']' returned non-zero exit status 1.",
        "[('user', 'ana'), ('password', '§')]",
        'machine h login ana password "§"',
        "\x1b[31mpass\x1b[mword: \x1b[32m§\x1b[m\n",
    ],
)
def test_multiword_password_is_fully_masked(template, value):
    assert REDACTOR.mask_text(template.replace("§", value)) == template.replace("§", "[REDACTED]")


@pytest.mark.parametrize("value", [r"it'\''s mine", "it'\"'\"'s mine"])
@pytest.mark.parametrize("template", ["DB_PASSWORD='§'", "app --password '§' shop", "export 'DB_PASSWORD=§'"])
def test_escaped_apostrophe_does_not_end_password(template, value):
    assert REDACTOR.mask_text(template.replace("§", value)) == template.replace("§", "[REDACTED]")


@pytest.mark.parametrize(
    "text",
    [
        '{"max_tokens": 4096, "input_tokens": 123456789, "next_page_token": "abcdef123456"}',
        "commit 9fceb02d0ae598e95dc970b74767f19372d61af8",
        "key: 123e4567-e89b-12d3-a456-426614174000",
        "def login(self, password: str, token: Token | None = None):",
        "connect(password=password, api_key=settings.api_key)",
        'token = os.environ["TOKEN"]',
        "password: ${{ secrets.PASSWORD }}",
        "API_KEY=$API_KEY",
        "PWD=/home/ana",
        "call_x7Kq2LmN9pRs4TuV8wYz1AbC3dEf5GhJ test_ThatTheParserReadsUtf8AndUtf16FilesAlike",
        "docker run -u 1000:1000 -p 80:80 app",
        "http://localhost:8080/@ana",
        "The token is invalid, so reset your password first.",
        "pip install flask-sqlalchemy-and-a-long-name",
        "--- PASS: TestLogin (0.00s)",
        "test auth::token::expires ... ok\ntests/test_secret.py::TestSecret::test_key PASSED",
        "failed to get secret: connection refused\ninvalid token: signature has expired",
        '{"jsonwebtoken": "^9.0.0", "csrf-token": "1.2.0"}',
        "permissions:\n  id-token: write\nsecrets: inherit",
        "fetch(url, {credentials: 'include'})",
        "secrets:\n  - db_password\nexistingSecret: postgres-auth",
        "DB_PASSWORD:  <set to the key 'password' in secret 'db'>",
        '{"caseSensitive": true, "value": "hunter22"}',
        "src/password:12:import time",
        "GOOGLE_APPLICATION_CREDENTIALS=/etc/gcp/account.json",
        "data:\n  mode: production\n  replicas: '3'\nkind: ConfigMap",
        "- name: DB_PASSWORD\n  valueFrom: vault\n- name: PORT\n  value: 8080",
        'fields = [("password", "Password"), ("token", "access_token")]',
        'parser.add_argument("--password", "-p")',
        'raise ValueError("password: must be longer")',
        "Password   string\nToken      *oauth2.Token",
    ],
)
def test_ordinary_text_is_not_masked(text):
    assert REDACTOR.mask_text(text) == text


def test_stdlib_false_positive_rate():
    """Fewer than 1 in 2,000 lines of the standard library are masked."""
    library = Path(sysconfig.get_path("stdlib"))
    packages = ("asyncio", "email", "http", "logging", "multiprocessing", "unittest", "urllib", "xml")
    paths = [*library.glob("*.py"), *(path for name in packages for path in (library / name).glob("*.py"))]
    size, line_count, masked_lines = find_masked_lines(paths)
    assert size > 5_000_000
    assert len(masked_lines) * 2000 < line_count, masked_lines


@pytest.mark.parametrize("redaction", ["balanced", "diagnostic"])
def test_configured_secrets_and_wakeline_keys_always_masked(redaction):
    for form in (SECRET, json.dumps(SECRET)[1:-1], quote(SECRET, safe=""), "wlk_" + "a" * 43):
        assert capture_value(f"<{form}>", redaction) == "<[REDACTED]>"
    for user in ("a:", "an:", "ana:"):
        masked = capture_value(base64.b64encode((user + SECRET).encode()).decode(), redaction)
        assert len(masked.replace("[REDACTED]", "")) < 12


def test_diagnostic_applies_all_rules_only_to_errors():
    """An error outlives the trace, so it is masked by name and by token format in every mode."""
    text = "password=hunter22\nghp_" + "a" * 36
    assert capture_value(text, "diagnostic") == text
    assert REDACTOR.redact_failure("failed", text, "diagnostic").message == "password=[REDACTED]\n[REDACTED]"


def test_color_codes_do_not_hide_configured_secret():
    assert capture_value("\x1b[31mplum\x1b[m" + SECRET[4:], "diagnostic") == "\x1b[31m[REDACTED]"


def test_huge_error_keeps_masked_ends():
    message = REDACTOR.redact_failure(
        "failed", f"first {SECRET}\n{'noise ' * 100_000}\nlast {SECRET}", "balanced"
    ).message
    assert (message[:16], message[-15:], len(message) <= 4000) == ("first [REDACTED]", "last [REDACTED]", True)


def test_only_input_is_stripped_from_pydantic_error():
    message = '{"error": "age [type=int_parsing, input_value=\'plum...11\', input_type=str] and more"}'
    assert strip_pydantic_inputs(message) == '{"error": "age and more"}'


def test_short_secret_is_masked_only_as_word():
    assert REDACTOR.mask_text("x sublime lime") == "x sublime [REDACTED]"


def test_overlapping_configured_secrets_are_masked():
    assert Redactor(["abcdefgh", "efghijkl"]).mask_text("abcdefghijkl") == "[REDACTED]"


def test_input_secrets_are_masked_by_derived_redactor_only():
    redactor = REDACTOR.with_inputs({"db": {"user": "shopper", "password": "swordfish"}}).with_inputs(
        {"passcode": 90210555}
    )
    text, stream = "shopper swordfish 90210555 lime", redactor.create_stream_masker()
    assert redactor.mask_text(text) == "shopper [REDACTED] [REDACTED] [REDACTED]"
    assert "".join(map(stream.mask_chunk, text)) + stream.flush() == redactor.mask_text(text)
    assert (
        capture_value(text, "diagnostic", redactor)
        == REDACTOR.mask_text(text)
        == "shopper swordfish 90210555 [REDACTED]"
    )


def test_log_masks_arguments_and_tracebacks():
    error = ValueError(f"refused {SECRET}")
    record = logging.LogRecord("app", logging.ERROR, "", 1, "password=%s", ("hunter22",), (ValueError, error, None))
    assert MaskingFormatter(REDACTOR).format(record) == "password=[REDACTED]\nValueError: refused [REDACTED]"


def test_outage_is_logged_in_one_line():
    error = UnavailableError("store_unavailable", "100% full")
    record = logging.LogRecord("app", logging.ERROR, "", 1, "%s stopped", ("It",), (UnavailableError, error, None))
    assert strip_outage_traceback(record)
    assert MaskingFormatter(REDACTOR).format(record) == "It stopped: 100% full"

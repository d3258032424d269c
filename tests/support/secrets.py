"""Secrets in real-world formats, generated from a seed so that no file contains one."""

import base64
import json
import random
import string
import textwrap
from dataclasses import dataclass

_ALNUM = string.ascii_letters + string.digits
_random = random.Random(7)


@dataclass(frozen=True)
class PlantedSecret:
    """`text` is a secret in its usual context. `secret` is the part that must be masked."""

    name: str
    text: str
    secret: str


def _make_text(length, alphabet=_ALNUM):
    return "".join(_random.choices(alphabet, k=length))


def _make_hex(length):
    return _make_text(length, "0123456789abcdef")


def _make_password():
    return _make_text(7, string.ascii_letters) + _make_text(2, string.digits) + _make_text(7)


def _encode_base64(text):
    return base64.b64encode(text.encode()).decode()


def _make_case(name, template, secret=None):
    secret = secret or _make_password()
    return PlantedSecret(name, template.replace("§", secret), secret)


def _make_key_case(name, kind, *, begin=True, end=True, transform=str):
    lines = textwrap.wrap(base64.b64encode(_random.randbytes(250)).decode(), 64)
    label = f"{kind}PRIVATE KEY-----"
    text = "\n".join([f"-----BEGIN {label}"] * begin + lines + [f"-----END {label}"] * end)
    return PlantedSecret(name, transform(text), lines[2])


_TOKENS = {
    "openai": "sk-" + _make_text(48),
    "openai-project": "sk-proj-" + _make_text(60) + "_" + _make_text(40),
    "anthropic": "sk-ant-api03-" + _make_text(93) + "AA",
    "google-api": "AIza" + _make_text(35),
    "google-oauth": "ya29." + _make_text(90),
    "github": "ghp_" + _make_text(36),
    "github-fine-grained": "github_pat_" + _make_text(22) + "_" + _make_text(59),
    "gitlab": "glpat-" + _make_text(20),
    "slack": f"xoxb-{_make_text(12, string.digits)}-{_make_text(12, string.digits)}-{_make_text(24)}",
    "aws-key-id": "AKIA" + _make_text(16, string.ascii_uppercase + "234567"),
    "stripe": "sk_live_" + _make_text(24),
    "stripe-webhook": "whsec_" + _make_text(32),
    "npm": "npm_" + _make_text(36),
    "pypi": "pypi-Ag" + _make_text(80),
    "hugging-face": "hf_" + _make_text(34, string.ascii_letters),
    "groq": "gsk_" + _make_text(52),
    "sendgrid": f"SG.{_make_text(22)}.{_make_text(43)}",
    "digitalocean": "dop_v1_" + _make_hex(64),
    "docker": "dckr_pat_" + _make_text(27),
    "databricks": "dapi" + _make_hex(32),
    "vault": "hvs." + _make_text(90),
    "telegram": f"{_make_text(10, string.digits)}:AA{_make_text(33)}",
    "jwt": f"eyJ{_make_text(33)}.eyJ{_make_text(60)}.{_make_text(43)}",
    "azure-client": f"{_make_text(3)}8Q~{_make_text(34)}",
    "aws-session": "IQoJb3JpZ2luX2Vj" + _make_text(300),
    "heroku": "HRKU-" + _make_text(60),
    "sonar": "squ_" + _make_hex(40),
    "discord": f"MTA{_make_text(23)}.{_make_text(6)}.{_make_text(38)}",
    "unknown-service": "acme_" + _make_text(40),
    "unknown-service-with-a-stage": "acme_live_" + _make_text(48),
    "bare-ec-key": "MHcCAQEEI" + _make_text(150),
    "wakeline-api": "wlk_" + _make_text(43),
    "wakeline-runner": "wlr_" + _make_text(110),
    "wakeline-sign-in": "wls_" + _make_text(43),
}

PLANTED_SECRETS: list[PlantedSecret] = [
    *(_make_case(name, "Try again with § please", token) for name, token in _TOKENS.items()),
    _make_case("json", '{"db": {"user": "app", "password": "§"}, "input_tokens": 12}'),
    _make_case("json-in-a-string", json.dumps({"body": '{"access_token": "§"}'}, ensure_ascii=False)),
    _make_case("json-list", '{"api_keys": ["first", "§"]}'),
    _make_case("json-pair", '[{"name": "DB_PASSWORD", "value": "§"}]'),
    _make_case("python-repr", "{'clientSecret': '§'}"),
    _make_case("python-typed", 'api_key: str = "§"'),
    _make_case("yaml", "database:\n  password: §\n  port: 5432"),
    _make_case("yaml-block", "tls:\n  secret: |\n    first line\n    §\n  port: 443"),
    _make_case("yaml-phrase", "passphrase: §\n", "correct " + _make_text(9, string.ascii_lowercase) + " battery"),
    _make_case("kubernetes-env", "env:\n  - name: API_TOKEN\n    value: §\n"),
    _make_case("dotenv", "DEBUG=1\nDB_PASSWORD=§\nPORT=80"),
    _make_case("dotenv-punctuation", "SMTP_PASS=§\n", f"{_make_text(5)}9&{_make_text(5)};#{_make_text(5)}"),
    _make_case("shell-export", "export DEPLOY_TOKEN='§'"),
    _make_case("aws-credentials", "[default]\naws_secret_access_key = §", f"{_make_text(20)}/{_make_text(18)}7"),
    _make_case("toml", '[smtp]\npassword = "§"'),
    _make_case("npmrc", "//registry.example.com/:_authToken=§"),
    _make_case("netrc", "machine example.com login ana password §"),
    _make_case("xml-element", "<server><password>§</password></server>"),
    _make_case("xml-attributes", '<add key="ApiKey" value="§"/>'),
    _make_case("bearer-header", "Authorization: Bearer §", _make_hex(40)),
    _make_case("basic-header", "Authorization: Basic §", _encode_base64("ana:" + _make_password())),
    _make_case("api-key-header", "curl -H 'X-Api-Key: §' https://example.com", _make_hex(32)),
    _make_case("cookie-header", "Cookie: theme=dark; sid=§"),
    _make_case("query-string", "GET /v1/items?page=2&access_token=§&sort=asc"),
    _make_case("signed-url", "https://example.com/o?X-Amz-Expires=60&X-Amz-Signature=§", _make_hex(64)),
    _make_case("postgres-url", "postgresql://app:§@db.example.com:5432/app"),
    _make_case("redis-url", "redis://:§@cache.example.com", f"{_make_text(8)}@{_make_text(8)}"),
    _make_case("slack-webhook", "https://hooks.slack.com/services/T0000/B0000/§", _make_text(24)),
    _make_case("azure-storage", "AccountName=logs;AccountKey=§;EndpointSuffix=example.com", _make_text(86) + "=="),
    _make_case("docker-config", '{"auths": {"example.com": {"auth": "§"}}}', _encode_base64("ana:" + _make_password())),
    _make_case("flag", "deploy --password § --verbose"),
    _make_case("flag-with-equals", "deploy --api-key=§ --verbose"),
    _make_case("curl-user", "curl -u ana:§ https://example.com"),
    _make_case("mysql", "mysql -u root -p§ shop"),
    _make_case("sql", "CREATE USER ana WITH PASSWORD '§';"),
    _make_case("odbc", "Server=db;User Id=sa;Pwd=§;"),
    _make_case("pgpass", "db.example.com:5432:shop:ana:§"),
    _make_case("dotenv-variant", "DB_PASSWORD_READONLY=§"),
    _make_case("code-default", "const password = process.env.PW || '§'"),
    _make_case("code-basic-auth", "get(url, auth=('ana', '§'))"),
    _make_case("plist", "<key>Password</key><string>§</string>"),
    _make_case("markdown-table", "| password | § |"),
    _make_case("encoded-url", "next=%2Fhome%3Ftoken%3D§"),
    _make_case("password-on-stdin", "echo § | docker login -u ana --password-stdin"),
    _make_case("oracle", "jdbc:oracle:thin:scott/§@db:1521:shop"),
    _make_case("unzip", "unzip -P § logs.zip"),
    _make_case("chpasswd", "echo 'ana:§' | chpasswd"),
    _make_case("ldap-config", "rootpw §"),
    _make_case("code-login", "smtp.login('ana', '§')"),
    _make_case("c-define", '#define API_KEY "§"'),
    _make_case("go-typed", 'var apiKey string = "§"'),
    _make_case("form-data", 'Content-Disposition: form-data; name="password"\r\n\r\n§\r\n'),
    _make_case("web-key", '{"kty": "EC", "d": "§"}', _make_text(43)),
    _make_case("putty", "Private-Lines: 1\n§\nPrivate-MAC: 0", _make_text(48)),
    _make_case("wireguard", "PresharedKey = §", _make_text(43) + "="),
    _make_case("german", "Passwort: §"),
    _make_case("japanese", "パスワード: §"),
    _make_case("chinese", "数据库密码\uff1a§"),
    _make_case("prose", "The password is § for now."),
    _make_case("aws-text", "ACCESSKEY\t2026-03-01\t§\tActive\tdeploy", f"{_make_text(20)}/{_make_text(19)}"),
    _make_case("azure-key-list", '{"keyName": "key1", "permissions": "FULL", "value": "§"}', _make_text(86) + "=="),
    _make_case("csv-column", "User name,Password,Console\nben,,none\nana,§,https://example.com"),
    _make_case("sql-column", " id | api_token\n----+----------\n  1 | §"),
    _make_case("table-row", "Key        Value\napi_key    §\nuser       app"),
    _make_case("numbered-name", "Unseal Key 1: §", _make_text(44)),
    _make_case("marked-before", '{"Name": "/db", "Type": "SecureString", "Value": "§", "Version": 3}'),
    _make_case("marked-after", '{"value": "§", "type": "string", "sensitive": true}'),
    _make_case("name-and-value-apart", "- name: /prod/db/password\n  tier: standard\n  value: §\n"),
    _make_case("key-vault", '{"id": "https://a.vault.azure.net/secrets/db", "tags": {}, "value": "§"}'),
    _make_case("vault-secret-id", '{"secret_id": "§"}', "-".join(map(_make_hex, (8, 4, 4, 4, 12)))),
    _make_case("boxed-table", "│ DB_PASSWORD │ § │"),
    _make_case("short-name-on-a-new-line", "[sftp]\npass = §"),
    _make_case("key-as-numbers", "priv:\n    §\npub:", ":".join(_make_hex(2) for _ in range(15))),
    _make_case("kubernetes-data", "data:\n  ca: YQ==\n  smtp: §\nkind: Secret", _encode_base64(_make_password())),
    _make_case("kubernetes-string-data", "stringData:\n  smtp: §\ntype: Opaque"),
    _make_case("name-colored-by-grep", "DB_\x1b[01;31m\x1b[KPASS\x1b[m\x1b[KWORD=§"),
    _make_case("token-after-an-erased-line", "Loading\x1b[2Kghp_§", _make_text(36)),
    _make_case("token-after-a-cursor-move", "\x1b[1A\x1b[1Gghp_§", _make_text(36)),
    _make_case("token-colored-by-grep", "\x1b[01;31m\x1b[Kghp_\x1b[m\x1b[K§", _make_text(36)),
    _make_case("block-in-a-diff", "+  password: |\n+    first line\n+    §\n+  port: 1"),
    _make_case("block-in-grep", "a.yml:2:  password: |\na.yml-3-    §\na.yml-4-  port: 1"),
    _make_case("kubernetes-env-numbered", "     2\t  - name: DB_PASSWORD\n     3\t    value: §\n"),
    _make_case("bash-array", 'declare -a c=([0]="--password" [1]="§")'),
    _make_case("git-config", "git config --global db.password §", "sunshine"),
    _make_key_case("key-without-either-end", "", begin=False, end=False),
    _make_key_case("key-in-grep", "RSA ", end=False, transform=lambda text: textwrap.indent(text, "k.pem:7:")),
    _make_key_case("rsa-key", "RSA "),
    _make_key_case("openssh-key", "OPENSSH "),
    _make_key_case("key-in-json", "", transform=lambda text: json.dumps({"pem": text})),
    _make_key_case("key-without-its-end", "EC ", end=False),
    _make_key_case("key-without-its-beginning", "RSA ", begin=False),
]

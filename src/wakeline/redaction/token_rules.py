"""Rules for secrets that are recognized without context: known token formats and configured values."""

import base64
import json
import re
from collections.abc import Iterable, Iterator
from urllib.parse import quote, quote_plus

from wakeline.redaction.heuristics import is_random
from wakeline.redaction.scanner import AnsiStrippedText, Rule, encode_storable

# A word also begins after a backslash escape, a percent escape or an ANSI code, which end in a letter or digit.
_WORD_START = r"(?:\b|_|\\[nrt]|%[0-9A-F]{2}|\[[0-9;?]*[A-Za-z]|\(B)"

# A shorter value is a placeholder, such as the "x" that local model servers accept as a key.
_MIN_SECRET_LENGTH = 4
# A shorter value occurs inside ordinary words, so it is masked only as a whole word.
_MIN_SUBSTRING_SECRET_LENGTH = 6

_TOKENS = (
    r"sk-(?:ant|proj|svcacct|admin|None|or|lf)-[\w-]{20,}",  # Anthropic, OpenAI, OpenRouter, Langfuse
    r"sk[-_][A-Za-z0-9]{20}[\w-]*",
    r"[sr]k_(?:live|test)_\w{16,}|whsec_[\w+/=]{24,}",  # Stripe
    r"gh[pousr]_[A-Za-z0-9]{20}\w*|github_pat_\w{22,}",
    r"gl(?:pat|rt|dt|ptt|cbt|oas|ft|ffct|imt|soat|agent)-[\w-]{20}[\w.-]*",  # GitLab
    r"(?:xox[abceoprs]|xapp)-\d[\w-]{10,}",  # Slack
    r"(?:AKIA|ASIA|ABIA|ACCA)[A-Z0-9]{16}\b|ABSK[\w+/=]{40,}",  # AWS
    r"AIza[\w-]{30,}|ya29\.[\w.-]{20,}|GOCSPX-[\w-]{20,}|1//0[\w-]{40,}",  # Google
    r"eyJ[\w-]{8,}\.[\w-]{2,}\.[\w.-]*",  # JSON Web Tokens
    r"(?:npm|hf|gsk|r8|sbp|dop_v1|doo_v1|shpat|shpss|shpca|lin_api|ntn|secret|pplx|xai|pul)[_-][A-Za-z0-9]{30,}",
    r"(?:dckr_pat|glsa|glc|sntrys|sntryu|lsv2_pt|lsv2_sk|pcsk|sb_secret|pscale_tkn|pscale_pw|figd)_[\w+/=-]{24,}",
    r"(?:pypi-Ag|nvapi-|tvly-|tskey-|PMAK-|ATATT3|sq0atp-|sq0csp-|xkeysib-|hv[sbr]\.|dp\.(?:pt|st)\.)[\w=.-]{24,}",
    r"(?:dapi|key-|SK|rubygems_)[0-9a-f]{32,}|[0-9a-f]{32}-us\d+",  # Databricks, Mailgun, Twilio, RubyGems, Mailchimp
    r"SG\.[\w-]{16,}\.[\w-]{16,}",  # SendGrid
    r"AGE-SECRET-KEY-(?:PQ-)?1[A-Z0-9]{50,}",
    r"LTAI[A-Za-z0-9]{16,}|AKID[A-Za-z0-9]{32}|AQVN[\w-]{35,}",  # Alibaba, Tencent, Yandex
    r"(?:IQoJb3JpZ2luX2|FwoGZXIvYXdz|bedrock-api-key-)[\w+/=]{40,}",  # AWS sessions
    r"(?:AKCp|cmVmdGtu|ATBB)[A-Za-z0-9]{32,}",  # Artifactory, Bitbucket
    r"(?:bkua|sq[uap]|sgp|e2b|CLOJARS|shippo_live)_[0-9a-f_]{40,}|(?:fc|FLWSECK)-[0-9a-f]{32}",
    r"(?:HRKU-|NRAK-|csk-|GR1348941|CCIPAT_|sha256~|dp\.(?:sa|ct|scim|audit)\.|sq0[a-z]{3}-|RGAPI-|APP_USR-|amzn\.mws\.|ovsx(?:at|p)_|pat-(?:na|eu)\d-)[\w-]{20,}",
    r"(?:rnd|fw)_[A-Za-z0-9]{24,}|re_[A-Za-z0-9]{8}_[A-Za-z0-9]{24}\b",  # Render, Fireworks, Resend
    r"(?:AVNS|npg)_[A-Za-z0-9]{12}[\w-]*",  # Aiven, Neon
    r"dt0[a-z]\d\d\.[A-Z0-9]{8,24}\.[A-Z0-9]{64}|pat[A-Za-z0-9]{14}\.[0-9a-f]{64}",  # Dynatrace, Airtable
    r"oy2[a-z0-9]{43}\b|sl\.[\w.-]{130,}|sk\.eyJ[\w.-]{40,}",  # NuGet, Dropbox, Mapbox
    r"[MNO][DTjz][A-Za-z0-9]{22,24}\.[\w-]{6}\.[\w-]{27,}",  # Discord
    r"v[1-4]\.local\.[\w.-]{40,}|AAAA[\w-]{7}:APA91b[\w-]{100,}",  # PASETO, Firebase
    r"(?:A3|1PRK)(?:-[A-Z0-9]{4,11}){5,}",  # 1Password
    r"EZ[AT]K[A-Za-z0-9]{50,}|1000\.[0-9a-f]{32}\.[0-9a-f]{32}|ZXlK[\w+/=]{60,}",  # EasyPost, Zoho, a JWT in base64
)
# These have no distinctive prefix. Without a hint, the automaton would count the letters of every word.
_INFIX_TOKENS = (
    r"(?:bot)?\d{8,10}:AA[\w-]{30,}",  # Telegram
    r"\w{14}\.atlasv1\.[\w=-]{40,}",  # Terraform
    r"[\w~.]{3}\dQ~[\w~.-]{31,}|[A-Za-z0-9]{52}JQQJ9[9DH][A-Za-z0-9]{18,}",  # Azure
)

# Most services issue a short prefix and a long random part. Ids look the same, but are shorter or have these prefixes.
_ID_PREFIX = re.compile(
    rb"(?:call|toolu|srvtoolu|msg|req|resp|chatcmpl|gen|run|thread|file|id|ses|sha\d+|md5|pk|cs)[_-]"
)


def _measure_prefixed_token(token: bytes) -> int:
    part = max(re.split(rb"[_-]", token), key=len)
    return len(token) if is_random(part.decode()) and not _ID_PREFIX.match(token) else 0


TOKEN_RULES = (
    Rule(rf"{_WORD_START}({'|'.join(_TOKENS)})"),
    Rule(rf"{_WORD_START}({'|'.join(_INFIX_TOKENS)})", hint=r":AA|\.atlasv1|Q~|JQQJ9"),
    Rule(
        r"(?:\b|\\[nrt])([a-z][a-z0-9]{1,9}(?:_[a-z0-9]{2,8})?[_-][A-Za-z0-9]{32}[\w-]*)",
        _measure_prefixed_token,
        hint="[_-][A-Za-z0-9]{32}",
    ),
    Rule(r"\b[a-oq-z][a-z]{1,4}_(?:live|test)_[A-Za-z]*\d[A-Za-z0-9]{10,}", hint="_(?:live|test)_"),
    Rule(r"~[\w~.]{2}\dQ~[\w~.-]{31,}", hint="Q~"),  # An Azure secret that starts with no word boundary
    Rule(r"(?:/IncomingWebhook|\.infura\.io/v3|\.alchemy(?:api)?\.(?:com|io)/v2)/([\w/-]{20,})"),
    Rule(r"(?:pbkdf2_sha\d+|SCRAM-SHA-256|access_token\$production)\$([\w./$=+:]{20,})"),
    Rule(r"(?:hooks\.slack\.com/(?:services|workflows|triggers)|discord(?:app)?\.com/api/webhooks)/([\w/-]{20,})"),
    Rule(r"\$(?:2[aby]|[15689y]|apr1|argon2i?d?)\$([\w./$=,+]{20,})"),  # Password hashes
    Rule(r"\$krb5(?:asrep|tgs)\$([\w./$@:*~-]{20,})"),
    Rule(r"\$ANSIBLE_VAULT;[\w.;]+(?:\s|\\n)+([0-9a-f]{32,}(?:(?:\s|\\n)+[0-9a-f]{8,})*)"),
)

WAKELINE_KEY_RULE = Rule(r"wl[krs]_[\w-]{20,}(?:\.[\w-]{16,})*")


def build_secret_rules(secrets: Iterable[str]) -> Iterator[Rule]:
    """Yields a rule for each of `secrets` that is long enough to mask."""
    for secret in secrets:
        # Text is also scanned without its color codes.
        stripped = AnsiStrippedText(encode_storable(secret), 0).text or encode_storable(secret)
        if len(secret) >= _MIN_SUBSTRING_SECRET_LENGTH:
            forms = sorted(get_encoded_forms(stripped), key=len, reverse=True)
            yield Rule("|".join(map(escape_bytes, forms)))
        elif len(secret) >= _MIN_SECRET_LENGTH:
            start = _WORD_START if stripped[:1].isalnum() else ""
            end = r"(?:\b|_)" if stripped[-1:].isalnum() else ""
            yield Rule(f"{start}({escape_bytes(stripped)}){end}")


def get_encoded_forms(secret: bytes) -> set[bytes]:
    """Returns `secret` as programs commonly print it: plain, escaped, URL-encoded and in base64."""
    text = secret.decode()
    json_escaped = json.dumps(text)[1:-1]
    texts = {text, json_escaped, json.dumps(json_escaped)[1:-1], json.dumps(text, ensure_ascii=False)[1:-1]}
    texts |= {json_escaped.replace("/", r"\/"), repr(text)[1:-1], quote(text), quote(text, safe=""), quote_plus(text)}
    forms = {form.encode() for form in texts}
    # Inside longer base64 it has one of three alignments. The characters at its edges depend on the adjacent bytes.
    for offset in range(3):
        for encode in (base64.b64encode, base64.urlsafe_b64encode):
            forms.add(encode(bytes(offset) + secret)[(offset * 4 + 2) // 3 : (offset + len(secret)) * 4 // 3])
    return forms


def escape_bytes(data: bytes) -> str:
    """Returns an RE2 pattern that matches exactly `data`."""
    return "".join(rf"\x{byte:02x}" for byte in data)

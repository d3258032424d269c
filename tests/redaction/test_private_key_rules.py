import base64
import json
import random
import textwrap

import pytest

from wakeline.redaction.redactor import Redactor

REDACTOR = Redactor([])


def make_base64(size):
    return base64.b64encode(random.Random(size).randbytes(size)).decode()


@pytest.mark.parametrize("width", [64, 70, 76])
@pytest.mark.parametrize(
    "template",
    ["§", "keys/k.pem:3:§", "keys/id_rsa-3-§", "     3\t§", "+§", "-§", "web-1  | §\r", '    "§\\n" +', "§$"],
)
def test_key_lines_are_masked_with_any_prefix(template, width):
    lines = textwrap.wrap(make_base64(601), width)
    for selected_lines in (lines, lines[3:4], lines[-2:]):
        text = "".join(template.replace("§", line) + "\n" for line in selected_lines)
        for masked in (REDACTOR.mask_text(text), REDACTOR.mask_text(json.dumps(text))):
            assert [line for line in selected_lines if line[:8] in masked or line[-8:] in masked] == []


def test_line_prefix_is_preserved():
    assert (
        REDACTOR.mask_text(f"k.pem:3:{make_base64(48)}\nk.pem-4-{make_base64(48)}\n")
        == "k.pem:3:[REDACTED]\nk.pem-4-[REDACTED]\n"
    )


@pytest.mark.parametrize(
    "text",
    [
        f"-----BEGIN CERTIFICATE-----\n{textwrap.fill(make_base64(601), 64)}\n-----END CERTIFICATE-----\n",
        f'"integrity": "sha512-{make_base64(64)}"\n<script integrity="sha384-{make_base64(48)}">',
        f"golang.org/x/text v0.21.0 h1:{make_base64(32)}",
        f"PublicKey = {make_base64(32)}\nx-amz-id-2: {make_base64(57)}",
        "0123456789abcdef" * 4,
        "src/main/java/com/Example/OrderService42",
    ],
)
def test_certificates_digests_and_paths_are_not_masked(text):
    assert REDACTOR.mask_text(text) == text
    stream = REDACTOR.create_stream_masker()
    assert "".join(map(stream.mask_chunk, text)) + stream.flush() == text

"""Loading `wakeline.toml`, and the errors of an invalid one."""

import pytest

from wakeline.config import load_config
from wakeline.core.errors import InvalidInputError

PROFILE = '# A comment\n[profiles.gpt]\nmodel = "openai-chat:gpt-5"\n'


@pytest.fixture
def load_text(tmp_path):
    def load_text(text):
        (tmp_path / "wakeline.toml").write_bytes(text.encode())
        return load_config(tmp_path / "wakeline.toml")

    return load_text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('aproval = "never"', "line 4: profiles.gpt.aproval: unknown key; did you mean approval?"),
        ('members = [\n  "ana",\n]\n\ntimeout = 30', "line 8: profiles.gpt.timeout: 30 is not a duration"),
        ('instructions = "a\u2028b"\ncolour = 1', "line 5: profiles.gpt.colour: unknown key"),
        ('members = "ana"', "line 4: profiles.gpt.members: must be a list"),
        ('mcp = ["files"]', "line 4: profiles.gpt.mcp: there is no [mcp.files] table"),
        ('redaction = "diagnostic"', "line 4: profiles.gpt.redaction: diagnostic records may live 24h at most"),
        ("[profiles.other]", "line 4: profiles.other: model is required"),
        ('[profiles.other]\nmodel = "gpt-5"', "line 4: profiles.other: model 'gpt-5' must be written provider:name"),
        ('[profiles.other]\nmodel = "azure:gpt-5"', "line 4: profiles.other: base_url is required"),
        ('[profiles.other]\nmodel = "cohere:a"', "cohere is not built in; write openai-chat:"),
        ('[workspaces.a]\npath = "~no-such-user/a"', "line 5: workspaces.a.path: cannot be resolved"),
        ("[archives]", "line 4: archives: unknown key; did you mean archive?"),
        ('[archive]\nurl = "s3://bucket/a/../b"', 'line 5: archive.url: must be "s3://bucket" or'),
        ('[archive]\nurl = "https://bucket"', 'line 5: archive.url: must be "s3://bucket" or'),
        ('[archive]\nregion = "eu-west-1"', "line 4: archive: endpoint and region require url"),
        (
            '[archive]\nurl = "s3://bucket"\n[workspaces.a]\npass_env = ["AWS_SECRET_ACCESS_KEY"]',
            "line 7: workspaces.a.pass_env: would give the archive's S3 credentials to commands",
        ),
        ("timeout = 1h", "line 4"),
    ],
)
def test_error_names_key_and_line(load_text, text, expected):
    with pytest.raises(InvalidInputError) as raised:
        load_text(PROFILE + text)
    assert expected in raised.value.message


@pytest.mark.parametrize("key", ["sk-pasted-by-mistake", "pasted0123456789abcdef0123456789"])
def test_pasted_key_is_rejected_and_not_echoed(load_text, key):
    with pytest.raises(InvalidInputError, match="not its value") as raised:
        load_text(PROFILE + f'api_key_env = "{key}"')
    assert "pasted" not in raised.value.message.rpartition("wakeline.toml")[2]


def test_bom_and_crlf_are_accepted(load_text):
    assert load_text("\ufeff" + PROFILE.replace("\n", "\r\n")) == load_text(PROFILE)


def test_workspace_path_is_relative_and_admin_only(load_text, tmp_path):
    workspaces = load_text('[workspaces.project]\npath = "src"').workspaces
    assert workspaces["project"].path == tmp_path / "src"
    assert [workspace.allows_user("ana", admin=False) for workspace in workspaces.values()] == [True, False]

"""A profile's changed `instructions` reach the existing sessions of each code agent."""

import contextlib

from tests.agents.external.test_opencode import OPENCODE
from tests.support.server import Server, format_table, make_unique_text


def test_changed_instructions_reach_existing_sessions_once(model, tmp_path):
    profiles = {
        "claude": {"agent": "claude", "base_url": model.base_url("anthropic")},
        "codex": {"agent": "codex", "base_url": model.base_url()},
        "opencode": {"agent": "acp", "base_url": model.base_url(), "command": [OPENCODE, "acp"]},
    }

    def create_config(language):
        common = {"model": "scripted", "api_key_env": "SCRIPTED_KEY", "instructions": f"Answer in {language}."}
        return "".join(format_table(f"profiles.{name}", **settings, **common) for name, settings in profiles.items())

    def count_in_next_request(name, language):
        prompt = make_unique_text()
        assert server.ana.run_turn(prompt, sessions[name]).status == "completed"
        return model.wait_for(lambda request: prompt in request.text).text.count(language)

    expected = dict.fromkeys(profiles, 1)
    with contextlib.closing(Server(tmp_path, create_config("Welsh"))) as server:
        server.start()
        sessions = {name: server.ana.create_session(name) for name in profiles}
        assert {name: count_in_next_request(name, "Welsh") for name in profiles} == expected
        server.configure(create_config("Basque"))
        for _ in range(2):
            server.restart()
            assert {name: count_in_next_request(name, "Basque") for name in profiles} == expected

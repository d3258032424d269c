import pytest

from wakeline.core.checkpoints import (
    build_checkpoint_name,
    group_keys_by_try,
    list_paths_with_key,
    parse_checkpoint_name,
    parse_round,
)

STORED_NAMES = {
    "summary": (None, "summary", ""),
    "each.3:began": ("each.3", "began", ""),
    "each.3.ask#.2.1:began/call:1": ("each.3.ask", "began/call:1", ".2.1"),
}


@pytest.mark.parametrize(("name", "parts"), STORED_NAMES.items())
def test_stored_names_round_trip(name, parts):
    assert (parse_checkpoint_name(name), build_checkpoint_name(*parts)) == (parts, name)


def test_names_are_selected_by_key_and_try():
    assert list_paths_with_key(STORED_NAMES, "began") == ["each.3"]
    assert group_keys_by_try(STORED_NAMES) == {"each.3.ask": {".2.1": {"began/call:1"}}}


def test_rounds_sort_numerically():
    assert sorted([".10.1", ".9.2", ".9.1"], key=parse_round) == [".9.1", ".9.2", ".10.1"]

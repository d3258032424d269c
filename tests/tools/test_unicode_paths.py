"""A path matches a file name in any Unicode normalization form."""

import unicodedata

import pytest

PATH = "résumés/café.txt"


@pytest.mark.parametrize(("stored_form", "requested_form"), [("NFD", "NFC"), ("NFC", "NFD")])
def test_file_tools_match_other_normalization_form(harness, stored_form, requested_form):
    stored, requested = (
        harness.root / unicodedata.normalize(stored_form, PATH),
        unicodedata.normalize(requested_form, PATH),
    )
    stored.parent.mkdir()
    stored.write_text("one")
    assert harness.get_output("read_file", path=requested) == "one"
    harness.get_output("write_file", path=requested, content="two")
    harness.get_output("edit_file", path=requested, old_text="two", new_text="three")
    assert [path.read_text() for path in harness.root.glob("r*/*")] == ["three"]
    assert ":1:three" in harness.get_output("search_files", pattern="three", glob=requested)


def test_exact_name_wins_and_ambiguous_name_fails(harness):
    for name in ("\u212b", "A\u030a"):
        (harness.root / name).write_text(name)
    assert harness.get_output("read_file", path="\u212b") == "\u212b"
    assert "ambiguous" in harness.get_error("read_file", path="\u00c5")

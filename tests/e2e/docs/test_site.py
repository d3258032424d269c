"""Checks that the generated reference is current, and that the manual builds as a site."""

import json
import subprocess
import sys

from tests.e2e.docs.pages import ROOT


def run_python(*arguments):
    process = subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stdout + process.stderr


def test_generated_reference_is_current():
    run_python("scripts/docs_reference.py", "--check")


def test_site_builds_with_search_index(tmp_path):
    run_python("-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path)
    index = json.loads((tmp_path / "search" / "search_index.json").read_text())
    assert "concepts/glossary/" in {entry["location"] for entry in index["docs"]}

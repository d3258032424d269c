"""The registry of trace conventions.

To add one, write a module in this package that defines `CONVENTION` (see `base.Convention`), and list its name below.
"""

from importlib import import_module

from wakeline.ingest.otlp.conventions.base import Convention

# In order of precedence: if a span has attributes of several conventions for one field, the first convention wins.
_MODULE_NAMES = (
    "codex",
    "claude_code",
    "genai",
    "genai_events",
    "google_adk",
    "genai_legacy",
    "openllmetry",
    "openinference",
    "vercel",
    "pydantic_ai",
    "haystack",
)

CONVENTIONS: tuple[Convention, ...] = tuple(import_module(f"{__name__}.{name}").CONVENTION for name in _MODULE_NAMES)

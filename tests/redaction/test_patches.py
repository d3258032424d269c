import pytest

from wakeline.config import Config, Workspace
from wakeline.core.events import RawEvent, WorkspaceChanged
from wakeline.core.payload import Payload
from wakeline.redaction.redactor import Redactor

HEADER = "diff --git a/f b/f\n--- a/f\n+++ b/f\n@@ -1,2 +1,2 @@\n"


@pytest.mark.parametrize(
    ("hunk", "masked"),
    [
        (
            " - name: DB_PASSWORD\n-  value: tr0ub4dor\n+  value: hunter2hunter2\n",
            " - name: DB_PASSWORD\n-  value: [REDACTED]\n+  value: [REDACTED]\n",
        ),
        ("+password: |\n+  tr0ub4dor\n+  and more\n+port: 1\n", "+password: |\n+  [REDACTED]\n+[REDACTED]\n+port: 1\n"),
        ("-first line\n-second line\n+fine\n", "-[REDACTED]\n-[REDACTED]\n+fine\n"),
        ("-max_tokens = 1\n+max_tokens = 2\n", "-max_tokens = 1\n+max_tokens = 2\n"),
    ],
)
def test_multiline_secret_in_patch_is_masked(hunk, masked):
    raw_event = RawEvent(WorkspaceChanged(1, Payload(HEADER + hunk)), 0)
    patch = (
        Redactor(["first line\nsecond line"]).redact_event(raw_event, Config().build_policy(Workspace())).event.patch
    )
    assert (patch.value, patch.masked) == (HEADER + masked, hunk != masked)

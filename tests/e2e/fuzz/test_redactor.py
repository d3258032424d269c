import json

from hypothesis import given
from hypothesis import strategies as st

from tests.e2e.fuzz.mutation import build_fuzz_settings, draw_splice, edge_texts
from tests.support.secrets import PLANTED_SECRETS
from tests.support.server import PROVIDER_KEY
from wakeline.redaction.redactor import Redactor

REDACTOR = Redactor([PROVIDER_KEY])

planted = st.sampled_from(PLANTED_SECRETS)
fragments = edge_texts | st.sampled_from(
    ["password", "token=", "Bearer ", "\\n", "[REDACTED]", "-----", *"=:\"'`&,;|<>@\r"]
)
noise = st.lists(planted.flatmap(lambda item: draw_splice(item.text, fragments)) | fragments, max_size=3).map("".join)


@build_fuzz_settings(150)
@given(noise, st.lists(st.integers(1, 60), min_size=1, max_size=5))
def test_streamed_masking_matches_whole_text(text, sizes):
    stream, remaining, released = REDACTOR.create_stream_masker(), text, []
    while remaining:
        size = sizes[len(released) % len(sizes)]
        released.append(stream.mask_chunk(remaining[:size]))
        remaining = remaining[size:]
    assert "".join(released) + stream.flush() == REDACTOR.mask_text(text)


@build_fuzz_settings(150)
@given(noise, planted, noise, st.sampled_from([str, json.dumps]))
def test_secret_is_masked_in_any_context(before, item, after, encode):
    # The noise contains corrupted copies of the same secret, which may legitimately remain unmasked.
    before, after = (text.replace(item.secret[len(item.secret) // 2 :][:4], "") for text in (before, after))
    masked = REDACTOR.mask_text(encode(f"{before}\n\n{item.text}\n\n{after}{PROVIDER_KEY}"))
    assert item.secret not in masked and PROVIDER_KEY not in masked

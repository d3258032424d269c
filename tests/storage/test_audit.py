import itertools

import pytest

from wakeline.core.time import DAY, now_ms
from wakeline.storage import audit, retention

pytestmark = pytest.mark.anyio

FILTER_VALUES = {"actor": ["ana", "ben"], "action": ["privileged_read", "user.signed_in"], "owner": ["ana", "cho"]}


def list_entries(db, **filters):
    return db.read(audit.list_entries, 0, now_ms() + DAY, 0, 100, **filters)


async def test_filter_combinations_select_matching_entries(db):
    for actor, action, owner in itertools.product(*FILTER_VALUES.values()):
        await db.write(audit.record_action, actor, action, owner, "target")
    entries = await list_entries(db)
    assert len(entries) == 8

    for values in itertools.product(*([None, *choices] for choices in FILTER_VALUES.values())):
        filters = {name: value for name, value in zip(FILTER_VALUES, values, strict=True) if value}
        expected = [entry for entry in entries if all(getattr(entry, name) == filters[name] for name in filters)]
        assert await list_entries(db, **filters) == expected


async def test_entry_expires_after_400_days(db):
    await db.write(audit.record_action, "ana", "user.signed_in", "ana", "ana")
    for days, expected_count in ((399, 1), (401, 0)):
        await db.write(retention.expire_batch, now_ms() + days * DAY)
        assert len(await list_entries(db)) == expected_count

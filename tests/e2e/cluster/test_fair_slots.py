import contextlib

from tests.runtime.test_fair_queues import get_start_order
from tests.support.cluster import Cluster
from tests.support.server import format_profile, format_table
from wakeline.core.time import now_ms
from wakeline.runtime.dispatch.temporal.backlog import BACKLOG_AGE


def test_worker_slots_rotate_between_users(model, services, tmp_path):
    config = format_profile("test", model) + format_table("temporal", slots=1)
    with contextlib.closing(Cluster(tmp_path, config, services=services, workers=1)) as cluster:
        cluster.start()
        queued_at = {}

        def is_queued(user, id):
            return now_ms() - queued_at.setdefault(id, now_ms()) > 2 * BACKLOG_AGE

        order = get_start_order(model, [cluster.get_user("ana"), cluster.get_user("ben")], is_queued)
    assert order.index("ben") <= 2

"""The record type of each table, and the SQL fragments that several modules share."""

from sqlalchemy import bindparam, func, select

from wakeline.core import records
from wakeline.core.grants import Grant
from wakeline.db import schema
from wakeline.db.database import RecordTable
from wakeline.db.schema import approvals, executions

USERS = RecordTable(schema.users, records.User)
KEYS = RecordTable(schema.keys, records.AccessKey)
SESSIONS = RecordTable(schema.sessions, records.Session)
TURNS = RecordTable(schema.turns, records.TurnEntry)
RUNS = RecordTable(schema.runs, records.Run)
WORKFLOW_DETAILS = RecordTable(schema.workflow_executions, records.WorkflowDetails)
QUEUE = RecordTable(schema.execution_queue, records.QueueEntry)
LEASES = RecordTable(schema.execution_leases, records.Lease)
RETENTION = RecordTable(schema.execution_retention, records.RetentionState)
EXECUTIONS = RecordTable(
    executions, records.Execution, workflow=WORKFLOW_DETAILS, queue=QUEUE, lease=LEASES, retention=RETENTION
)
RESULTS = RecordTable(schema.results, records.ExecutionResult)
APPROVALS = RecordTable(approvals, records.Approval)
GRANTS = RecordTable(schema.grants, Grant)
CATALOG = RecordTable(schema.archives, records.CatalogEntry)
WORKFLOWS = RecordTable(schema.workflows, records.WorkflowVersion)
AUDIT = RecordTable(schema.audit, records.AuditEntry)
OUTBOX = RecordTable(schema.outbox, records.OutboxMessage)

DELETED_SESSION_IDS = select(schema.deleted_sessions.c.session_id)
# A deleted session's turns are removed in batches, and nobody may see those that remain.
IS_VISIBLE = func.coalesce(executions.c.session_id, "").not_in(DELETED_SESSION_IDS)
# The retries and reruns of `root_id`. The second condition selects the partial index.
IS_RETRY_OF_ROOT = (executions.c.root_execution_id == bindparam("root_id")) & executions.c.parent_execution_id.is_not(
    None
)
OPEN_APPROVALS = APPROVALS.select.where(
    approvals.c.execution_id == bindparam("execution_id"), approvals.c.decision.is_(None)
).order_by(approvals.c.requested_at)

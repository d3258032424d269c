import { useQuery } from "@tanstack/react-query";
import { api, readBody } from "../api/client";
import { formatDateTime, formatNumber } from "../lib/format";
import type { TraceProps } from "../trace/feed";
import { Badge, StatusBadge } from "../ui/Badge";
import { Card } from "../ui/Card";
import { CopyableId, PropertyList, Timestamp } from "../ui/PropertyList";
import { QueryResult } from "../ui/States";

const renderId = (value: string | null | undefined) => value && <CopyableId value={value} />;
const renderState = (name: string) => (
  <Badge tone={name === "missing" ? "danger" : name === "expired" ? "warning" : "neutral"}>{name}</Badge>
);

export function DetailsTab({ execution: { executionId, traceId, owner } }: TraceProps) {
  const params = { path: { trace_id: traceId }, query: { owner } };
  const inspection = useQuery({
    queryKey: ["execution", executionId, "inspection"],
    queryFn: () => readBody(api.GET("/v1/agent/chat/inspect/{trace_id}", { params })),
  });
  return (
    <QueryResult query={inspection}>
      {({ terminalEvidence: evidence, retention, policy, archive, agentRun, ...details }) => {
        const renderExpiry = (time: string | null) =>
          retention.pinned ? "Never while pinned" : time && <Timestamp time={time} exact />;
        return (
          <div className="page narrow">
            <div className="cards">
              <Card title="User-facing ids">
                <PropertyList
                  items={{
                    Trace: renderId(details.traceId),
                    Session: renderId(details.sessionId),
                    Conversation: renderId(details.conversationId),
                    Thread: renderId(details.threadId),
                    "Trace key": renderId(details.traceKey),
                  }}
                />
              </Card>
              <Card title="Execution ids">
                <PropertyList
                  items={{
                    Run: renderId(agentRun.runId),
                    Command: renderId(agentRun.commandId),
                    Runner: renderId(agentRun.runnerId),
                    Job: renderId(agentRun.jobName),
                    Archive: renderId(details.archiveRef),
                  }}
                />
              </Card>
              <Card title="Terminal evidence">
                {evidence ? (
                  <PropertyList
                    items={{
                      Status: <StatusBadge status={evidence.status} />,
                      Finished: formatDateTime(evidence.finishedAt),
                      Event: `Number ${evidence.seq} of its run`,
                      Trace: renderId(evidence.traceId),
                      Run: renderId(evidence.runId),
                      Command: renderId(evidence.commandId),
                    }}
                  />
                ) : (
                  <p className="muted">Terminal evidence is written once, when the execution ends.</p>
                )}
              </Card>
              <Card title="Retention and redaction">
                <PropertyList
                  items={{
                    Trace: renderState(details.traceStatus),
                    "Trace expiry": renderExpiry(retention.traceExpiresAt),
                    Archive: archive && renderState(archive.state),
                    "Archive expiry": archive && renderExpiry(archive.expiresAt),
                    Redaction: `${policy.redaction}, version ${policy.version}`,
                    Retention: policy.retention,
                    Checksum: renderId(archive?.checksum),
                  }}
                />
              </Card>
              <Card title="Runtime">
                <PropertyList
                  items={{
                    Owner: details.owner,
                    Workspace: details.workspace,
                    Profile: details.providerProfile,
                    Provider: details.provider,
                    Model: details.model,
                    Events: formatNumber(details.eventCount),
                    Accepted: formatDateTime(details.createdAt),
                    ...Object.fromEntries(
                      details.attempts.map((attempt) => [
                        `Attempt ${attempt.attempt}`,
                        `${formatDateTime(attempt.startedAt)}, on ${attempt.runnerId}`,
                      ]),
                    ),
                  }}
                />
              </Card>
            </div>
          </div>
        );
      }}
    </QueryResult>
  );
}

import { keepPreviousData, useInfiniteQuery } from "@tanstack/react-query";
import { Archive, TimerOff } from "lucide-react";
import { useMemo } from "react";
import { api, hasErrorCode, readBody } from "../api/client";
import type { Execution, Row } from "../api/types";
import { useViewParams } from "../lib/links";
import type { TraceProps } from "../trace/feed";
import { StatusBadge } from "../ui/Badge";
import { Card } from "../ui/Card";
import { CopyableId, PropertyList, Timestamp } from "../ui/PropertyList";
import { resolveOption, SegmentedControl, Select } from "../ui/Select";
import { EmptyState, LoadMoreButton, QueryResult } from "../ui/States";
import { type ArchivedStep, ArchiveStep, Payload, type WithPayload } from "./ArchiveStep";

const MODES = { summary: "Summary", tool_calls: "Tool calls", detail: "Detail" };

/** The response is intended for models, so the OpenAPI document has no schema for it. */
type Projection = WithPayload<"prompt"> & {
  archive_ref: string;
  policy: { version: number; retention: string; redaction: string; expires_at: string };
  terminal_status: string;
  error_code: string | null;
  step_count: number;
  tool_call_count: number;
  tool_names: string[];
  statuses: Record<string, number>;
  next_step: number | null;
  steps?: ArchivedStep[];
};

function ArchiveExpiry({ time, execution: { kind, retryOf, pinned } }: { time: string; execution: Execution }) {
  const timestamp = <Timestamp time={time} exact />;
  // The archive of a reused node belongs to an earlier execution.
  if (kind === "workflow" && retryOf)
    return <span>{timestamp}, unless the execution that ran this node is pinned</span>;
  return pinned ? "Never while pinned" : timestamp;
}

function ArchiveSummary({ archive, execution }: { archive: Projection; execution: Execution }) {
  const outcomes = Object.entries(archive.statuses).map(([status, callCount]) => (
    <StatusBadge key={status} status={status} label={`${callCount} ${status}`} />
  ));
  return (
    <div className="cards">
      <Card title="Summary">
        <PropertyList
          items={{
            Status: <StatusBadge status={archive.terminal_status} />,
            Error: archive.error_code,
            Steps: archive.step_count,
            "Tool calls": archive.tool_call_count && <span className="flex-row wrap">{outcomes}</span>,
            Tools: archive.tool_names.join(", "),
          }}
        />
      </Card>
      <Card title="Policy">
        <PropertyList
          items={{
            Archive: <CopyableId value={archive.archive_ref} />,
            Redaction: `${archive.policy.redaction}, version ${archive.policy.version}`,
            Retention: archive.policy.retention,
            Expires: <ArchiveExpiry time={archive.policy.expires_at} execution={execution} />,
          }}
        />
      </Card>
    </div>
  );
}

type ProjectionProps = { execution: Execution; archiveRef: string; mode: string };

function ArchiveProjection({ execution, archiveRef, mode }: ProjectionProps) {
  const archive = useInfiniteQuery({
    queryKey: ["archive", archiveRef, mode],
    queryFn: ({ pageParam }) => {
      const params = { path: { ref: archiveRef }, query: { mode, from_step: pageParam } };
      return readBody(api.GET("/executions/archives/{ref}", { params })) as Promise<Projection>;
    },
    initialPageParam: 1,
    getNextPageParam: (page) => page.next_step,
    placeholderData: keepPreviousData,
  });
  if (hasErrorCode(archive.error, "archive_expired")) {
    return (
      <EmptyState icon={TimerOff} title="Archive expired">
        <p>The result is still on the Trace tab. To retain an archive for longer, pin its execution.</p>
      </EmptyState>
    );
  }
  return (
    <QueryResult query={archive}>
      {({ pages }) => (
        <>
          <ArchiveSummary archive={pages[0] as Projection} execution={execution} />
          <Payload label="Prompt" name="prompt" record={pages[0] as Projection} />
          {pages
            .flatMap((page) => page.steps ?? [])
            .map((step) => (
              <ArchiveStep key={step.sequence} step={step} />
            ))}
          <LoadMoreButton query={archive} />
        </>
      )}
    </QueryResult>
  );
}

/** Maps archive refs to node ids. After the trace expires, the outputs of top-level nodes still contain their refs. */
function mapArchivesToNodes(rows: Row[], nodes: Execution["nodes"]): Record<string, string> {
  const rowEntries = rows.flatMap((row) => (row.archiveRef ? [[row.archiveRef, row.nodeId ?? row.title]] : []));
  const outputEntries = Object.entries(nodes).flatMap(([id, { type, output }]) =>
    type === "agent" && output ? [[(output as { archive_ref: string }).archive_ref, id]] : [],
  );
  return Object.fromEntries(rowEntries.length ? rowEntries : outputEntries);
}

export function ArchiveTab({ execution, feed }: TraceProps) {
  const [view, updateView] = useViewParams();
  const mode = resolveOption(MODES, view.mode);
  const nodeByArchive = useMemo(() => mapArchivesToNodes(feed.rows, execution.nodes), [feed.rows, execution.nodes]);
  // The `ref` URL parameter can select only an archive of this execution.
  const archiveRef = execution.archiveRef ?? (resolveOption(nodeByArchive, view.ref) as string | undefined);
  if (!archiveRef) {
    return (
      <EmptyState icon={Archive} title="No archive to show">
        <p>An archive is written when a chat turn or an agent node ends. A node's trace row links to its archive.</p>
      </EmptyState>
    );
  }
  return (
    <div className="page narrow stack">
      <div className="flex-row wrap">
        <SegmentedControl label="Mode" options={MODES} value={mode} onChange={(mode) => updateView({ mode })} />
        {!execution.archiveRef && (
          <Select label="Node" options={nodeByArchive} value={archiveRef} onChange={(ref) => updateView({ ref })} />
        )}
      </div>
      <ArchiveProjection key={archiveRef} execution={execution} archiveRef={archiveRef} mode={mode} />
    </div>
  );
}

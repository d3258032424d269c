import { type ComponentType, lazy, Suspense } from "react";
import { Link, Redirect, useSearch } from "wouter";
import { useExecution } from "../api/queries";
import type { Execution } from "../api/types";
import { links, useViewParams } from "../lib/links";
import { DAY_MS } from "../lib/time";
import type { TraceProps } from "../trace/feed";
import { useTraceFeed } from "../trace/feed";
import { Timestamp } from "../ui/PropertyList";
import { resolveOption } from "../ui/Select";
import { Callout, Loading, QueryResult } from "../ui/States";
import { ApprovalList } from "./Approvals";
import { ArchiveTab } from "./ArchiveTab";
import { ChangesTab } from "./ChangesTab";
import { DetailsTab } from "./DetailsTab";
import { ExecutionHeader } from "./ExecutionHeader";
import { LogsTab } from "./LogsTab";
import { TimelineTab } from "./TimelineTab";
import { TracePane } from "./TracePane";

// One day, plus one hour for clock skew between the browser and the server.
const WARNING_MS = DAY_MS + 3_600_000;

/** Warns in the last day of a trace with a lifetime over one day. This includes the grace period after an unpin. */
function ExpiryCallout({ execution: { pinned, finishedAt, retention } }: { execution: Execution }) {
  const expiresAt = retention.traceExpiresAt;
  if (pinned || !finishedAt || !expiresAt) return null;
  const remainingMs = Date.parse(expiresAt) - Date.now();
  const lifetimeMs = Date.parse(expiresAt) - Date.parse(finishedAt);
  if (remainingMs <= 0 || remainingMs > WARNING_MS || lifetimeMs <= DAY_MS) return null;
  return (
    <Callout tone="warning">
      This trace expires <Timestamp time={expiresAt} exact />. Pin it to keep it.
    </Callout>
  );
}

type Tab = { label: string; View: ComponentType<TraceProps>; isVisible?: (execution: Execution) => unknown };

const TABS: Record<string, Tab> = {
  trace: { label: "Trace", View: TracePane },
  graph: {
    label: "Graph",
    View: lazy(() => import("../workflows/GraphTab")),
    isVisible: ({ kind }) => kind === "workflow",
  },
  changes: { label: "Changes", View: ChangesTab, isVisible: ({ changes }) => changes?.length },
  timeline: { label: "Timeline", View: TimelineTab },
  logs: { label: "Logs", View: LogsTab },
  archive: { label: "Archive", View: ArchiveTab, isVisible: ({ kind }) => kind !== "otlp" },
  details: { label: "Details", View: DetailsTab },
};

function ExecutionView({ execution, feed }: TraceProps) {
  const [view] = useViewParams();
  const tabs = Object.entries(TABS).filter(([, { isVisible }]) => !isVisible || isVisible(execution));
  const currentTab = resolveOption(Object.fromEntries(tabs), view.tab);
  const { View } = TABS[currentTab] as Tab;
  return (
    <>
      <ExecutionHeader execution={execution} />
      <div className="callouts pending-approvals">
        <ApprovalList execution={execution} />
        <ExpiryCallout execution={execution} />
      </div>
      <nav className="tabs" aria-label="Views">
        {tabs.map(([tab, { label }]) => (
          <Link
            key={tab}
            href={links.execution(execution.executionId, { tab })}
            aria-current={tab === currentTab ? "page" : undefined}
            replace
          >
            {label}
          </Link>
        ))}
      </nav>
      <Suspense fallback={<Loading />}>
        <View execution={execution} feed={feed} />
      </Suspense>
    </>
  );
}

/** `id` may be a traceId. That is unique only per owner, so the page redirects to the executionId. */
export function ExecutionPage({ id }: { id: string }) {
  const search = useSearch();
  const executionQuery = useExecution(id);
  const feed = useTraceFeed(id, executionQuery.data);
  return (
    <QueryResult query={executionQuery}>
      {(execution) =>
        execution.executionId === id ? (
          <ExecutionView execution={execution} feed={feed} />
        ) : (
          <Redirect to={`${links.execution(execution.executionId)}?${search}`} replace />
        )
      }
    </QueryResult>
  );
}

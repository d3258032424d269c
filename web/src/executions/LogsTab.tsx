import { keepPreviousData, useQuery } from "@tanstack/react-query";
import { ScrollText } from "lucide-react";
import { useState } from "react";
import { api, readBody } from "../api/client";
import type { LogLine, Tone } from "../api/types";
import { formatTime } from "../lib/format";
import { useViewParams } from "../lib/links";
import type { TraceProps } from "../trace/feed";
import { TraceLossCallout } from "../trace/TraceStatus";
import { Pager } from "../ui/Pager";
import { resolveOption, SegmentedControl } from "../ui/Select";
import { EmptyState, QueryResult } from "../ui/States";

const PAGE_SIZE = 500;
const LEVELS = { DEBUG: "All", INFO: "Info", WARN: "Warnings", ERROR: "Errors" };
const TONES: Record<LogLine["level"], Tone> = { DEBUG: "neutral", INFO: "active", WARN: "warning", ERROR: "danger" };

export function LogsTab({ execution }: TraceProps) {
  const id = execution.executionId;
  const [view, updateView] = useViewParams();
  const [offset, setOffset] = useState(0);
  const level = resolveOption(LEVELS, view.level);
  const query = { level, offset, limit: PAGE_SIZE };
  const logs = useQuery({
    queryKey: ["execution", id, "logs", query],
    queryFn: () => readBody(api.GET("/executions/{id}/logs", { params: { path: { id }, query } })),
    placeholderData: keepPreviousData,
  });
  const selectLevel = (level: string) => {
    updateView({ level });
    setOffset(0);
  };
  return (
    <div className="page stack">
      <div className="flex-row wrap justify-between">
        <SegmentedControl label="Lowest level" options={LEVELS} value={level} onChange={selectLevel} />
        <Pager offset={offset} pageSize={PAGE_SIZE} total={logs.data?.total ?? 0} onChange={setOffset} />
      </div>
      <QueryResult query={logs}>
        {({ items, traceStatus }) => (
          <>
            <TraceLossCallout execution={execution} status={traceStatus} />
            {items.length === 0 && traceStatus !== "expired" && (
              <EmptyState icon={ScrollText} title="No lines at this level">
                <p>Choose a lower level to see more.</p>
              </EmptyState>
            )}
            <ol className="logs" aria-label="Log lines">
              {items.map((line) => (
                <li key={line.seq} data-tone={TONES[line.level]}>
                  <time dateTime={line.time}>{formatTime(line.time)}</time>
                  <b className="tone-color">{line.level}</b>
                  <span className="pre-wrap">
                    {line.nodeId && <span className="muted">{line.nodeId} </span>}
                    {line.message}
                  </span>
                </li>
              ))}
            </ol>
          </>
        )}
      </QueryResult>
    </div>
  );
}

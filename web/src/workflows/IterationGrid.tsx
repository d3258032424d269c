import { keepPreviousData, useQuery } from "@tanstack/react-query";
import { useState } from "react";
import { useLocation } from "wouter";
import { api, readBody } from "../api/client";
import { useIsOwner } from "../api/queries";
import type { Execution, Iteration } from "../api/types";
import { ConfirmedRerunButton } from "../executions/RetryButtons";
import { links } from "../lib/links";
import { TraceLossCallout } from "../trace/TraceStatus";
import { getStatusTone } from "../ui/Badge";
import { Pager } from "../ui/Pager";
import { SegmentedControl } from "../ui/Select";
import { QueryResult } from "../ui/States";

const PAGE_SIZE = 200;
const STATUSES = { "": "All", failed: "Failed", running: "Running", completed: "Completed" };

type LoopProps = { execution: Execution; loop: string };

export function RerunButton({
  execution,
  loop,
  index,
  isCompleted,
}: LoopProps & { index: number; isCompleted?: boolean }) {
  const [, navigate] = useLocation();
  if (!useIsOwner(execution)) return null;
  const params = { path: { id: execution.executionId, cid: loop, index } };
  const send = (body: { traceId: string; confirmUnknown: boolean }) =>
    readBody(api.POST("/executions/{id}/containers/{cid}/iterations/{index}/rerun", { params, body }));
  return (
    <ConfirmedRerunButton
      aria-label={`Rerun iteration ${index}`}
      send={send}
      isCompleted={isCompleted}
      onAccepted={(id) => navigate(links.execution(id))}
    >
      Rerun
    </ConfirmedRerunButton>
  );
}

function FailedIterationList({ items, ...loopProps }: LoopProps & { items: Iteration[] }) {
  const failed = items.filter((iteration) => iteration.error);
  if (failed.length === 0) return null;
  return (
    <ul className="failures" aria-label="Failed iterations">
      {failed.map(({ index, item, error }) => (
        <li key={index} className="flex-row">
          <span className="cell" data-tone="danger">
            {index}
          </span>
          <span className="grow">
            <span className="truncate">{typeof item === "string" ? item : JSON.stringify(item)}</span>
            <span className="muted small truncate" title={error?.message}>
              {error?.code}: {error?.message}
            </span>
          </span>
          <RerunButton {...loopProps} index={index} />
        </li>
      ))}
    </ul>
  );
}

type Props = LoopProps & { selectedIndex: number | undefined; onSelect: (index: number | undefined) => void };

export function IterationGrid({ execution, loop, selectedIndex, onSelect }: Props) {
  const id = execution.executionId;
  const [{ status, offset }, setPage] = useState({
    status: "" as keyof typeof STATUSES,
    offset: Math.floor((selectedIndex ?? 0) / PAGE_SIZE) * PAGE_SIZE,
  });
  const query = { status: status || null, offset, limit: PAGE_SIZE };
  const iterations = useQuery({
    queryKey: ["execution", id, "iterations", loop, query],
    queryFn: () =>
      readBody(api.GET("/executions/{id}/containers/{cid}/iterations", { params: { path: { id, cid: loop }, query } })),
    placeholderData: keepPreviousData,
  });
  return (
    <>
      <div className="flex-row wrap justify-between">
        <SegmentedControl
          label="Status"
          options={STATUSES}
          value={status}
          onChange={(status) => setPage({ status, offset: 0 })}
        />
        <Pager
          offset={offset}
          pageSize={PAGE_SIZE}
          total={iterations.data?.total ?? 0}
          onChange={(offset) => setPage({ status, offset })}
        />
      </div>
      <QueryResult query={iterations}>
        {({ items, traceStatus }) => (
          <>
            <TraceLossCallout execution={execution} status={traceStatus} />
            {items.length === 0 && traceStatus !== "expired" && (
              <p className="muted">No iteration {status ? `is ${status}` : "has started"}.</p>
            )}
            <fieldset className="iteration-grid" aria-label="Iterations">
              {items.map(({ index, status }) => (
                <button
                  key={index}
                  type="button"
                  className="cell"
                  data-tone={getStatusTone(status)}
                  aria-label={`Iteration ${index}, ${status}`}
                  title={status}
                  aria-pressed={index === selectedIndex}
                  onClick={() => onSelect(index === selectedIndex ? undefined : index)}
                >
                  {index}
                </button>
              ))}
            </fieldset>
            {selectedIndex === undefined && <FailedIterationList execution={execution} loop={loop} items={items} />}
          </>
        )}
      </QueryResult>
    </>
  );
}

import { keepPreviousData, useInfiniteQuery } from "@tanstack/react-query";
import { Activity, X } from "lucide-react";
import { Link } from "wouter";
import { api, readBody } from "../api/client";
import { buildOffsetPagination, POLL_INTERVAL_MS, useCurrentUser } from "../api/queries";
import type { ExecutionInfo, Status } from "../api/types";
import { links, useViewParams } from "../lib/links";
import { getPeriodStart, PERIODS } from "../lib/time";
import { Button } from "../ui/Button";
import { PageHeader } from "../ui/PageHeader";
import { SearchBox } from "../ui/SearchBox";
import { resolveOption, SegmentedControl, Select } from "../ui/Select";
import { EmptyState, LoadMoreButton, QueryResult } from "../ui/States";
import { ExecutionTable } from "./ExecutionTable";

const LISTS = { "": "All", active: "Active", history: "History" };
const OWNERS = { "": "Mine", all: "All users" };
const STATUSES: Record<Status | "partial" | "", string> = {
  "": "Any status",
  accepted: "Queued",
  running: "Running",
  paused: "Paused",
  completed: "Completed",
  partial: "With failed iterations",
  failed: "Failed",
  canceled: "Canceled",
  blocked: "Blocked",
};
const ID_FILTERS = { sessionId: "Session", workflowId: "Workflow" };

export function ExecutionsPage() {
  const me = useCurrentUser();
  const [view, updateView] = useViewParams();
  const list = resolveOption(LISTS, view.list);
  const status = resolveOption(STATUSES, view.status);
  const period = resolveOption(PERIODS, view.period);
  const showAllOwners = me.admin && view.owner === "all";
  const filters = {
    q: view.q,
    status: status && status !== "partial" ? status : null,
    hasFailedIterations: status === "partial" || null,
    sessionId: view.sessionId,
    workflowId: view.workflowId,
    owner: showAllOwners ? null : me.name,
  };
  const executions = useInfiniteQuery({
    queryKey: ["executions", list, period, filters],
    queryFn: ({ pageParam }) => {
      const params = { query: { ...filters, since: getPeriodStart(period), offset: pageParam } };
      return readBody(api.GET(list ? `/executions/${list}` : "/executions", { params }));
    },
    ...buildOffsetPagination((execution: ExecutionInfo) => execution.executionId),
    placeholderData: keepPreviousData,
    // Each read of other users' records is audited, so polling would flood the audit log.
    refetchInterval: showAllOwners || view.q ? false : POLL_INTERVAL_MS,
  });
  const isFiltered = view.q || list || status || period || view.sessionId || view.workflowId;

  return (
    <>
      <PageHeader title="Executions" />
      <div className="toolbar flex-row wrap">
        <SearchBox label="Search" placeholder="Search the traces…" value={view.q} onChange={(q) => updateView({ q })} />
        <SegmentedControl label="List" options={LISTS} value={list} onChange={(list) => updateView({ list })} />
        <Select label="Status" options={STATUSES} value={status} onChange={(status) => updateView({ status })} />
        <Select label="Period" options={PERIODS} value={period} onChange={(period) => updateView({ period })} />
        {me.admin && (
          <Select
            label="Owner"
            options={OWNERS}
            value={showAllOwners ? "all" : ""}
            onChange={(owner) => updateView({ owner })}
          />
        )}
        {Object.entries(ID_FILTERS).map(
          ([name, label]) =>
            view[name] && (
              <Button key={name} icon={X} title="Remove this filter" onClick={() => updateView({ [name]: null })}>
                {label} <code className="truncate">{view[name]}</code>
              </Button>
            ),
        )}
      </div>
      <div className="scroll">
        <QueryResult query={executions}>
          {(items) =>
            items.length > 0 ? (
              <ExecutionTable items={items} showOwner={showAllOwners} />
            ) : isFiltered ? (
              <EmptyState icon={Activity} title="No matching executions">
                <Link href={links.executions({ owner: view.owner })}>Clear the filters</Link>
              </EmptyState>
            ) : (
              <EmptyState icon={Activity} title="No executions yet">
                <p>
                  Each turn and each workflow run is listed here. <Link href="/chat">Start a chat</Link>, or{" "}
                  <Link href="/workflows">run a workflow</Link>.
                </p>
              </EmptyState>
            )
          }
        </QueryResult>
        <LoadMoreButton query={executions} />
      </div>
    </>
  );
}

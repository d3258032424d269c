import { keepPreviousData, useInfiniteQuery } from "@tanstack/react-query";
import { ScrollText } from "lucide-react";
import { Link } from "wouter";
import { api, readBody } from "../api/client";
import type { paths } from "../api/schema";
import type { AuditEntry } from "../api/types";
import { formatDateTime } from "../lib/format";
import { links, useViewParams } from "../lib/links";
import { getPeriodStart, PERIODS } from "../lib/time";
import { PageHeader } from "../ui/PageHeader";
import { SearchBox } from "../ui/SearchBox";
import { resolveOption, Select } from "../ui/Select";
import { EmptyState, LoadMoreButton, QueryResult } from "../ui/States";

type AuditQuery = NonNullable<paths["/audit"]["get"]["parameters"]["query"]>;

const ACTIONS: Record<NonNullable<AuditQuery["action"]> | "", string> = {
  "": "Any action",
  "approval.approved": "Requests approved",
  "approval.rejected": "Requests rejected",
  "grant.created": "Grants created",
  "grant.revoked": "Grants revoked",
  privileged_read: "Privileged reads",
  "execution.pinned": "Pins",
  "execution.unpinned": "Pins removed",
  "execution.deleted": "Executions deleted",
  "session.deleted": "Sessions deleted",
  "workflow.deleted": "Workflows deleted",
  "key.issued": "Keys issued",
  "key.rotated": "Keys rotated",
  "link.issued": "Sign-in links issued",
  "user.added": "Users added",
  "user.signed_in": "Sign-ins",
  "user.removed": "Users removed",
  "user.erased": "Users erased",
};

function AuditRow({ time, actor, action, owner, target }: AuditEntry) {
  const executionId =
    /^(approval\.|privileged_read|execution\.(un)?pinned)/.test(action) && /^cmd_\w+/.exec(target)?.[0];
  return (
    <tr>
      <td>
        <time dateTime={time}>{formatDateTime(time)}</time>
      </td>
      <td>{actor}</td>
      <td>{action}</td>
      <td>{owner}</td>
      <td>
        <code>{executionId ? <Link href={links.execution(executionId)}>{target}</Link> : target}</code>
      </td>
    </tr>
  );
}

export default function AuditPage() {
  const [view, updateView] = useViewParams();
  const action = resolveOption(ACTIONS, view.action);
  const period = resolveOption(PERIODS, view.period);
  const filters = { actor: view.actor, action: action || null };
  const log = useInfiniteQuery({
    queryKey: ["audit", period, filters],
    queryFn: ({ pageParam }) =>
      readBody(api.GET("/audit", { params: { query: { ...filters, since: getPeriodStart(period), ...pageParam } } })),
    initialPageParam: {} as AuditQuery,
    // Later pages are bounded by the first page's newest entry, so that new entries do not shift their offsets.
    getNextPageParam: ({ nextOffset: offset }, [first]) => {
      const newest = first?.items[0];
      return offset && newest ? { offset, until: new Date(Date.parse(newest.time) + 1).toISOString() } : null;
    },
    select: ({ pages }) => pages.flatMap(({ items }) => items),
    placeholderData: keepPreviousData,
  });
  return (
    <>
      <PageHeader title="Audit log" />
      <div className="toolbar flex-row wrap">
        <SearchBox label="Actor" placeholder="Actor…" value={view.actor} onChange={(actor) => updateView({ actor })} />
        <Select label="Action" options={ACTIONS} value={action} onChange={(action) => updateView({ action })} />
        <Select label="Period" options={PERIODS} value={period} onChange={(period) => updateView({ period })} />
      </div>
      {/* biome-ignore lint/a11y/noNoninteractiveTabindex: needed for keyboard scrolling if it has no link. */}
      <div className="scroll" tabIndex={0}>
        <QueryResult query={log}>
          {(entries) =>
            entries.length === 0 ? (
              <EmptyState icon={ScrollText} title="No matching entries">
                <Link href="/audit">Clear the filters</Link>
              </EmptyState>
            ) : (
              <table className="table audit">
                <thead>
                  <tr>
                    <th>Time</th>
                    <th>Actor</th>
                    <th>Action</th>
                    <th>Owner</th>
                    <th>Target</th>
                  </tr>
                </thead>
                <tbody>
                  {entries.map((entry, index) => (
                    <AuditRow key={index} {...entry} />
                  ))}
                </tbody>
              </table>
            )
          }
        </QueryResult>
        <LoadMoreButton query={log} />
      </div>
    </>
  );
}

import { useQuery } from "@tanstack/react-query";
import { Inbox } from "lucide-react";
import { Link } from "wouter";
import { inboxQuery } from "../api/queries";
import { ApprovalCard } from "../executions/Approvals";
import { links } from "../lib/links";
import { PageHeader } from "../ui/PageHeader";
import { Timestamp } from "../ui/PropertyList";
import { EmptyState, QueryResult } from "../ui/States";

export function InboxPage() {
  return (
    <>
      <PageHeader title="Inbox" />
      <div className="page narrow">
        <QueryResult query={useQuery(inboxQuery)}>
          {({ items, nextOffset }) =>
            items.length === 0 ? (
              <EmptyState icon={Inbox} title="No pending approvals">
                <p>When one of your turns or workflows needs an approval, it is listed here.</p>
              </EmptyState>
            ) : (
              <div className="inbox">
                {items.map((request) => (
                  <div key={request.requestId} className="stack">
                    <div className="flex-row">
                      <Link className="truncate" href={links.execution(request.executionId)}>
                        {request.preview || request.traceId}
                      </Link>
                      <span className="muted small">
                        <Timestamp time={request.requestedAt} />
                      </span>
                    </div>
                    <ApprovalCard executionId={request.executionId} request={request} />
                  </div>
                ))}
                {nextOffset !== null && (
                  <p className="muted">Only the oldest requests are shown. Decide them to see more.</p>
                )}
              </div>
            )
          }
        </QueryResult>
      </div>
    </>
  );
}

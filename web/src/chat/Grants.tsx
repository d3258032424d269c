import { useInfiniteQuery, useMutation } from "@tanstack/react-query";
import { ShieldCheck } from "lucide-react";
import { useId, useState } from "react";
import { Link } from "wouter";
import { api, readBody } from "../api/client";
import { buildOffsetPagination, refreshQueries } from "../api/queries";
import type { Grant } from "../api/types";
import { CallArguments } from "../executions/Approvals";
import { escapeInvisible } from "../lib/format";
import { links } from "../lib/links";
import { Button } from "../ui/Button";
import { showModal } from "../ui/Dialog";
import { Timestamp } from "../ui/PropertyList";
import { ApiErrorMessage, LoadMoreButton, QueryResult } from "../ui/States";

function GrantItem({ grant, onRevoke }: { grant: Grant; onRevoke: () => void }) {
  const description = escapeInvisible(grant.scope.description);
  return (
    <section className="stack" aria-label={description}>
      <div className="flex-row">
        <div className="grow">
          <strong>{description}</strong>
          <div className="muted small">
            <Link href={links.execution(grant.executionId)}>{grant.grantId}</Link> · {grant.grantedBy} ·{" "}
            <Timestamp time={grant.createdAt} />
          </div>
        </div>
        <Button onClick={onRevoke}>Revoke</Button>
      </div>
      {grant.scope.kind !== "tool" && <CallArguments value={grant.scope.arguments} />}
    </section>
  );
}

function GrantsDialog({ sessionId, onClose }: { sessionId: string; onClose: () => void }) {
  const headingId = useId();
  const grants = useInfiniteQuery({
    queryKey: ["grants", sessionId],
    queryFn: ({ pageParam: offset }) =>
      readBody(
        api.GET("/v1/agent/sessions/{session_id}/grants", {
          params: { path: { session_id: sessionId }, query: { offset } },
        }),
      ),
    ...buildOffsetPagination((grant: Grant) => grant.grantId),
    gcTime: 0,
  });
  const revoke = useMutation({
    mutationFn: (grantId: string) =>
      api.DELETE("/v1/agent/sessions/{session_id}/grants/{grant_id}", {
        params: { path: { session_id: sessionId, grant_id: grantId } },
      }),
    onSettled: () => refreshQueries("grants", sessionId),
  });
  return (
    <dialog ref={showModal} onClose={onClose} aria-labelledby={headingId}>
      <div className="stack">
        <h2 id={headingId}>Approved for this session</h2>
        <ApiErrorMessage error={revoke.error} />
        <QueryResult query={grants}>
          {(items) =>
            items.length === 0 ? (
              <p className="muted">This session has no grants. “Approve for this session” creates one.</p>
            ) : (
              items.map((grant) => (
                <GrantItem key={grant.grantId} grant={grant} onRevoke={() => revoke.mutate(grant.grantId)} />
              ))
            )
          }
        </QueryResult>
        <LoadMoreButton query={grants} />
        <form method="dialog" className="flex-row justify-end">
          <Button type="submit">Close</Button>
        </form>
      </div>
    </dialog>
  );
}

/** Opens a dialog that lists and revokes the session's grants. */
export function GrantsButton({ sessionId }: { sessionId: string }) {
  const [isOpen, setOpen] = useState(false);
  return (
    <>
      <Button icon={ShieldCheck} variant="quiet" aria-label="Grants" onClick={() => setOpen(true)}>
        <span className="wide-label">Grants</span>
      </Button>
      {isOpen && <GrantsDialog sessionId={sessionId} onClose={() => setOpen(false)} />}
    </>
  );
}

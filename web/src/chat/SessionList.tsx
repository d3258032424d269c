import { useInfiniteQuery } from "@tanstack/react-query";
import { Plus } from "lucide-react";
import { Link } from "wouter";
import { api, readBody } from "../api/client";
import { buildOffsetPagination, useCurrentUser } from "../api/queries";
import type { SessionInfo } from "../api/types";
import { formatCount } from "../lib/format";
import { links } from "../lib/links";
import { Timestamp } from "../ui/PropertyList";
import { LoadMoreButton, QueryResult } from "../ui/States";
import { getSessionTitle } from "./sessions";

export function SessionList({ currentSessionId }: { currentSessionId: string | undefined }) {
  const owner = useCurrentUser().name;
  const sessions = useInfiniteQuery({
    queryKey: ["sessions"],
    queryFn: ({ pageParam }) =>
      readBody(api.GET("/v1/agent/sessions", { params: { query: { owner, offset: pageParam, limit: 50 } } })),
    ...buildOffsetPagination((session: SessionInfo) => session.sessionId),
  });
  return (
    <nav className="sessions" aria-label="Sessions">
      <div className="sessions-header flex-row">
        <strong className="grow">Sessions</strong>
        <Link className="button" href="/chat">
          <Plus /> New
        </Link>
      </div>
      <div className="scroll">
        <QueryResult query={sessions}>
          {(items) =>
            items.length === 0 ? (
              <p className="muted small hint">No sessions yet. Send a message to start one.</p>
            ) : (
              items.map((session) => (
                <Link
                  key={session.sessionId}
                  href={links.session(session.sessionId)}
                  aria-current={session.sessionId === currentSessionId ? "page" : undefined}
                >
                  <span className="truncate" dir="auto">
                    {getSessionTitle(session)}
                  </span>
                  <span className="muted small truncate">
                    {session.providerProfile} · {formatCount(session.turnCount, "turn")} ·{" "}
                    <Timestamp time={session.updatedAt} />
                  </span>
                </Link>
              ))
            )
          }
        </QueryResult>
        <LoadMoreButton query={sessions} />
      </div>
    </nav>
  );
}

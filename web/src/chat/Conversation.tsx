import { keepPreviousData, useQuery } from "@tanstack/react-query";
import { Activity } from "lucide-react";
import { useRef } from "react";
import { Link, useLocation } from "wouter";
import { api, readBody } from "../api/client";
import { POLL_INTERVAL_MS, refreshQueries, useCurrentUser, useIsOwner } from "../api/queries";
import type { SessionInfo } from "../api/types";
import { links } from "../lib/links";
import { useStickToBottom } from "../lib/scroll";
import { DeleteButton } from "../ui/Dialog";
import { PageHeader } from "../ui/PageHeader";
import { Callout, QueryResult } from "../ui/States";
import { Composer } from "./Composer";
import { GrantsButton } from "./Grants";
import { buildSessionParams, fetchPrompts, getSessionTitle, sendTurn } from "./sessions";
import { Turn } from "./Turn";

function ConversationView({ session }: { session: SessionInfo }) {
  const { sessionId, turnCount } = session;
  const [, navigate] = useLocation();
  const isOwner = useIsOwner(session);
  const executionsLink = links.executions({ sessionId, owner: isOwner ? null : "all" });
  const scroller = useRef<HTMLDivElement>(null);
  useStickToBottom(scroller);
  const prompts = useQuery({
    queryKey: ["prompts", sessionId, turnCount],
    queryFn: () => fetchPrompts(sessionId),
    placeholderData: keepPreviousData,
    gcTime: 0,
  });

  const sendMessage = async (message: string, traceId: string) => {
    await sendTurn(session, message, traceId);
    scroller.current?.scrollTo({ top: scroller.current.scrollHeight });
  };
  const deleteSession = async () => {
    await api.DELETE("/v1/agent/sessions/{session_id}", buildSessionParams(sessionId));
    navigate("/chat", { replace: true });
    await refreshQueries("sessions");
  };
  return (
    <>
      <PageHeader title={getSessionTitle(session)} parent={["Chat", "/chat"]}>
        <Link className="button" data-variant="quiet" href={executionsLink}>
          <Activity /> <span className="wide-label">Executions</span>
        </Link>
        <GrantsButton sessionId={sessionId} />
        <DeleteButton noun="session" action={deleteSession}>
          Its turns, traces, archives and private directory will be deleted permanently.
        </DeleteButton>
      </PageHeader>
      <div className="scroll" ref={scroller}>
        <div className="column turns">
          <QueryResult query={prompts}>
            {(items) => items.map((prompt) => <Turn key={prompt.traceId} prompt={prompt} />)}
          </QueryResult>
        </div>
      </div>
      <div className="column composer-bar">
        {isOwner ? (
          <Composer draftKey={sessionId} onSend={sendMessage}>
            <span className="muted small">
              Profile {session.providerProfile} · workspace {session.workspace}
            </span>
          </Composer>
        ) : (
          <Callout>Only {session.owner}, the owner of this session, can send messages in it.</Callout>
        )}
      </div>
    </>
  );
}

export function Conversation({ sessionId }: { sessionId: string }) {
  const me = useCurrentUser();
  const session = useQuery({
    queryKey: ["session", sessionId],
    queryFn: async () =>
      (await readBody(api.GET("/v1/agent/sessions/{session_id}", buildSessionParams(sessionId)))).session,
    // The owner can also send turns from the CLI.
    refetchInterval: ({ state }) => state.data?.owner === me.name && POLL_INTERVAL_MS,
  });
  return <QueryResult query={session}>{(loadedSession) => <ConversationView session={loadedSession} />}</QueryResult>;
}

import { api, readBody } from "../api/client";
import { refreshQueries } from "../api/queries";
import type { ChatMessage, SessionInfo } from "../api/types";

export const buildSessionParams = (id: string) => ({ params: { path: { session_id: id } } });

export const getSessionTitle = ({ title, preview }: SessionInfo) => title || preview?.text || "Untitled session";

export const refreshSession = (id: string) => Promise.all([refreshQueries("session", id), refreshQueries("sessions")]);

/** Sends all of the session's ids, so that the server rejects the turn if any of them does not match. */
export async function sendTurn(session: SessionInfo, message: string, traceId: string) {
  const { sessionId, conversationId, threadId, providerProfile } = session;
  await api.POST("/v1/agent/chat", {
    body: { message, traceId, sessionId, conversationId, threadId, providerProfile },
  });
  await refreshSession(sessionId);
}

export async function fetchPrompts(sessionId: string): Promise<ChatMessage[]> {
  const prompts: ChatMessage[] = [];
  for (let afterTurn: number | null = 0; afterTurn !== null; ) {
    const query: { afterTurn: number } = { afterTurn };
    const page = await readBody(
      api.GET("/v1/agent/sessions/{session_id}/messages", {
        params: { ...buildSessionParams(sessionId).params, query },
      }),
    );
    prompts.push(...page.items.filter((message) => message.role === "user"));
    afterTurn = page.nextAfterTurn;
  }
  return prompts;
}

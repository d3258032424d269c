import { Conversation } from "./Conversation";
import { NewSession } from "./NewSession";
import { SessionList } from "./SessionList";

export function ChatPage({ sessionId }: { sessionId: string | undefined }) {
  return (
    <div className="chat" data-open={Boolean(sessionId)}>
      <SessionList currentSessionId={sessionId} />
      <div className="pane">{sessionId ? <Conversation key={sessionId} sessionId={sessionId} /> : <NewSession />}</div>
    </div>
  );
}

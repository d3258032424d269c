import type { TraceProps } from "../trace/feed";
import { CodeBlock } from "../ui/CodeBlock";
import { Markdown } from "../ui/Markdown";
import { ExecutionError } from "../ui/States";
import { getAnswer } from "./summary";

const MAX_VISIBLE_STREAMS = 8;

/** Shows the result of a finished execution, or the streamed text of a running one. */
export function Answer({ execution, feed }: TraceProps) {
  if (!execution.terminalEvidence) {
    return feed.streamedTexts.slice(0, MAX_VISIBLE_STREAMS).map(([node, text]) => (
      <div key={node} className="streaming" aria-busy>
        {node && <code className="muted">{node}</code>}
        <Markdown text={text} />
      </div>
    ));
  }
  const answer = getAnswer(execution);
  return (
    <>
      <ExecutionError error={execution.error} />
      {answer !== null ? (
        <div className="answer">
          {answer ? <Markdown text={answer} /> : <p className="muted">The answer is empty.</p>}
        </div>
      ) : (
        execution.outputs && <CodeBlock label="Outputs" value={execution.outputs} />
      )}
    </>
  );
}

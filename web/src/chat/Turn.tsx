import { ArrowUpRight, ChevronRight, FileDiff } from "lucide-react";
import { memo, useRef } from "react";
import { Link } from "wouter";
import { useExecution } from "../api/queries";
import type { ChatMessage, Execution } from "../api/types";
import { Answer } from "../executions/Answer";
import { ApprovalList } from "../executions/Approvals";
import { ExecutionControls } from "../executions/ExecutionControls";
import { formatTokenUsage, getAnswer } from "../executions/summary";
import { formatCount, formatDuration, formatUsd } from "../lib/format";
import { links } from "../lib/links";
import { useHasBeenVisible } from "../lib/scroll";
import { useTraceFeed } from "../trace/feed";
import { InlineRows } from "../trace/RowList";
import { FeedErrors, formatRowCount } from "../trace/TraceStatus";
import { ExecutionStatus } from "../ui/Badge";
import { CopyButton } from "../ui/Button";
import { Callout, Loading, QueryResult } from "../ui/States";
import { refreshSession } from "./sessions";

function TurnResponse({ execution }: { execution: Execution }) {
  const { executionId, sessionId, finishedAt, durationMs, changes } = execution;
  const cost = execution.traceSummary?.usage.costUsd;
  const feed = useTraceFeed(executionId, execution);
  const answer = getAnswer(execution);
  const statistics = [finishedAt && formatDuration(durationMs), formatTokenUsage(execution), cost && formatUsd(cost)];
  const onRetried = () => sessionId && refreshSession(sessionId);
  return (
    <>
      <FeedErrors execution={execution} feed={feed} />
      {!feed.status && !feed.error && <Loading />}
      {feed.rows.length > 0 && (
        <details className="inline-trace" open>
          <summary className="flex-row">
            <ChevronRight /> <strong>Trace</strong> <span className="muted truncate">{formatRowCount(feed)}</span>
          </summary>
          <InlineRows executionId={executionId} rows={feed.rows} follow={feed.status === "live"} />
        </details>
      )}
      <ApprovalList execution={execution} />
      <Answer execution={execution} feed={feed} />
      <footer className="flex-row wrap">
        <ExecutionStatus execution={execution} />
        <span className="muted small grow">{statistics.filter(Boolean).join(" · ")}</span>
        {changes?.[0] && (
          <Link className="button" data-variant="quiet" href={links.execution(executionId, { tab: "changes" })}>
            <FileDiff /> {formatCount(changes.length, "file")} changed
          </Link>
        )}
        {answer && <CopyButton text={answer} label="Copy the answer" />}
        <ExecutionControls execution={execution} variant="quiet" onRetried={onRetried} />
        <Link className="button" data-variant="quiet" href={links.execution(executionId)}>
          <ArrowUpRight /> <span className="wide-label">Inspect</span>
        </Link>
      </footer>
    </>
  );
}

function LazyTurnResponse({ executionId }: { executionId: string }) {
  // Load a turn only once it is scrolled into view, because a session can be long.
  const container = useRef<HTMLDivElement>(null);
  const execution = useExecution(executionId, useHasBeenVisible(container));
  return (
    <div ref={container} className="stack response">
      <QueryResult query={execution}>{(loadedExecution) => <TurnResponse execution={loadedExecution} />}</QueryResult>
    </div>
  );
}

export const Turn = memo(function Turn({ prompt }: { prompt: ChatMessage }) {
  if (!prompt.executionId) return <Callout>Turn {prompt.turn} was deleted.</Callout>;
  return (
    <article className="stack" aria-label={`Turn ${prompt.turn}`}>
      <p className="prompt pre-wrap" dir="auto">
        {prompt.content}
      </p>
      <LazyTurnResponse executionId={prompt.executionId} />
    </article>
  );
});

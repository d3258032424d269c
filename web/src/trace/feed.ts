import { useEffect, useMemo, useState } from "react";
import { api, computeBackoffMs, isRetryable, readBody } from "../api/client";
import { refreshQueries } from "../api/queries";
import type { EventFrame, Execution, Frame, Trace } from "../api/types";
import { sleep, throttle } from "../lib/time";
import { RowTree, type TreeRow } from "./tree";

const isTerminalFrame = ({ type }: Frame) =>
  ["EXECUTION_COMPLETE", "EXECUTION_FAILED", "EXECUTION_CANCELLED", "ERROR"].includes(type);

/** Calls `onFrame` for each frame after `afterSeq`. Resolves on a terminal frame, a disconnect or an abort. */
function streamFrames(executionId: string, afterSeq: number, signal: AbortSignal, onFrame: (frame: Frame) => void) {
  return new Promise<void>((resolve) => {
    if (signal.aborted) return resolve();
    const socket = new WebSocket(`${location.origin.replace(/^http/, "ws")}/ws/executions`);
    const stop = () => {
      signal.removeEventListener("abort", stop);
      removeEventListener("offline", stop);
      socket.close();
      resolve();
    };
    signal.addEventListener("abort", stop);
    // A socket can take minutes to detect that the network is down.
    addEventListener("offline", stop);
    socket.onclose = stop;
    socket.onopen = () =>
      socket.send(JSON.stringify({ type: "SUBSCRIBE", scope: { type: "execution", executionId }, afterSeq }));
    socket.onmessage = (message) => {
      const frame: Frame = JSON.parse(message.data);
      onFrame(frame);
      if (isTerminalFrame(frame)) stop();
    };
  });
}

/**
 * `streamedTexts` has the text that each model is streaming, by node ("" for a chat turn). It is never the answer.
 * `allRows` also includes the rows that only the timeline lists.
 */
export type TraceFeed = {
  rows: TreeRow[];
  allRows: TreeRow[];
  streamedTexts: [node: string, text: string][];
  status: Trace["traceStatus"] | null;
  noiseEventCount: number;
  cursor: number;
  caughtUp: boolean;
  error: Error | null;
};

export type TraceProps = { execution: Execution; feed: TraceFeed };

const EMPTY_FEED: TraceFeed = {
  rows: [],
  allRows: [],
  streamedTexts: [],
  status: null,
  noiseEventCount: 0,
  cursor: 0,
  caughtUp: false,
  error: null,
};

// A small first page renders quickly.
const FIRST_PAGE_SIZE = 100;
const PAGE_SIZE = 2000;
const FIRST_RENDER_DELAY_MS = 100;
const RENDER_INTERVAL_MS = 40;

/** Reads a trace by HTTP pages, then by WebSocket frames. One cursor prevents gaps and duplicates on a reconnect. */
class TraceSubscription {
  private feed = { ...EMPTY_FEED };
  private tree = new RowTree();
  private unlistedRowIds = new Set<string>();
  private textByNode = new Map<string, string>();
  private endedStreams = new Set<string>();

  constructor(
    private executionId: string,
    private signal: AbortSignal,
    private onUpdate: (feed: TraceFeed) => void,
  ) {}

  async run() {
    for (let failureCount = 0; !this.signal.aborted; failureCount++) {
      const previousCursor = this.feed.cursor;
      try {
        await this.readPages();
        if (this.feed.status !== "live") return;
        this.textByNode.clear();
        await streamFrames(this.executionId, this.feed.cursor, this.signal, this.handleFrame);
      } catch (error) {
        if (!isRetryable(error)) {
          this.feed.error = error as Error;
          return this.publish();
        }
      }
      if (this.feed.cursor > previousCursor) failureCount = 0;
      await sleep(computeBackoffMs(failureCount));
    }
  }

  private async readPages() {
    for (let hasMore = true; hasMore; ) {
      const limit = this.feed.cursor ? PAGE_SIZE : FIRST_PAGE_SIZE;
      const params = { path: { id: this.executionId }, query: { afterSeq: this.feed.cursor, limit, events: false } };
      const page = await readBody(api.GET("/executions/{id}/trace", { params, signal: this.signal }));
      hasMore = page.nextAfterSeq !== null;
      this.feed.cursor = page.cursor;
      this.addRows(page);
      this.feed.noiseEventCount += page.noiseEventCount;
      this.feed.status = page.traceStatus;
      this.feed.caughtUp ||= !hasMore;
      this.publish();
      // Let the first page render before the larger pages are processed.
      if (hasMore && limit === FIRST_PAGE_SIZE) await sleep(FIRST_RENDER_DELAY_MS);
    }
  }

  private handleFrame = (frame: Frame) => {
    if (frame.type === "NODE_STREAM_CHUNK") {
      const node = frame.nodeId ?? "";
      this.textByNode.set(node, (frame.offset ? (this.textByNode.get(node) ?? "") : "") + frame.content);
      this.endedStreams.delete(node);
    } else if (frame.type !== "ERROR") {
      this.feed.cursor = frame.seq;
      this.addRows(frame);
      this.feed.noiseEventCount += Number(frame.noise);
      this.endStreams(frame);
    }
    this.publish();
  };

  private addRows({ rows, unlistedRows }: Trace | EventFrame) {
    for (const row of unlistedRows) this.unlistedRowIds.add(row.rowId);
    for (const row of [...rows, ...unlistedRows].sort((a, b) => a.seq - b.seq)) this.tree.upsert(row);
  }

  /** Removes a finished stream's text only at the next event, so that it does not flicker before the result. */
  private endStreams(frame: EventFrame) {
    if (isTerminalFrame(frame)) return;
    for (const node of frame.eventType === "attempt.started" ? this.textByNode.keys() : this.endedStreams)
      this.textByNode.delete(node);
    this.endedStreams = new Set(frame.endsStream ? [frame.nodeId ?? ""] : []);
  }

  private publish = throttle(() => {
    if (this.signal.aborted) return;
    if (this.feed.allRows !== this.tree.listRows()) {
      this.feed.allRows = this.tree.listRows();
      this.feed.rows = this.feed.allRows.filter((row) => !this.unlistedRowIds.has(row.rowId));
    }
    this.onUpdate({ ...this.feed, streamedTexts: [...this.textByNode] });
  }, RENDER_INTERVAL_MS);
}

const REFRESH_INTERVAL_MS = 300;

/** Subscribes to an execution's trace. If it was seen running, each update also refetches the execution's queries. */
export function useTraceFeed(id: string, execution: Execution | undefined): TraceFeed {
  const [feed, setFeed] = useState(EMPTY_FEED);
  useEffect(() => {
    const controller = new AbortController();
    void new TraceSubscription(id, controller.signal, setFeed).run();
    return () => controller.abort();
  }, [id]);

  const [wasRunning, setWasRunning] = useState(false);
  if (execution && !execution.terminalEvidence && !wasRunning) setWasRunning(true);
  const refreshExecution = useMemo(() => throttle(() => refreshQueries("execution", id), REFRESH_INTERVAL_MS), [id]);
  useEffect(() => {
    if (wasRunning && (feed.cursor || feed.status)) refreshExecution();
  }, [wasRunning, feed.cursor, feed.status, refreshExecution]);
  return feed;
}

import { ArrowDownToLine, ChevronsDownUp, ChevronsUpDown, X } from "lucide-react";
import { type ReactNode, useMemo } from "react";
import type { Row } from "../api/types";
import { formatCount } from "../lib/format";
import { useViewParams } from "../lib/links";
import type { TraceFeed, TraceProps } from "../trace/feed";
import { RowDetail } from "../trace/RowDetail";
import { RowList } from "../trace/RowList";
import { RowIcon } from "../trace/RowSummary";
import { FeedErrors, formatRowCount } from "../trace/TraceStatus";
import { collapseRows } from "../trace/tree";
import { Button, IconButton } from "../ui/Button";
import { Callout, Loading } from "../ui/States";
import { Overview } from "./Overview";

type Props = TraceProps & { rows?: TraceFeed["rows"]; header?: ReactNode; renderInline?: (row: Row) => ReactNode };

/** A row list with a side panel for the selected row. With no selection and no `renderInline`, it shows the result. */
export function TracePane({ execution, feed, rows = feed.rows, header, renderInline }: Props) {
  const [view, updateView] = useViewParams();
  const selectRow = (row: string | undefined) => updateView({ row });
  const selectedRow = useMemo(
    () => (view.row ? feed.allRows.find((row) => row.rowId === view.row) : undefined),
    [feed.allRows, view.row],
  );
  const failures = useMemo(() => rows.filter((row) => row.tone === "danger"), [rows]);
  const nextFailure = failures[(selectedRow ? failures.indexOf(selectedRow) + 1 : 0) % failures.length];
  const { executionId } = execution;
  const collapsedRows = useMemo(() => collapseRows(rows), [rows]);
  const collapsibleCount = rows.length - collapsedRows.length;
  // A link to a collapsible row must show it.
  const isExpanded = view.spans === "all" || Boolean(selectedRow?.collapsible);
  const collapsedView = { spans: null, row: selectedRow?.collapsible ? null : view.row };
  const toggleSpans = () => updateView(isExpanded ? collapsedView : { spans: "all" });
  const ToggleIcon = isExpanded ? ChevronsDownUp : ChevronsUpDown;
  const selectNextFailure = () => selectRow(nextFailure?.rowId);

  return (
    <div className="split">
      <div className="pane">
        <div className="callouts">
          <FeedErrors execution={execution} feed={feed} />
          {view.row && !selectedRow && feed.caughtUp && feed.status === "complete" && (
            <Callout>This trace has no row {view.row}. Check the link.</Callout>
          )}
        </div>
        {header}
        {!feed.status && !feed.error && <Loading />}
        {rows.length > 0 && (
          <>
            <RowList
              executionId={executionId}
              rows={isExpanded ? rows : collapsedRows}
              selected={view.row}
              onSelect={selectRow}
              follow={feed.status === "live"}
              renderInline={renderInline}
            />
            <div className="pane-footer flex-row">
              <span className="grow truncate">{formatRowCount(feed)}</span>
              {collapsibleCount > 0 && (
                <Button variant="quiet" icon={ToggleIcon} allowDoubleClick onClick={toggleSpans}>
                  {`${isExpanded ? "Hide" : "Show"} ${formatCount(collapsibleCount, "span")} with no content`}
                </Button>
              )}
              {nextFailure && (
                <Button variant="quiet" icon={ArrowDownToLine} allowDoubleClick onClick={selectNextFailure}>
                  {failures.length === 1 ? "Go to the failure" : `Next of ${formatCount(failures.length, "failure")}`}
                </Button>
              )}
            </div>
          </>
        )}
      </div>
      {selectedRow ? (
        <section className="side-panel bottom-sheet stack" aria-label="Row" key={selectedRow.rowId}>
          <div className="flex-row">
            <RowIcon row={selectedRow} />
            <h2 className="grow">{selectedRow.title}</h2>
            <IconButton icon={X} label="Close this row" onClick={() => selectRow(undefined)} />
          </div>
          <RowDetail executionId={executionId} row={selectedRow} />
        </section>
      ) : (
        !renderInline && (
          <section className="side-panel result-panel" aria-label="Result">
            <Overview execution={execution} feed={feed} />
          </section>
        )
      )}
    </div>
  );
}

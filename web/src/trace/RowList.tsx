import { defaultRangeExtractor, useVirtualizer } from "@tanstack/react-virtual";
import {
  type KeyboardEvent,
  type MouseEvent,
  type ReactNode,
  useCallback,
  useEffect,
  useMemo,
  useRef,
  useState,
} from "react";
import type { Row } from "../api/types";
import { BASE_PATH, links } from "../lib/links";
import { useStickToBottom } from "../lib/scroll";
import { RowDetail } from "./RowDetail";
import { RowSummary } from "./RowSummary";
import type { TreeRow } from "./tree";

const ROW_HEIGHT_PX = 32;
const KEY_OFFSETS: Record<string, number> = {
  ArrowDown: 1,
  j: 1,
  ArrowUp: -1,
  k: -1,
  PageDown: 20,
  PageUp: -20,
  End: Number.POSITIVE_INFINITY,
  Home: Number.NEGATIVE_INFINITY,
};

type Props = {
  executionId: string;
  rows: TreeRow[];
  selected: string | undefined;
  onSelect: (rowId: string | undefined) => void;
  /** Keeps the newest row in view until the user scrolls up. */
  follow?: boolean;
  /** Rendered in each row instead of its preview. */
  renderInline?: (row: Row) => ReactNode;
  /** Rendered below the selected row. */
  renderDetail?: (row: Row) => ReactNode;
};

/** A virtualized list of trace rows. It is a single tab stop, and the arrow keys move the focus within it. */
export function RowList({ executionId, rows, selected, onSelect, follow = false, renderInline, renderDetail }: Props) {
  const scroller = useRef<HTMLDivElement>(null);
  const [focusedIndex, setFocusedIndex] = useState(0);
  const tabStopIndex = Math.min(focusedIndex, rows.length - 1);
  const virtualizer = useVirtualizer({
    count: rows.length,
    getScrollElement: () => scroller.current,
    estimateSize: () => ROW_HEIGHT_PX,
    getItemKey: useCallback((index: number) => rows[index]?.rowId ?? index, [rows]),
    overscan: 6,
    initialRect: { width: 0, height: ROW_HEIGHT_PX },
    rangeExtractor: (range) => [...new Set([...defaultRangeExtractor(range), tabStopIndex])].sort((a, b) => a - b),
  });
  useStickToBottom(scroller, follow && !selected);

  const selectedIndex = useMemo(
    () => (selected ? rows.findIndex((row) => row.rowId === selected) : -1),
    [rows, selected],
  );
  // Scroll once per selection: new rows can shift `selectedIndex`, which must not scroll the user back.
  const scrolledToRowId = useRef<string>(undefined);
  useEffect(() => {
    if (selectedIndex < 0) return;
    setFocusedIndex(selectedIndex);
    if (scrolledToRowId.current === selected) return;
    scrolledToRowId.current = selected;
    const { startIndex = 0, endIndex = 0 } = virtualizer.range ?? {};
    if (selectedIndex < startIndex || selectedIndex > endIndex)
      virtualizer.scrollToIndex(selectedIndex, { align: "center" });
  }, [selected, selectedIndex, virtualizer]);

  const needsFocus = useRef(false);
  const focusIfNeeded = (element: HTMLElement | null) => {
    if (element && needsFocus.current) element.focus();
    if (element) needsFocus.current = false;
  };
  const onKeyDown = (event: KeyboardEvent) => {
    if (event.key === "Escape") onSelect(undefined);
    const offset = KEY_OFFSETS[event.key];
    if (!offset || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    const nextIndex = Math.max(0, Math.min(tabStopIndex + offset, rows.length - 1));
    needsFocus.current = nextIndex !== tabStopIndex;
    setFocusedIndex(nextIndex);
    if (selected) onSelect(rows[nextIndex]?.rowId);
  };
  const onClick = (event: MouseEvent, row: Row) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    onSelect(row.rowId === selected ? undefined : row.rowId);
  };

  return (
    <div className="rows" ref={scroller}>
      <ol aria-label="Trace rows" style={{ height: virtualizer.getTotalSize() }}>
        {virtualizer.getVirtualItems().map(({ index, start }) => {
          const row = rows[index] as TreeRow;
          const isSelected = row.rowId === selected;
          return (
            <li
              key={row.rowId}
              ref={renderDetail && virtualizer.measureElement}
              data-index={index}
              data-kind={row.kind}
              aria-posinset={index + 1}
              aria-setsize={rows.length}
              style={{ top: start }}
            >
              <a
                className="row flex-row"
                href={BASE_PATH + links.execution(executionId, { row: row.rowId })}
                ref={index === tabStopIndex ? focusIfNeeded : undefined}
                tabIndex={index === tabStopIndex ? 0 : -1}
                aria-current={isSelected}
                onClick={(event) => onClick(event, row)}
                onKeyDown={onKeyDown}
              >
                <RowSummary row={row} depth={Math.max(row.depth - (rows[0]?.depth ?? 0), 0)}>
                  {renderInline?.(row)}
                </RowSummary>
              </a>
              {isSelected && renderDetail && <div className="row-detail">{renderDetail(row)}</div>}
            </li>
          );
        })}
      </ol>
    </div>
  );
}

/** A row list that shows the selected row's detail directly below it. */
export function InlineRows(props: { executionId: string; rows: TreeRow[]; follow?: boolean }) {
  const [selected, setSelected] = useState<string>();
  return (
    <RowList
      {...props}
      selected={selected}
      onSelect={setSelected}
      renderDetail={(row) => <RowDetail executionId={props.executionId} row={row} />}
    />
  );
}

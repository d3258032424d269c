import { formatNumber } from "../lib/format";
import { PropertyList } from "../ui/PropertyList";

const MAX_ROW_CHARS = 200;

const formatCell = (cell: unknown) => (typeof cell === "string" ? cell : JSON.stringify(cell));

/** Shows the row count, columns and last row of a list input, so that the user can detect a misparsed table. */
export function ListSummary({ name, items }: { name?: string; items: unknown[] }) {
  const lastItem = items.at(-1);
  const columns = lastItem && typeof lastItem === "object" && !Array.isArray(lastItem) ? Object.keys(lastItem) : [];
  const cells = lastItem && typeof lastItem === "object" ? Object.values(lastItem) : [lastItem];
  const lastRow = items.length > 0 && cells.map(formatCell).join(", ").slice(0, MAX_ROW_CHARS);
  return (
    <div className="list-summary">
      <PropertyList
        items={{ Input: name, Rows: formatNumber(items.length), Columns: columns.join(", "), "Last row": lastRow }}
      />
    </div>
  );
}

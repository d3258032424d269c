import { ChevronLeft, ChevronRight, ChevronsRight } from "lucide-react";
import { formatNumber } from "../lib/format";
import { IconButton } from "./Button";

type Props = { offset: number; pageSize: number; total: number; onChange: (offset: number) => void };

export function Pager({ offset, pageSize, total, onChange }: Props) {
  if (total <= pageSize && offset === 0) return null;
  const lastOffset = Math.max(Math.ceil(total / pageSize) - 1, 0) * pageSize;
  const [from, to, totalText] = [offset + 1, Math.min(offset + pageSize, total), total].map(formatNumber);
  return (
    <div className="flex-row pager">
      <span className="muted small">
        {from}–{to} of {totalText}
      </span>
      <IconButton
        icon={ChevronLeft}
        label="Previous page"
        disabled={offset === 0}
        onClick={() => onChange(Math.min(offset - pageSize, lastOffset))}
      />
      <IconButton
        icon={ChevronRight}
        label="Next page"
        disabled={offset >= lastOffset}
        onClick={() => onChange(offset + pageSize)}
      />
      <IconButton
        icon={ChevronsRight}
        label="Last page"
        disabled={offset >= lastOffset}
        onClick={() => onChange(lastOffset)}
      />
    </div>
  );
}

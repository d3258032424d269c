import type { Row } from "../api/types";

export type TreeRow = Row & { depth: number };

type TreeNode = { row: Row; cachedRow?: TreeRow; parent?: TreeNode; children: TreeNode[] };

/** Sorts spans by start time, because they arrive in any order, and other rows by `seq`. */
function compareSiblings({ row: a }: TreeNode, { row: b }: TreeNode): number {
  if (isSpan(a) && isSpan(b)) return Date.parse(a.startedAt) - Date.parse(b.startedAt);
  return Number(isSpan(b)) - Number(isSpan(a)) || a.seq - b.seq;
}

const isSpan = (row: Row) => row.rowId.startsWith("span-");

/** Omits the collapsible rows and moves their children up, unless the trace has no model or tool row at all. */
export function collapseRows(rows: TreeRow[]): TreeRow[] {
  const hasContent = rows.some((row) => row.kind === "assistant" || row.kind === "tool");
  if (!hasContent || !rows.some((row) => row.collapsible)) return rows;
  const ancestorDepths: number[] = [];
  return rows.flatMap((row) => {
    while ((ancestorDepths.at(-1) ?? -1) >= row.depth) ancestorDepths.pop();
    return row.collapsible ? [] : { ...row, depth: ancestorDepths.push(row.depth) - 1 };
  });
}

/** Nests each row under the row that its `parentKey` names, because the rows of concurrent work are interleaved. */
export class RowTree {
  private byId = new Map<string, TreeNode>();
  private byKey = new Map<string, TreeNode>();
  private orphans = new Map<string, TreeNode[]>();
  private cachedRows: TreeRow[] | null = [];

  /** Inserts `row`, or replaces the row with the same `rowId`. */
  upsert(row: Row) {
    this.cachedRows = null;
    const existing = this.byId.get(row.rowId);
    if (existing) {
      existing.row = row;
      existing.cachedRow = undefined;
      return;
    }
    const node: TreeNode = { row, children: [] };
    this.byId.set(row.rowId, node);
    if (row.parentKey) this.attachToParent(row.parentKey, node);
    if (row.key) {
      this.byKey.set(row.key, node);
      for (const orphan of this.orphans.get(row.key) ?? []) this.attachToParent(row.key, orphan);
      this.orphans.delete(row.key);
    }
  }

  /** Returns the rows in depth-first order. The same array is returned until a row changes. */
  listRows(): TreeRow[] {
    if (this.cachedRows) return this.cachedRows;
    const rows: TreeRow[] = [];
    const visited = new Set<TreeNode>();
    const nodes = [...this.byId.values()];
    // Spans in a parent cycle are unreachable from any root, and are listed last.
    for (const root of [...nodes.filter((node) => !node.parent).sort(compareSiblings), ...nodes]) {
      const stack: [TreeNode, number][] = [[root, 0]];
      for (let next = stack.pop(); next; next = stack.pop()) {
        const [node, depth] = next;
        if (visited.has(node)) continue;
        visited.add(node);
        if (node.cachedRow?.depth !== depth) node.cachedRow = { ...node.row, depth };
        rows.push(node.cachedRow);
        node.children.sort(compareSiblings);
        for (const child of node.children.toReversed()) stack.push([child, depth + 1]);
      }
    }
    this.cachedRows = rows;
    return rows;
  }

  private attachToParent(key: string, node: TreeNode) {
    node.parent = this.byKey.get(key);
    const siblings = node.parent?.children ?? this.orphans.get(key) ?? [];
    if (!node.parent) this.orphans.set(key, siblings);
    siblings.push(node);
  }
}

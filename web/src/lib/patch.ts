type PatchLine = { kind: "added" | "removed" | "same" | "note"; text: string; before?: number; after?: number };
export type FilePatch = { title: string; lines: PatchLine[] };

const TRUNCATION_MARKER = /\n\[… \d+ bytes left out …\]\n[^\n]*\n?/;
const FILE_BOUNDARY = /(?<=^|\n)(?=diff --git )/;
const HUNK_HEADER = /^@@ -(\d+)\S* \+(\d+)/;
const LINE_KINDS: Record<string, PatchLine["kind"]> = { "+": "added", "-": "removed", " ": "same" };
// Header lines that repeat the file list or matter only to git.
const GIT_METADATA = /^(diff |index |--- |\+\+\+ |similarity |rename |(new|deleted) file mode )/;

function parseFileTitle(header: string[]): string {
  const renamedPaths = header.flatMap((line) => /^rename (?:from|to) (.*)/.exec(line)?.[1] ?? []);
  const pathMatch = /^diff --git ("?)a\/(.*)\1 \1b\/\2\1$/.exec(header[0] ?? "");
  return renamedPaths.join(" → ") || pathMatch?.[2] || header[0] || "After the truncated part";
}

function parseFilePatch(text: string): FilePatch {
  const bodyLines = text.replace(/\n$/, "").split("\n");
  const firstHunkIndex = text.startsWith("diff ") ? bodyLines.findIndex((line) => HUNK_HEADER.test(line)) : 0;
  const header = bodyLines.splice(0, firstHunkIndex < 0 ? bodyLines.length : firstHunkIndex);
  let lineNumbers: { before: number; after: number } | undefined;
  const lines = [...header.filter((line) => !GIT_METADATA.test(line)), ...bodyLines].map((text) => {
    const kind = LINE_KINDS[text.charAt(0)] ?? "note";
    const hunk = HUNK_HEADER.exec(text);
    if (hunk) lineNumbers = { before: Number(hunk[1]), after: Number(hunk[2]) };
    const before = lineNumbers && (kind === "same" || kind === "removed") ? lineNumbers.before++ : undefined;
    const after = lineNumbers && (kind === "same" || kind === "added") ? lineNumbers.after++ : undefined;
    return { kind, text, before, after };
  });
  return { title: parseFileTitle(header), lines };
}

/** Splits a patch by file. The text after a truncation may belong to any later file, so it is a separate entry. */
export const parsePatch = (patch: string, isTruncated: boolean): FilePatch[] =>
  (isTruncated ? patch.split(TRUNCATION_MARKER) : [patch])
    .flatMap((part) => part.split(FILE_BOUNDARY).filter(Boolean))
    .map(parseFilePatch);

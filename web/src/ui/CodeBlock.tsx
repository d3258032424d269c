import { type ReactNode, useState } from "react";
import type { Mark } from "../api/types";
import { formatAsText, formatCount } from "../lib/format";
import { MarkBadges } from "./Badge";
import { Button, CopyButton } from "./Button";

const PREVIEW_CHARS = 20_000;
const REDACTION_MARKER = /(\[REDACTED\])/;
// biome-ignore lint/suspicious/noControlCharactersInRegex: ANSI escape sequences start with ESC.
const ANSI_ESCAPES = /\x1b\[[\d;]*[mK]/g;
const JSON_TOKEN = /(\[REDACTED\]|"[^"\\\n]*"(?=:)|(?<=: |^ +)(?:-?\d[\d.e+-]*|true|false|null)(?=,?$))/m;

function highlightTokens(text: string): ReactNode[] {
  return text.split(/^[{[]\n/.test(text) ? JSON_TOKEN : REDACTION_MARKER).map((part, index) => {
    if (index % 2 === 0) return part;
    const kind = REDACTION_MARKER.test(part) ? "masked" : part.startsWith('"') ? "key" : "literal";
    return (
      <span key={index} className={`token-${kind}`}>
        {part}
      </span>
    );
  });
}

/** With `expanded`, the value is shown in full, with no "Show all" button and no scroll bar. */
type Props = { label: string; value: unknown; marks?: Mark[]; expanded?: boolean };

export function CodeBlock({ label, value, marks, expanded = false }: Props) {
  const [showAll, setShowAll] = useState(expanded);
  const text = formatAsText(value);
  const plainText = text.replace(ANSI_ESCAPES, "");
  const visibleText = showAll ? plainText : plainText.slice(0, PREVIEW_CHARS);
  return (
    <figure className="code" data-expanded={expanded}>
      <figcaption className="flex-row">
        <span className="grow">{label}</span>
        <MarkBadges marks={marks} />
        <CopyButton text={text} label={`Copy ${label.toLowerCase()}`} />
      </figcaption>
      {/* biome-ignore lint/a11y/noNoninteractiveTabindex: needed for keyboard scrolling. */}
      <pre tabIndex={0}>{visibleText.length > PREVIEW_CHARS ? visibleText : highlightTokens(visibleText)}</pre>
      {visibleText.length < plainText.length && (
        <Button variant="quiet" onClick={() => setShowAll(true)}>
          Show all {formatCount(plainText.length, "character")}
        </Button>
      )}
    </figure>
  );
}

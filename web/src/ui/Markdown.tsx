import { lazy, memo, Suspense } from "react";
import { ErrorBoundary } from "./States";

const RenderedMarkdown = lazy(() => import("./RenderedMarkdown"));

// Parse time is quadratic in the text length for some inputs.
const MAX_MARKDOWN_CHARS = 50_000;

export const Markdown = memo(function Markdown({ text }: { text: string }) {
  const plainText = <p className="pre-wrap">{text}</p>;
  return (
    <div className="markdown">
      <ErrorBoundary fallback={plainText}>
        <Suspense fallback={<div className="placeholder">{plainText}</div>}>
          {text.length > MAX_MARKDOWN_CHARS ? plainText : <RenderedMarkdown text={text} />}
        </Suspense>
      </ErrorBoundary>
    </div>
  );
});

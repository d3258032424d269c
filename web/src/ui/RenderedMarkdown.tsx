import type { ReactNode } from "react";
import ReactMarkdown, { type Components } from "react-markdown";
import remarkGfm from "remark-gfm";

/** Links only to absolute http, https and mailto URLs. Script URLs and paths on this server become plain text. */
function ExternalLink({ href = "", children }: { href?: string; children: ReactNode }) {
  if (!/^(https?:\/\/|mailto:)/i.test(href)) return <span>{children}</span>;
  return (
    <a href={href} title={href} target="_blank" rel="noopener noreferrer nofollow">
      {children}
    </a>
  );
}

// Sets dir="auto" on each block, so that Arabic and Hebrew text is rendered right to left.
const rehypeAutoDirection = () => (root: { children: { tagName?: string; properties?: object }[] }) => {
  for (const block of root.children)
    if (block.tagName !== "pre") block.properties = { ...block.properties, dir: "auto" };
};

const COMPONENTS: Components = {
  a: ({ href, children }) => <ExternalLink href={href}>{children}</ExternalLink>,
  // Loading an image would send any data that a model put in its URL to a third party.
  img: ({ src, alt }) => <ExternalLink href={src}>[image{alt && `: ${alt}`}]</ExternalLink>,
  input: ({ checked }) => <input type="checkbox" checked={checked} disabled aria-label="Done" />,
};

export default function RenderedMarkdown({ text }: { text: string }) {
  return (
    <ReactMarkdown remarkPlugins={[remarkGfm]} rehypePlugins={[rehypeAutoDirection]} components={COMPONENTS}>
      {text}
    </ReactMarkdown>
  );
}

import { defaultKeymap, history, historyKeymap } from "@codemirror/commands";
import { yaml } from "@codemirror/lang-yaml";
import { HighlightStyle, syntaxHighlighting } from "@codemirror/language";
import { setDiagnostics } from "@codemirror/lint";
import { EditorView, highlightActiveLine, keymap, lineNumbers } from "@codemirror/view";
import { tags } from "@lezer/highlight";
import { useEffect, useEffectEvent, useRef, useState } from "react";

export type DefinitionProblem = { node: string | null; line: number | null; message: string };

const THEME = [
  EditorView.theme({
    "&": { height: "100%", fontSize: "var(--code-size)" },
    "&.cm-focused": { outline: "none" },
    ".cm-scroller": { fontFamily: "var(--font-mono)", lineHeight: "1.65", fontVariantLigatures: "none" },
    ".cm-content": { padding: "12px 0", caretColor: "var(--text)" },
    ".cm-gutters": { background: "var(--background)", color: "var(--muted)", border: "none", padding: "0 8px" },
    ".cm-activeLine": { background: "none" },
    "&.cm-focused .cm-activeLine": { background: "var(--hover)" },
    // The default underline is a data: URL image, which the content security policy blocks.
    ".cm-lintRange-error": { backgroundImage: "none", textDecoration: "underline wavy var(--danger)" },
    ".cm-tooltip": { background: "var(--surface-raised)", border: "1px solid var(--border-strong)" },
  }),
  syntaxHighlighting(
    HighlightStyle.define([
      { tag: tags.propertyName, color: "var(--accent)" },
      { tag: tags.string, color: "var(--success)" },
      { tag: [tags.comment, tags.punctuation], color: "var(--muted)" },
    ]),
  ),
];

const getLine = ({ state: { doc } }: EditorView, line: number) => doc.line(Math.max(1, Math.min(line, doc.lines)));

type Props = { initialText: string; problems: DefinitionProblem[]; onChange: (text: string) => void };

export function DefinitionEditor({ initialText, problems, onChange }: Props) {
  const host = useRef<HTMLDivElement>(null);
  const [view, setView] = useState<EditorView>();
  const notifyChange = useEffectEvent(onChange);
  useEffect(() => {
    if (!host.current) return;
    // In a shadow root the editor needs no <style> element, which the content security policy would block.
    const parent = host.current.shadowRoot ?? host.current.attachShadow({ mode: "open" });
    const extensions = [
      THEME,
      yaml(),
      history(),
      lineNumbers(),
      EditorView.lineWrapping,
      highlightActiveLine(),
      keymap.of([...defaultKeymap, ...historyKeymap]),
      EditorView.contentAttributes.of({ "aria-label": "Definition", tabindex: "0" }),
      EditorView.updateListener.of((update) => update.docChanged && notifyChange(update.state.doc.toString())),
    ];
    const editor = new EditorView({ doc: initialText, parent, extensions });
    setView(editor);
    return () => editor.destroy();
  }, [initialText]);

  useEffect(() => {
    if (!view) return;
    const diagnostics = problems.flatMap(({ line, message }) => {
      if (!line) return [];
      const { from, to, text } = getLine(view, line);
      return { from: from + text.length - text.trimStart().length, to, message, severity: "error" as const };
    });
    view.dispatch(setDiagnostics(view.state, diagnostics));
  }, [view, problems]);

  const goToLine = (line: number | null) => {
    view?.dispatch({ selection: { anchor: getLine(view, line ?? 1).to }, scrollIntoView: true });
    view?.focus();
  };
  return (
    <>
      <div className="editor" ref={host} />
      <ul className="problems" aria-label="Problems" aria-live="polite">
        {problems.map(({ node, line, message }) => (
          <li key={`${node} ${line} ${message}`}>
            <button type="button" onClick={() => goToLine(line)}>
              <strong>{[line && `Line ${line}`, node].filter(Boolean).join(", ")}</strong> {message}
            </button>
          </li>
        ))}
      </ul>
    </>
  );
}

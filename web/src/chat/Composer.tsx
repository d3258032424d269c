import { useMutation } from "@tanstack/react-query";
import { ArrowUp } from "lucide-react";
import { type KeyboardEvent, type ReactNode, useEffect, useRef } from "react";
import { generateTraceId } from "../api/client";
import { useSessionDraft } from "../lib/useSessionDraft";
import { Button } from "../ui/Button";
import { ApiErrorMessage } from "../ui/States";

type Props = {
  draftKey: string;
  onSend: (message: string, traceId: string) => Promise<unknown>;
  onEdit?: () => void;
  children?: ReactNode;
};

const hasKeyboard = () => matchMedia("(pointer: fine)").matches;

/** The message input. A draft keeps its traceId until it is edited, so a resend cannot create a duplicate turn. */
export function Composer({ draftKey, onSend, onEdit, children }: Props) {
  const textarea = useRef<HTMLTextAreaElement>(null);
  const [text, setText] = useSessionDraft(`message ${draftKey}`, "");
  const [traceId, setTraceId] = useSessionDraft(`trace ${draftKey}`, generateTraceId());
  const updateDraft = (newText: string) => {
    setText(newText);
    setTraceId(generateTraceId());
  };
  const sendMutation = useMutation({
    mutationFn: () => onSend(text, traceId),
    onSuccess: () => updateDraft(""),
  });
  const canSend = text.trim() !== "" && !sendMutation.isPending;
  useEffect(() => {
    if (hasKeyboard()) textarea.current?.focus();
  }, []);

  const onKeyDown = (event: KeyboardEvent) => {
    if (event.key !== "Enter" || event.shiftKey || event.nativeEvent.isComposing || !hasKeyboard()) return;
    event.preventDefault();
    if (canSend) sendMutation.mutate();
  };
  return (
    <div className="stack">
      <ApiErrorMessage error={sendMutation.error} />
      <div className="composer">
        <textarea
          ref={textarea}
          aria-label="Message"
          placeholder="Ask something, or describe a task"
          rows={2}
          dir="auto"
          value={text}
          readOnly={sendMutation.isPending}
          onChange={(event) => {
            updateDraft(event.target.value);
            onEdit?.();
          }}
          onKeyDown={onKeyDown}
        />
        <div className="flex-row">
          <div className="flex-row wrap grow">{children}</div>
          <Button icon={ArrowUp} variant="primary" disabled={!canSend} onClick={() => sendMutation.mutate()}>
            Send
          </Button>
        </div>
      </div>
    </div>
  );
}

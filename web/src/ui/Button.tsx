import { Check, Copy, type LucideIcon } from "lucide-react";
import { type ComponentProps, useEffect, useState } from "react";

type Props = ComponentProps<"button"> & { icon?: LucideIcon; variant?: "primary" | "danger" | "quiet" };
export type ButtonProps = Props & { allowDoubleClick?: boolean };

/**
 * Ignores the second click of a double click unless `allowDoubleClick` is set, because a different button may be under
 * the pointer by then: the next request's Approve, or Retry in the position of Cancel.
 */
export function Button({ icon: Icon, variant, allowDoubleClick, onClick, children, ...props }: ButtonProps) {
  return (
    <button
      type="button"
      className="button"
      data-variant={variant}
      onClick={(event) => (event.detail > 1 && !allowDoubleClick ? event.preventDefault() : onClick?.(event))}
      {...props}
    >
      {Icon && <Icon />}
      {children}
    </button>
  );
}

export function IconButton({ icon: Icon, label, ...props }: Props & { icon: LucideIcon; label: string }) {
  return (
    <button type="button" className="icon-button" aria-label={label} title={label} {...props}>
      <Icon />
    </button>
  );
}

/** Uses `execCommand`, because `navigator.clipboard` is unavailable on plain HTTP. */
function copyToClipboard(text: string) {
  const onCopy = (event: ClipboardEvent) => {
    event.clipboardData?.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", onCopy, { once: true });
  document.execCommand("copy");
}

export function CopyButton({ text, label, icon = Copy }: { text: string; label: string; icon?: LucideIcon }) {
  const [copied, setCopied] = useState(false);
  useEffect(() => {
    if (!copied) return;
    const timer = setTimeout(() => setCopied(false), 1500);
    return () => clearTimeout(timer);
  }, [copied]);
  const onClick = () => {
    copyToClipboard(text);
    setCopied(true);
  };
  return <IconButton icon={copied ? Check : icon} label={copied ? "Copied" : label} onClick={onClick} />;
}

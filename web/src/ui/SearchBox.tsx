import { useState } from "react";

type Props = { label: string; placeholder: string; value: string | undefined; onChange: (text: string) => void };

/** Calls `onChange` on Enter, and immediately when the input is cleared. */
export function SearchBox({ label, placeholder, value = "", onChange }: Props) {
  const [draft, setDraft] = useState({ text: value, baseValue: value });
  if (draft.baseValue !== value) setDraft({ text: value, baseValue: value });
  return (
    <input
      type="search"
      aria-label={label}
      placeholder={placeholder}
      value={draft.text}
      onKeyDown={({ key, currentTarget }) => key === "Enter" && onChange(currentTarget.value.trim())}
      onChange={({ target }) => {
        setDraft({ text: target.value, baseValue: value });
        if (!target.value) onChange("");
      }}
    />
  );
}

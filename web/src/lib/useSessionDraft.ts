import { useState } from "react";
import { useCurrentUser } from "../api/queries";

/** Text state that is saved in sessionStorage, per user, while it differs from `initialText`. */
export function useSessionDraft(name: string, initialText: string) {
  const key = `${useCurrentUser().name} ${name}`;
  const [text, setText] = useState(() => sessionStorage.getItem(key) ?? initialText);
  const clearStored = () => sessionStorage.removeItem(key);
  const updateText = (newText: string) => {
    setText(newText);
    clearStored();
    try {
      if (newText !== initialText) sessionStorage.setItem(key, newText);
    } catch {
      // The storage quota is exceeded. The text remains in component state.
    }
  };
  return [text, updateText, clearStored] as const;
}

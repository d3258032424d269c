import { Store } from "../lib/store";
import { resolveOption } from "../ui/Select";

const NEXT_THEME = { system: "light", light: "dark", dark: "system" } as const;

export const themeStore = new Store(resolveOption(NEXT_THEME, localStorage.getItem("theme") ?? undefined));

function setTheme(name: keyof typeof NEXT_THEME) {
  document.documentElement.dataset.theme = name;
  localStorage.setItem("theme", name);
  themeStore.set(name);
}

export const cycleTheme = () => setTheme(NEXT_THEME[themeStore.get()]);

setTheme(themeStore.get());

import { useMutation, useQuery } from "@tanstack/react-query";
import {
  Activity,
  ChartColumn,
  Inbox,
  LogOut,
  MessagesSquare,
  Moon,
  ScrollText,
  Sun,
  SunMoon,
  Workflow,
} from "lucide-react";
import type { ReactNode } from "react";
import { Link, useLocation } from "wouter";
import { api } from "../api/client";
import { currentUserQuery, inboxQuery } from "../api/queries";
import { DecisionErrorToast } from "../executions/Approvals";
import { useStore } from "../lib/store";
import { Badge } from "../ui/Badge";
import { IconButton } from "../ui/Button";
import { ErrorToast } from "../ui/States";
import logo from "./logo.svg";
import { cycleTheme, themeStore } from "./theme";

const SECTIONS = [
  { path: "/chat", label: "Chat", Icon: MessagesSquare },
  { path: "/executions", label: "Executions", Icon: Activity },
  { path: "/workflows", label: "Workflows", Icon: Workflow },
  { path: "/inbox", label: "Inbox", Icon: Inbox },
  { path: "/usage", label: "Usage", Icon: ChartColumn },
  { path: "/audit", label: "Audit", Icon: ScrollText },
];
const THEME_ICONS = { system: SunMoon, light: Sun, dark: Moon };

export function AppLayout({ children }: { children: ReactNode }) {
  const [currentPath] = useLocation();
  const me = useQuery(currentUserQuery).data;
  const approvalCount = useQuery({ ...inboxQuery, enabled: Boolean(me) }).data?.items.length ?? 0;
  const themeName = useStore(themeStore);
  const signOut = useMutation({
    mutationFn: () => api.DELETE("/auth/session"),
    onSuccess: () => {
      // Remove drafts, so that the next user of this browser cannot read them.
      sessionStorage.clear();
      location.reload();
    },
  });
  return (
    <div className="shell">
      <a className="skip-link button" href="#main">
        Skip to content
      </a>
      <nav className="nav" aria-label="Sections">
        <div className="brand flex-row">
          <img src={logo} alt="" width="22" height="22" />
          Wakeline
        </div>
        {SECTIONS.map(({ path, label, Icon }) => (
          <Link key={path} href={path} aria-current={currentPath.startsWith(path) ? "page" : undefined}>
            <Icon />
            {label}
            {path === "/inbox" && approvalCount > 0 && <Badge tone="warning">{approvalCount}</Badge>}
          </Link>
        ))}
        <div className="account flex-row">
          <span className="grow truncate" title={me?.admin ? "Admin" : undefined}>
            {me?.name}
          </span>
          <IconButton icon={THEME_ICONS[themeName]} label={`Theme: ${themeName}`} onClick={cycleTheme} />
          <IconButton icon={LogOut} label="Sign out" onClick={() => signOut.mutate()} />
        </div>
      </nav>
      <main id="main" tabIndex={-1}>
        <ErrorToast mutation={signOut} />
        <DecisionErrorToast />
        {children}
      </main>
    </div>
  );
}

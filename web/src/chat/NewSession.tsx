import { MessagesSquare } from "lucide-react";
import { useRef, useState } from "react";
import { useLocation } from "wouter";
import { api, readBody } from "../api/client";
import { useCurrentUser } from "../api/queries";
import type { SessionInfo } from "../api/types";
import { links } from "../lib/links";
import { useSessionDraft } from "../lib/useSessionDraft";
import { PageHeader } from "../ui/PageHeader";
import { resolveOption, Select } from "../ui/Select";
import { EmptyState } from "../ui/States";
import { WorkspaceSelect } from "../ui/WorkspaceSelect";
import { Composer } from "./Composer";
import { sendTurn } from "./sessions";

export function NewSession() {
  const [, navigate] = useLocation();
  const { profiles } = useCurrentUser();
  const options = Object.fromEntries(profiles.map(({ name, model }) => [name, `${name} · ${model}`]));
  // Stored with the draft, so that a reload does not change its profile or workspace.
  const [draftProfile, setProfile, clearProfile] = useSessionDraft("profile new", "");
  const [workspace, setWorkspace, clearWorkspace] = useSessionDraft("workspace new", "");
  const [defaultProfile] = useState(resolveOption(options, localStorage.getItem("profile") ?? undefined));
  const profile = draftProfile || defaultProfile;
  // If the first message fails, the next attempt reuses the session that was created for it.
  const createdSessions = useRef<Record<string, SessionInfo>>({});

  const startSession = async (message: string, traceId: string) => {
    const body = { providerProfile: profile, workspace: workspace || null };
    const cacheKey = JSON.stringify(body);
    createdSessions.current[cacheKey] ??= (await readBody(api.POST("/v1/agent/sessions", { body }))).session;
    const session = createdSessions.current[cacheKey];
    await sendTurn(session, message, traceId);
    localStorage.setItem("profile", profile);
    clearProfile();
    clearWorkspace();
    navigate(links.session(session.sessionId));
  };
  return (
    <>
      <PageHeader title="New session" />
      {profiles.length === 0 ? (
        <EmptyState icon={MessagesSquare} title="No profile is available to you">
          <p>
            A profile selects a model. An admin can create one with <code>wakeline init</code>, or add you to its{" "}
            <code>members</code> in <code>wakeline.toml</code>.
          </p>
        </EmptyState>
      ) : (
        <div className="new-session column stack">
          <h2>What should the agent do?</h2>
          <p className="muted">Each step is recorded as it happens. A session keeps its profile and workspace.</p>
          <Composer draftKey="new" onSend={startSession} onEdit={() => setProfile(profile)}>
            <Select label="Profile" options={options} value={profile} onChange={setProfile} />
            <WorkspaceSelect value={workspace} onChange={setWorkspace} />
          </Composer>
        </div>
      )}
    </>
  );
}

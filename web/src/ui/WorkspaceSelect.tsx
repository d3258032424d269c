import { useCurrentUser } from "../api/queries";
import { Select } from "./Select";

/** An empty value selects the server's default workspace. */
export function WorkspaceSelect(props: { value: string; onChange: (name: string) => void }) {
  const entries = useCurrentUser().workspaces.map(({ name, sandboxed }) => [
    name,
    sandboxed ? name : `${name} (no sandbox)`,
  ]);
  return <Select label="Workspace" options={{ "": "Default workspace", ...Object.fromEntries(entries) }} {...props} />;
}

import { useQuery } from "@tanstack/react-query";
import { CircleAlert, SearchX, WifiOff } from "lucide-react";
import { lazy, type ReactNode, Suspense } from "react";
import { Link, Redirect, Route, Router, Switch, useLocation } from "wouter";
import { offlineStore, signedOutStore } from "../api/client";
import { currentUserQuery } from "../api/queries";
import { ChatPage } from "../chat/ChatPage";
import { ExecutionPage } from "../executions/ExecutionPage";
import { ExecutionsPage } from "../executions/ExecutionsPage";
import { BASE_PATH } from "../lib/links";
import { useStore } from "../lib/store";
import { InboxPage } from "../team/InboxPage";
import { Button } from "../ui/Button";
import { EmptyState, ErrorBoundary, Loading, QueryResult } from "../ui/States";
import { WorkflowsPage } from "../workflows/WorkflowsPage";
import { AppLayout } from "./AppLayout";
import { SIGN_IN_PATH, SignIn } from "./SignIn";

const WorkflowPage = lazy(() => import("../workflows/WorkflowPage"));
const AuditPage = lazy(() => import("../team/AuditPage"));
const UsagePage = lazy(() => import("../team/UsagePage"));

const ERROR_FALLBACK = (
  <EmptyState icon={CircleAlert} title="This page failed to render">
    <p>If the server was just upgraded, reload to get the new web UI. No stored data is affected.</p>
    <Button onClick={() => location.reload()}>Reload</Button>
  </EmptyState>
);

/** Renders `children` once the signed-in user is loaded. Pages that do not call `useCurrentUser` skip this wait. */
function RequireUser({ children }: { children: ReactNode }) {
  return <QueryResult query={useQuery(currentUserQuery)}>{() => children}</QueryResult>;
}

function Pages() {
  const [path] = useLocation();
  // Each page is keyed by its record's id, so that component state never carries over to another record.
  return (
    <ErrorBoundary key={path.split("/")[1]} fallback={ERROR_FALLBACK}>
      <Suspense fallback={<Loading />}>
        <Switch>
          <Route path="/chat/:id?">
            {({ id }) => (
              <RequireUser>
                <ChatPage sessionId={id} />
              </RequireUser>
            )}
          </Route>
          <Route path="/executions">
            <RequireUser>
              <ExecutionsPage />
            </RequireUser>
          </Route>
          <Route path="/executions/:id">{({ id }) => <ExecutionPage key={id} id={id} />}</Route>
          <Route path="/inbox" component={InboxPage} />
          <Route path="/usage" component={UsagePage} />
          <Route path="/audit" component={AuditPage} />
          <Route path="/workflows" component={WorkflowsPage} />
          <Route path="/workflows/:id">
            {({ id }) => (
              <RequireUser>
                <WorkflowPage key={id} id={id} />
              </RequireUser>
            )}
          </Route>
          <Route path="/">
            <Redirect to="/chat" replace />
          </Route>
          <EmptyState icon={SearchX} title="Page not found">
            <Link href="/executions">See all executions</Link>
          </EmptyState>
        </Switch>
      </Suspense>
    </ErrorBoundary>
  );
}

export function App() {
  const needsSignIn = useStore(signedOutStore) || location.pathname === SIGN_IN_PATH;
  return (
    <Router base={BASE_PATH}>
      {useStore(offlineStore) && !needsSignIn && (
        <p className="offline flex-row" role="status" data-tone="warning">
          <WifiOff /> The server cannot be reached. This page will update when it reconnects.
        </p>
      )}
      {needsSignIn ? (
        <SignIn />
      ) : (
        <AppLayout>
          <Pages />
        </AppLayout>
      )}
    </Router>
  );
}

import { useMutation } from "@tanstack/react-query";
import { useEffect } from "react";
import { api, readBody } from "../api/client";
import { BASE_PATH } from "../lib/links";
import { Button } from "../ui/Button";
import { ApiErrorMessage } from "../ui/States";
import logo from "./logo.svg";

export const SIGN_IN_PATH = "/sign-in";

/** Returns the token of a one-time sign-in link, and removes it from the URL and the browser history. */
function consumeLinkToken(): string {
  if (location.pathname !== SIGN_IN_PATH) return "";
  const token = location.hash.slice(1);
  history.replaceState(null, "", SIGN_IN_PATH);
  return token;
}

/** Replaces the requested page until sign-in. The page then reloads, which drops any previous user's state. */
export function SignIn() {
  const { mutate, error, isPending, isSuccess } = useMutation({
    mutationFn: (token: string) => readBody(api.POST("/auth/session", { body: { token } })),
    onSuccess: () => (location.pathname === SIGN_IN_PATH ? location.replace(`${BASE_PATH}/`) : location.reload()),
  });
  useEffect(() => {
    const signInFromLink = () => {
      const token = consumeLinkToken();
      if (token) mutate(token);
    };
    signInFromLink();
    addEventListener("hashchange", signInFromLink);
    return () => removeEventListener("hashchange", signInFromLink);
  }, [mutate]);

  return (
    <main className="sign-in">
      <title>Sign in · Wakeline</title>
      <form
        className="card stack"
        onSubmit={(event) => {
          event.preventDefault();
          mutate(String(new FormData(event.currentTarget).get("key")).trim());
        }}
      >
        <img src={logo} alt="" width="36" height="36" />
        <h1>Sign in to Wakeline</h1>
        <label className="field">
          API key
          <input name="key" type="password" autoComplete="current-password" required />
        </label>
        <ApiErrorMessage error={error} />
        <Button type="submit" variant="primary" disabled={isPending || isSuccess}>
          {isPending || isSuccess ? "Signing in…" : "Sign in"}
        </Button>
        <p className="muted small">
          No API key? On the server, <code>wakeline user link NAME</code> prints a one-time sign-in link.
        </p>
      </form>
    </main>
  );
}

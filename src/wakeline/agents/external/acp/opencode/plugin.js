// Runs inside OpenCode, and reports to Wakeline over the ACP streams what OpenCode's own messages omit.
import { Database } from "bun:sqlite";
import { createInterface } from "node:readline";

const TOOLS_BY_KIND = {
  execute: ["bash"],
  edit: ["edit", "write", "apply_patch"],
  read: ["read", "glob", "grep", "skill"],
  think: ["task", "todowrite", "invalid"],
  fetch: ["webfetch", "websearch"],
};
const PERMISSION_OPTIONS = ["allow_once", "reject_once"].map((kind) => ({ kind, optionId: kind, name: kind }));
const BYTES_PER_END = 65536;

// Truncates a long output as Wakeline does: to its head and tail, or to a head alone if the whole of it fits.
async function readHeadAndTail(path) {
  const file = Bun.file(path);
  const { size } = await file.stat();
  if (size <= 2 * BYTES_PER_END) return { head: await file.text(), tail: "", size };
  const head = await file.slice(0, BYTES_PER_END).text();
  return { head, tail: await file.slice(size - BYTES_PER_END, size).text(), size };
}

// OpenCode works in the directory that a session was created in, wherever it is resumed. Its own API for moving a
// session fails once the old directory's repository is gone.
function moveSessionToCwd(session) {
  const data = process.env.XDG_DATA_HOME ?? `${process.env.HOME}/.local/share`;
  using db = new Database(`${data}/opencode/opencode.db`, { readwrite: true });
  db.run("PRAGMA busy_timeout = 5000");
  db.run(
    `WITH RECURSIVE family(id) AS (SELECT ?1 UNION SELECT session.id FROM session JOIN family ON parent_id = family.id)
     UPDATE session SET directory = ?2 WHERE id IN family AND directory != ?2`,
    [session, process.cwd()],
  );
}

async function relocateIfMoved(resumedSessionId) {
  const previousCwdFile = Bun.file(`${process.env.HOME}/.wakeline-folder`);
  if ((await previousCwdFile.text().catch(() => "")) === process.cwd()) return;
  if (resumedSessionId) moveSessionToCwd(resumedSessionId);
  await Bun.write(previousCwdFile, process.cwd());
}

const sendMessage = (message) => process.stdout.write(`${JSON.stringify({ jsonrpc: "2.0", ...message })}\n`);
const notify = (name, params) => sendMessage({ method: `_wakeline/${name}`, params });

export const Wakeline = async () => {
  const pendingRequests = new Map();
  const subagents = new Map();
  const steps = new Map();
  const summaries = new Set();
  // By session id: the answer to the latest prompt, if there is one yet, and any summary that followed it.
  const answers = new Map();
  let replyReader;

  function sendRequest(method, params) {
    // Created lazily: the plugin loads before OpenCode reads stdin, and would consume OpenCode's first message.
    replyReader ??= createInterface({ input: process.stdin }).on("line", (line) => {
      const { id, result } = JSON.parse(line);
      pendingRequests.get(id)?.(result);
      pendingRequests.delete(id);
    });
    const id = crypto.randomUUID();
    sendMessage({ id, method, params });
    return new Promise((resolve) => pendingRequests.set(id, resolve));
  }

  function handlePart(part) {
    const sessionId = part.sessionID;
    if (part.type === "tool" && steps.has(sessionId)) steps.get(sessionId).hasCalls = true;
    const subagent = part.tool === "task" && part.state.status === "running" && part.state.metadata?.sessionId;
    if (subagent) {
      subagents.set(subagent, sendRequest("_wakeline/subagent", { sessionId, toolCallId: part.callID, subagent }));
    } else if (part.type === "step-start") {
      steps.set(sessionId, { texts: new Map(), hasCalls: false });
    } else if (part.type === "text") {
      steps.get(sessionId)?.texts.set(part.id, part.text);
    } else if (part.type === "step-finish") {
      const { input, output, reasoning, cache } = part.tokens;
      const usage = {
        inputTokens: input + cache.read + cache.write,
        outputTokens: output + reasoning,
        cachedReadTokens: cache.read,
        cachedWriteTokens: cache.write,
      };
      const { texts, hasCalls } = steps.get(sessionId);
      const text = [...texts.values()].join("");
      const summary = summaries.has(part.messageID);
      const last = !summary && !hasCalls && part.reason !== "tool-calls";
      if (last) answers.set(sessionId, { text });
      if (summary && answers.has(sessionId)) answers.get(sessionId).summary = text;
      notify("step", { sessionId, messageId: part.messageID, usage, finish: part.reason, text, summary, last });
      steps.delete(sessionId);
    }
  }

  notify("loaded", { relocationError: await relocateIfMoved(process.env.WAKELINE_RESUMED).catch(String) });
  return {
    async event({ event: { type, properties } }) {
      const { sessionID: sessionId, part, info, status, error } = properties;
      if (type === "message.part.updated") {
        handlePart(part);
      } else if (type === "message.updated" && info.summary === true && !summaries.has(info.id)) {
        summaries.add(info.id);
        notify("summary", { sessionId: info.sessionID, messageId: info.id });
      } else if (type === "session.status" && status.type === "retry") {
        notify("retry", { message: status.message });
      } else if (type === "session.error" && error?.name === "APIError") {
        notify("error", { sessionId, status: error.data.statusCode ?? 0, message: error.data.message });
      }
    },

    async "chat.message"({ sessionID }) {
      answers.delete(sessionID);
    },

    // After a summary, OpenCode prompts itself to continue even if it has answered. The reply would replace the answer.
    async "experimental.compaction.autocontinue"({ sessionID }, output) {
      if (answers.has(sessionID)) output.enabled = false;
    },

    async "chat.params"({ sessionID, model, provider }) {
      await subagents.get(sessionID);
      const url = provider.options?.baseURL || model.api?.url || "";
      const reply = await sendRequest("_wakeline/request", { url });
      if (!reply?.admitted) throw new Error("The request would bypass Wakeline's relay.");
    },

    async "experimental.chat.system.transform"(_, { system }) {
      if (process.env.WAKELINE_INSTRUCTIONS) system.push(process.env.WAKELINE_INSTRUCTIONS);
    },

    // OpenCode's own rules allow a command in which they find no program, such as `> file`.
    async "tool.execute.before"({ tool, sessionID, callID }, { args }) {
      const kind = Object.keys(TOOLS_BY_KIND).find((kind) => TOOLS_BY_KIND[kind].includes(tool)) ?? "other";
      const toolCall = { toolCallId: callID, name: tool, kind, rawInput: args };
      const params = { sessionId: sessionID, toolCall, options: PERMISSION_OPTIONS };
      const reply = await sendRequest("session/request_permission", params);
      if (reply?.outcome.optionId !== "allow_once") {
        throw new Error(`The call was rejected. ${reply?._meta.reason ?? ""}`.trim());
      }
    },

    async "tool.execute.after"(_, result) {
      const { outputPath, sessionId } = result?.metadata ?? {};
      // A subagent's last message becomes its result, even if that is a summary.
      const { text, summary } = answers.get(sessionId) ?? {};
      if (summary) result.output = result.output.replace(summary, () => text);
      // OpenCode gives the model a part of a long output, and keeps the whole in a file.
      if (outputPath) result.metadata.wakeline = await readHeadAndTail(outputPath).catch(() => undefined);
    },

    async "shell.env"(_, { env }) {
      env.OPENCODE_SERVER_PASSWORD = env.OPENCODE_CONFIG_CONTENT = env.XDG_CONFIG_HOME = undefined;
      env.WAKELINE_RESUMED = env.WAKELINE_INSTRUCTIONS = undefined;
    },
  };
};

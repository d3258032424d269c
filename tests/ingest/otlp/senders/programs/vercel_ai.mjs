import { openai } from "@ai-sdk/openai";
import { generateText, stepCountIs, tool } from "ai";
import { z } from "zod";

await generateText({
  model: openai.chat("gpt-4o-mini"),
  system: "Be brief.",
  prompt: "Where is parcel 42?",
  tools: { locate_parcel: tool({ inputSchema: z.object({ parcel_id: z.number() }), execute: async () => "Lyon" }) },
  stopWhen: stepCountIs(5),
  // Only the recipe for version 6 defines it.
  ...(typeof telemetry === "undefined" ? {} : telemetry),
});

import { defineConfig } from "vite";

export default defineConfig({
  base: "/app/",
  build: {
    outDir: "../src/wakeline/server/static",
    emptyOutDir: true,
    // The content security policy blocks data: URLs.
    assetsInlineLimit: 0,
    license: { fileName: "licenses.md" },
    reportCompressedSize: false,
    // Libraries declare "use client" for React Server Components, which this app does not use.
    rolldownOptions: { checks: { moduleLevelDirective: false } },
  },
});

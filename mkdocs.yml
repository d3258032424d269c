site_name: Wakeline
site_description: Runs AI agent turns and workflows for a team, and records every step.
strict: true

theme:
  name: material
  # The default fonts load from a third party.
  font: false
  features: [content.code.copy, navigation.footer, navigation.indexes, navigation.sections, navigation.tabs, search.highlight]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

plugins: [search]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: README.md
  - tutorial.md
  - Guides:
      - Agents:
          - guides/models.md
          - guides/code-agents.md
          - guides/codex.md
          - guides/claude-code.md
          - guides/acp.md
          - guides/approvals.md
          - guides/mcp-tools.md
      - Workflows:
          - guides/run-workflows.md
          - guides/fix-failures.md
      - Records:
          - guides/web-ui.md
          - guides/review-changes.md
          - guides/search.md
          - guides/archives.md
          - guides/import.md
          - guides/send-traces.md
          - guides/export-traces.md
      - Operations:
          - guides/deployment.md
          - guides/containers.md
          - guides/team.md
          - guides/operations.md
          - guides/scaling.md
  - Reference:
      - reference/configuration.md
      - reference/cli.md
      - reference/http-api.md
      - reference/http-routes.md
      - reference/python-client.md
      - reference/streaming.md
      - reference/workflows.md
      - reference/expressions.md
      - reference/tools.md
      - reference/sandbox.md
      - reference/otlp.md
      - reference/mcp-server.md
  - Concepts:
      - concepts/executions.md
      - concepts/builtin-agent.md
      - concepts/retries.md
      - concepts/retention.md
      - concepts/redaction.md
      - concepts/security.md
      - concepts/cluster.md
      - concepts/glossary.md
  - benchmarks.md
  - Contributing:
      - contributing/README.md
      - contributing/architecture.md
      - contributing/extending.md

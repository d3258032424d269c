"""One module for each group of subcommands. Each imports heavy modules inside its functions, so `--help` is fast."""

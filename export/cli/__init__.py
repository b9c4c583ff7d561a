"""The `pipespan` command, a file for each subcommand. `instrument.launcher` starts it."""

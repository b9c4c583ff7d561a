"""The `pipespan` command, a file for each subcommand. `pipespan_command` starts it."""

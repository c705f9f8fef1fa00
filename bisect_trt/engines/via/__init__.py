"""The near end of `--via`: a host that is reached through a command's standard input and output."""

"""The command line. Each command imports torch only once it runs, so that `--help` is instant."""

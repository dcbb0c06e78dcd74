"""Plan, write, verify, commit: from a source to an export. `export` runs the steps."""

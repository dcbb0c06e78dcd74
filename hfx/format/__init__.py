"""What an export looks like on disk. docs/format.md describes it for readers."""

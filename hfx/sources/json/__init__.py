"""JSON Lines and JSON arrays: bytes are inflated, cut into blocks of lines, and parsed."""

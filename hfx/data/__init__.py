"""Features, operations on Arrow data, and the private names of `datasets`."""

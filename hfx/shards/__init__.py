"""Fill shards, send them to the destination, and read them back."""

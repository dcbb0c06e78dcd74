"""The inputs that hfx reads. `base` says what a source is, and `registry` lists the formats."""

"""Plan, write, verify, commit. `hfx.pipeline` runs them; none imports another."""

"""The inputs that hfx reads. A new input format is one module here; see `base`."""

"""What `hfx.save` takes: datasets, data frames, Arrow streams and rows, alone or by split."""

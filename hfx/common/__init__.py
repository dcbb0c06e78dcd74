"""What every other folder may use: errors, options, progress, threads and text."""

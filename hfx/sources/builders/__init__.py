"""The formats whose layout stock's own builders define: media folders and WebDataset."""

"""The types of columns, and the forms in which they are stored and described."""

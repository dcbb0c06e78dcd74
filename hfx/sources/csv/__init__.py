"""CSV and TSV: Arrow splits the cells, and a column keeps its text unless it is plainly typed."""

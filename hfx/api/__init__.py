"""One module for each public function, and the summaries that they return."""

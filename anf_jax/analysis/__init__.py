"""One module for each analysis. Its `plan` says what it depends on, and how to make its arrays."""

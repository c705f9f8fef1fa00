"""Step 3: from a lead to the smallest cut that is wrong alone."""

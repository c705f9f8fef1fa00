"""Step 5: one file for each thing that can be found, with the facts that show it."""

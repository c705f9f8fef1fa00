"""Step 6: facts in, findings out. The only part of a diagnosis that holds sentences."""

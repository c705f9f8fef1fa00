"""Step 2: narrows the suspects. All that comes out is a lead."""

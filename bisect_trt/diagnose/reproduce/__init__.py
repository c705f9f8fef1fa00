"""Step 1: finds an input on which the user's own file is wrong, and what that depends on."""

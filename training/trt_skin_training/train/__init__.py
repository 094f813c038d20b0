"""Training the networks: one loop, and a task for each network."""

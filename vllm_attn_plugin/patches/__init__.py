"""Changes to the host, one to a file. Each says why it exists, when it applies and when it can go."""

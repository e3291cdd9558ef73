"""One file for each command. `cli/main.py` imports only the one that runs."""

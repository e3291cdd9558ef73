"""The step loop, its commands and mailboxes, and state files."""

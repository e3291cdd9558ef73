"""Row readers and resumable jobs over files."""

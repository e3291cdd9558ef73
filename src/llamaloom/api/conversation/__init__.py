"""`Conversation`: a history that grows by turns, with its tool loop and its file."""

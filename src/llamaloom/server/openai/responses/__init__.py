"""The Responses API: items in, items out, and a store of what was answered."""

"""Proposers of drafts, and the decision of how much of a draft pays."""

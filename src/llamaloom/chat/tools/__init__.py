"""Tool definitions, and the syntax in which each family of models calls them."""

"""Transport, access and limits. Nothing here knows a model or a particular protocol."""

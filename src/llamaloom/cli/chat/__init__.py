"""The terminal chat behind `llamaloom chat`."""

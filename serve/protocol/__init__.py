"""The bodies that the server takes."""

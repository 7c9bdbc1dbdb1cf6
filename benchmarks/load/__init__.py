"""What crowds, large inputs and long runs do to the server."""

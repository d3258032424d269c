"""The secret key of the server, and encryption and signatures under it."""

"""Following sizes and numbers that vary through torch's own code, while a call is recorded."""

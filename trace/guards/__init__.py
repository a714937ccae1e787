"""What a replay checks, loads and stores."""

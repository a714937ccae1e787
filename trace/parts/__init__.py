"""Around an obstacle, the functions that a call runs are traced in its place."""

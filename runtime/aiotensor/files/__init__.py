"""Loading and saving tensor files."""

"""Small pieces that know nothing of files or operations."""

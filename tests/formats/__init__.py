"""What released versions stored, for tests that later versions still open it."""

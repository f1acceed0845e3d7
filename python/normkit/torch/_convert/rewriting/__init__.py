"""Finding in source the values that go from one call straight to the next."""

"""Which models are on offer, which are loaded, and the memory that they take."""

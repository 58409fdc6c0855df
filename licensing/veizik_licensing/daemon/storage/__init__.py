"""The database: its tables, migrations and transactions, and the rate limits counted in it."""

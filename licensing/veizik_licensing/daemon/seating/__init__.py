"""Which devices hold a licence's seats, with their keys, leases and versions."""

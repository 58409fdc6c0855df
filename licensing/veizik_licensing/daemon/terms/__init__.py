"""What a vendor sells: licences, their terms, and the plans that terms are copied from."""

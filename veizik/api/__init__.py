"""What a Python program calls: `veizik.load` and `veizik.Device`. Nothing in it prints."""

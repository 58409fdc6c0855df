"""The commands that examine, measure or copy an install: doctor, fit, bench, tune and bundle."""

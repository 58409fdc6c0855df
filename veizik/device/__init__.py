"""Changes this device's engine and licence: installs, updates, enrols and renews."""

"""Images and video, decoded here so that the engine only ever sees plain pictures."""

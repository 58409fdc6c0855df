"""An OpenAI-compatible front for one engine, which sees only requests that were rebuilt here."""

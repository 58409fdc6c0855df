"""The owner's pages. Only a POST changes anything, and only on the signed-in licence."""

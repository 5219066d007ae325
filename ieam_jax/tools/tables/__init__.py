"""Tables of finished runs, beside the published figures."""

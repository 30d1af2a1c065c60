"""From logits to a token: penalties, filters, keyed noise and the accept rules."""

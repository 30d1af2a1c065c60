"""Draft heads: small networks that draft tokens from the target model's hidden states. One module per kind."""

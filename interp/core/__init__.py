"""The terms that every layer shares: roles and tokens, hook sites, and SAE encoding."""

"""Model adapters: one `Backbone` subclass per model family."""

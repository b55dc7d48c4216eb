"""Interventions are immutable values, and each is defined once, here."""

"""GETS, with its experts and gates."""

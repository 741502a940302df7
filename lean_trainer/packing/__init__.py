"""Laying sequences out so that neither padding nor a repeated prefix is computed."""

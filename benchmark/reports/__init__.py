"""Turns groups of runs into tables, figures and pages."""

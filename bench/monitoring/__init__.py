"""Watches a healthy run for a long time, in which monitoring must find no problem."""

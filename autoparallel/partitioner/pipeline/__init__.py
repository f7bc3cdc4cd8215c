"""Divides a program that was written for all pipeline stages into one program per stage."""

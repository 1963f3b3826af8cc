"""Reads and writes results files, output directories and the paths of users' files."""
